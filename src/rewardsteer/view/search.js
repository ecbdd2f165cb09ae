// Explains a result and the search behind it, with a view for each kind of event.

const RULES = {
  "sample": "One answer is drawn, with no search.",
  "adaptive": "Answers are drawn and checked, and more are drawn only while none is good. The best one wins.",
  "best-of-n": "Several answers are drawn side by side, and the one with the highest reward wins.",
  "replacement": "Several answers grow side by side. At each period, copies of the best replace the others.",
  "darwin": "The request is reworded, and each wording steers a beam. At each period, copies of the best beams " +
    "replace the others. Rewards always judge against the original request, and the best finished answer wins.",
  "deal": "At each token, the likeliest choices are continued a little and scored, and the best choice is taken.",
  "args": "At each token, the likeliest choices are scored as they stand, and the best choice is taken.",
  "vote": "Several answers are drawn, and the conclusion that most of them reach wins.",
};
const CONTEXT_CHARACTERS = 40;

function summary(result) {
  const parts = Object.entries(result.rewards).map(([name, score]) => `${name} ${figure(score)}`);
  const hasReward = result.satisfied && result.reward !== null;
  return [
    result.method.name,
    hasReward && `reward ${figure(result.reward)}${parts.length > 1 ? ` (${parts.join(", ")})` : ""}`,
    !result.satisfied && "withheld",
    `${result.stats.seconds.toFixed(1)} s`,
    `seed ${result.seed}`,
  ].filter(Boolean).join(" · ");
}

// What a reader must know about an answer besides its text.
function remarks(result) {
  const warning = (text) => html("p", { class: "bad" }, text);
  const advice = "Loosen it, allow more tokens, or ask for it in the prompt.";
  return [
    ...result.unmet.map((rule) => warning(`No answer met this requirement: ${rule}. ${advice}`)),
    ...(result.satisfied && result.finish_reason === "length" ? [warning("The answer was cut at the token limit.")] : []),
    ...result.notes.map(note),
  ];
}

function methodView({ name, ...settings }) {
  const used = Object.entries(settings).filter(([, value]) => value !== null).map(([key, value]) => `${key}=${value}`);
  const rule = Object.hasOwn(RULES, name) ? RULES[name] : "";
  return [heading(`How ${name} searched`), note(`${rule}${used.length ? ` Settings: ${used.join(", ")}.` : ""}`)];
}

// `text` without most of what it shares with `original` at both ends, so that long material is not shown again.
function withoutShared(text, original) {
  const letters = [...text];
  const others = [...original];
  const shared = (a, b) => {
    const differs = a.findIndex((letter, index) => letter !== b[index]);
    return differs < 0 ? a.length : differs;
  };
  const start = shared(letters, others);
  const end = shared(letters.slice(start).reverse(), others.slice(start).reverse());
  const elided = (part) => (part.length > 4 * CONTEXT_CHARACTERS
    ? [...part.slice(0, CONTEXT_CHARACTERS), " […] ", ...part.slice(-CONTEXT_CHARACTERS)]
    : part);
  const stop = letters.length - end;
  return [...elided(letters.slice(0, start)), ...letters.slice(start, stop), ...elided(letters.slice(stop))].join("");
}

function mutationsView(mutations, parent, beamCount, winningLane) {
  const each = (beamCount || mutations.length) / mutations.length;
  const rows = mutations.map(({ index, instruction, failure }) => {
    const beams = each > 1 ? `${index * each + 1}-${(index + 1) * each}` : `${index + 1}`;
    const wording = failure ? note(`Not reworded. The mutation failed: ${failure}.`) : prose(withoutShared(instruction, parent));
    return [beams, wording];
  });
  const winner = mutations.findIndex(({ index }) => winningLane >= 0 && index === Math.floor(winningLane / each));
  if (winner >= 0) rows[winner][0] += " (finished the answer)";
  return table(["Beam", "Reworded request"], rows, winner);
}

function archiveView({ archive }, parent) {
  const rows = archive.map((entry) => [figure(entry.reward), prose(withoutShared(entry.instruction, parent))]);
  return html("details", {},
    html("summary", {}, "The archive of wordings"),
    note("The next cycle rewords one of these. They are requests, and not the result."),
    table(["Reward", "Wording"], rows));
}

