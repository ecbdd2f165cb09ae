// Draws the beams of best-of-n, replacement and DARWIN: a lane for each beam, and a column for each time they were scored.

const CHART = { left: 62, top: 22, lane: 34, cell: 26, gap: 34, width: 980 };

// Replays the events of one cycle into the state of each beam at each period.
function periodsOf(events) {
  const periods = [];
  for (const event of events) {
    const last = periods.at(-1);
    if (event.event === "scores") {
      periods.push(event.beams.map((beam, lane) => {
        const before = last && last[last[lane].source ?? lane];
        return { ...beam, text: (before ? before.text : "") + beam.added, gone: before?.rejected || before?.gone };
      }));
    } else if (event.event === "rejection") {
      for (const lane of event.beams) last[lane].rejected = true;
    } else if (event.event === "replacement") {
      last[event.beam].source = event.source;
    }
  }
  return periods;
}

const hasLost = (beam) => beam.source !== undefined || Boolean(beam.rejected);

// Marks the cells that `answer` went through, and gives the lane in which it was finished, or -1.
function markWinner(periods, answer) {
  let lane = periods.at(-1)?.findIndex((beam) => beam.text === answer && !hasLost(beam) && !beam.gone) ?? -1;
  let finishedIn = lane;
  for (const beams of lane < 0 ? [] : [...periods].reverse()) {
    lane = beams[lane].source ?? lane;
    beams[lane].won = true;
    if (beams[lane].finished) finishedIn = lane;
  }
  return finishedIn;
}

function cellTitle(beam, lane) {
  return [
    `Beam ${lane + 1} at ${beam.tokens} tokens`,
    beam.reward === null ? null : `reward ${figure(beam.reward)}`,
    beam.shortfall ? `short of the requirements by ${figure(beam.shortfall)}` : null,
    beam.cut ? "cut at the token limit" : beam.finished ? "ended" : null,
    beam.source === undefined ? null : `replaced by beam ${beam.source + 1}`,
    beam.rejected ? "rejected" : null,
    beam.won ? "part of the answer" : null,
  ].filter(Boolean).join(", ");
}

function cellView(beam, title, box, shade) {
  const score = beam.reward === null && !beam.finished ? "…" : figure(beam.reward);
  const signs = (beam.shortfall ? " !" : "") + (beam.cut ? " ✂" : beam.finished ? " ✓" : "");
  return svg("g", { class: `cell${hasLost(beam) ? " lost" : ""}${beam.won ? " won" : ""}`, tabindex: 0 },
    svg("title", {}, title),
    svg("rect", { ...box, rx: 5, "fill-opacity": shade }),
    svg("text", { x: box.x + box.width / 2, y: box.y + 18 }, score + signs));
}

// Shades go by rank, so that one outlier does not make all the rest alike.
function shading(periods) {
  const rewards = new Set(periods.flat().map((beam) => beam.reward).filter((reward) => reward !== null));
  const ranks = new Map([...rewards].sort((a, b) => a - b).map((reward, rank) => [reward, rank]));
  return (reward) => (reward === null ? 0.05 : 0.08 + (0.5 * (ranks.get(reward) + 1)) / ranks.size);
}

function legend(periods) {
  const has = (test) => periods.flat().some(test);
  return [
    "A stronger blue is a higher reward.",
    has((beam) => beam.won) && "The green outline follows the answer.",
    has((beam) => beam.source !== undefined) && "An orange line copies a better beam over a struck-out one.",
    has((beam) => beam.rejected) && "A struck-out beam was among the worst, and was dropped.",
    has((beam) => beam.finished && !beam.cut) && "✓ has ended.",
    has((beam) => beam.cut) && "✂ was cut at the token limit, and loses to one that has ended.",
    has((beam) => beam.shortfall) && "! misses a requirement, which counts before any reward.",
    "Pick a cell to read it.",
  ].filter(Boolean).join(" ");
}

function beamsView(periods) {
  const step = Math.max(120, Math.min(200, CHART.width / periods.length));
  const width = step - CHART.gap;
  const middle = (lane) => CHART.top + lane * CHART.lane + CHART.cell / 2;
  const shadeOf = shading(periods);
  const detail = html("div", { "aria-live": "polite" });
  const size = { width: CHART.left + step * periods.length, height: CHART.top + CHART.lane * periods[0].length };
  const drawing = svg("svg", size, periods[0].map((_, lane) => svg("text", { y: middle(lane) + 4 }, `beam ${lane + 1}`)));

  periods.forEach((beams, period) => {
    const x = CHART.left + period * step;
    drawing.append(svg("text", { x, y: 12 }, `${Math.max(...beams.map((beam) => beam.tokens))} tokens`));
    beams.forEach((beam, lane) => {
      if (beam.gone) return;
      const title = cellTitle(beam, lane);
      const cell = cellView(beam, title, { x, y: middle(lane) - CHART.cell / 2, width, height: CHART.cell }, shadeOf(beam.reward));
      cell.addEventListener("focus", () => detail.replaceChildren(note(title), textBox(beam.text)));
      drawing.append(cell);
      if (beam.source !== undefined) drawing.append(arrow(x + width, middle(beam.source), middle(lane)));
    });
  });
  return [heading("Rewards of the beams over time"), note(legend(periods)), html("div", { class: "lanes" }, drawing), detail];
}

function arrow(x, from, to) {
  const bend = x + CHART.gap / 2;
  const d = `M${x} ${from}C${bend} ${from} ${bend} ${to} ${x + CHART.gap - 1} ${to}m-6 -4l6 4l-6 4`;
  return svg("path", { class: "replacement", d });
}