function cycleView(events, answer) {
  const periods = periodsOf(events);
  const winningLane = markWinner(periods, answer);
  const [cycle] = eventsOf(events, "cycle");
  const parent = cycle?.parent ?? "";
  const mutations = eventsOf(events, "mutation");
  const unguided = ({ text, reward }) => {
    const outcome = text === answer && winningLane < 0 ? " No beam did better, so it is the answer." : "";
    return note(`The answer to the original request, with no search, scored ${figure(reward)}.${outcome}`);
  };
  return [
    ...(cycle ? [heading(`Cycle ${cycle.cycle + 1}`)] : []),
    ...(mutations.length ? [mutationsView(mutations, parent, periods[0]?.length, winningLane)] : []),
    ...(periods.length ? beamsView(periods) : []),
    ...eventsOf(events, "unguided").map(unguided),
    ...eventsOf(events, "archive").map((event) => archiveView(event, parent)),
  ];
}

function turnsView(turns) {
  const side = (choice) => {
    // A token that holds only part of a character has no text of its own, so the whole character is marked.
    const token = choice.token || [...choice.rollout].slice(0, 1).join("");
    const marked = html("mark", {}, choice.ends ? "(end)" : token || "(part of a character)");
    const scores = `log-probability ${choice.log_probability.toFixed(2)}, reward ${figure(choice.reward)}`;
    return html("div", {}, prose(marked, choice.rollout.slice(token.length)), html("div", { class: "faint" }, scores));
  };
  const rows = turns.map((turn) => [`${turn.position + 1}`, prose(turn.after), side(turn.taken), side(turn.greedy)]);
  return [
    heading("Where the search left the greedy path"),
    table(["Token", "After", "Taken, and where it led", "Greedy, and where it led"], rows),
  ];
}

function samplesView(events, answer) {
  const samples = events.flatMap((event) => event.samples);
  const winner = samples.findIndex((sample) => sample.text === answer);
  const verdict = ({ problem }, index) => [index === winner && "chosen", problem].filter(Boolean).join(", though: ") || "good";
  const rows = samples.map((sample, index) => [`${index + 1}`, prose(sample.text), verdict(sample, index)]);
  return [heading("The answers that were drawn"), table(["Sample", "Text", "Verdict"], rows, winner)];
}

function detoursView(detours) {
  const rows = detours.map(({ offset, dropped, taken }) => [`${offset + 1}`, prose(html("del", {}, dropped)), prose(taken)]);
  return [heading("Where something banned was taken back"), table(["Character", "Taken back", "Drawn instead"], rows)];
}

function votesView(events) {
  const { tally, unfinished } = events.at(-1);
  const rows = tally.map(({ answer, votes }) => [`${votes}`, prose(answer)]);
  return [
    heading("The vote"),
    rows.length ? table(["Votes", "Conclusion"], rows, 0) : note("No complete answer reached a conclusion."),
    ...(unfinished ? [note(`${unfinished} more were stopped, since they could not change the outcome.`)] : []),
  ];
}

function repairsView(repairs) {
  return repairs.flatMap(({ how, kept, text }) => {
    const letters = [...text]; // Python counts code points.
    const subject = kept < letters.length ? "The marked part" : "The answer";
    const shown = textBox(letters.slice(0, kept).join(""), html("mark", {}, letters.slice(kept).join("")));
    return [heading(`${subject} was ${how} to meet the requirements`), shown];
  });
}

// The events of a user's own method.
function othersView(events) {
  const details = (event) => Object.entries(event).filter(([key]) => key !== "event")
    .map(([key, value]) => `${key}: ${typeof value === "string" ? value : JSON.stringify(value)}`).join("\n");
  return [heading("Other events"), table(["Event", "Details"], events.map((event) => [event.event, prose(details(event))]))];
}

const CYCLE_EVENTS = ["cycle", "mutation", "scores", "replacement", "rejection", "unguided", "archive"];
const VIEWS = { samples: samplesView, detour: detoursView, turn: turnsView, vote: votesView, repair: repairsView };

// `answer` is the chosen text, once there is one.
function searchView(trace, answer) {
  const cycles = [[]];
  for (const event of trace) event.event === "cycle" ? cycles.push([event]) : cycles.at(-1).push(event);
  const others = trace.filter(({ event }) => !CYCLE_EVENTS.includes(event) && !Object.hasOwn(VIEWS, event));
  const viewOf = (events, view) => (events.length ? view(events, answer) : []);
  return [
    ...cycles.flatMap((events) => cycleView(events, answer)),
    ...Object.entries(VIEWS).flatMap(([kind, view]) => viewOf(eventsOf(trace, kind), view)),
    ...viewOf(others, othersView),
    ...(trace.length ? [] : [note("The answer never left its first path, so there is no search to show.")]),
  ];
}
