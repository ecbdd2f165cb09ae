// Talks to the server, and shows the unguided and the steered answer as they grow.

const SIDES = ["unguided", "steered"];
const REDRAW_MILLISECONDS = 200;
const UNREACHABLE = "The server cannot be reached. Check that it is running, and try again.";

let server = null;
let running = null;

// The browser reports a lost connection as a TypeError.
function plainly(error) {
  throw error instanceof TypeError ? new Error(UNREACHABLE) : error;
}

function call(path, options = {}) {
  const key = byId("key").value;
  const headers = { "Content-Type": "application/json", ...(key ? { Authorization: `Bearer ${key}` } : {}) };
  return fetch(path, { ...options, headers }).catch(plainly);
}

async function checked(response) {
  if (response.status === 401) byId("key-form").hidden = false;
  if (response.ok) return response;
  const body = await response.json().catch(() => null); // A proxy's error may be a page.
  throw new Error(body?.error?.message ?? UNREACHABLE);
}

async function connect() {
  const response = await call("v1/steer");
  byId("key-form").hidden = response.status !== 401;
  if (response.status === 401 && !byId("key").value) return;
  server = await (await checked(response)).json();
  byId("model").textContent = server.model;
  buildForm(server);
  byId("form").hidden = byId("answers").hidden = false;
}

async function* chunksOf(response) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let unread = "";
  for (let part; !(part = await reader.read().catch(plainly)).done;) {
    const events = (unread + part.value).split("\n\n");
    unread = events.pop();
    for (const event of events) if (event.startsWith("data: {")) yield JSON.parse(event.slice(6));
  }
}

// A function that takes each event, and redraws the search a few times a second until `signal` ends it.
function growingView(signal) {
  const trace = [];
  let timer = null;
  const draw = () => {
    timer = null;
    byId("search").replaceChildren(...searchView(trace));
  };
  signal.addEventListener("abort", () => clearTimeout(timer));
  return (event) => {
    trace.push(event);
    timer ??= setTimeout(draw, REDRAW_MILLISECONDS);
  };
}

function showResult(side, result) {
  byId(`${side}-summary`).textContent = summary(result);
  byId(`${side}-remarks`).replaceChildren(...remarks(result));
  if (side !== "steered") return;
  const search = result.trace ? searchView(result.trace, result.candidates[0]?.text) : [];
  byId("search").replaceChildren(...methodView(result.method), ...search);
}

async function answer(side, steer, seed, signal) {
  const messages = [{ role: "user", content: byId("prompt").value }];
  const body = JSON.stringify({ messages, steer, seed, stream: true, max_tokens: Number(byId("max-tokens").value) });
  const drawing = new AbortController();
  const addEvent = growingView(drawing.signal);
  byId(`${side}-summary`).textContent = "searching…";
  try {
    for await (const chunk of chunksOf(await checked(await call("v1/chat/completions", { method: "POST", body, signal })))) {
      if (chunk.error) throw new Error(chunk.error.message);
      const [{ delta, finish_reason }] = chunk.choices;
      byId(side).append(delta.content || "");
      if (chunk.steer_event) addEvent(chunk.steer_event);
      if (!chunk.steer) continue;
      drawing.abort();
      showResult(side, { ...chunk.steer, finish_reason });
    }
  } catch (error) {
    byId(`${side}-summary`).textContent = "stopped";
    throw error;
  } finally {
    drawing.abort();
  }
}

async function generate() {
  for (const id of ["search", ...SIDES, ...SIDES.map((side) => `${side}-remarks`)]) byId(id).replaceChildren();
  const seed = byId("seed").value === "" ? Math.floor(Math.random() * 1e6) : Number(byId("seed").value);
  const steer = readSteer(server);
  running = new AbortController();
  showRunning(true);
  const sides = [answer("steered", steer, seed, running.signal)];
  if (opensMethod(server, "sample")) {
    sides.push(answer("unguided", { weights: steer.weights, method: "sample" }, seed, running.signal));
  } else {
    byId("unguided-summary").textContent = "not opened by the operator";
  }
  try {
    await Promise.all(sides);
  } finally {
    running.abort();
    showRunning(false);
  }
}

function showRunning(isRunning) {
  byId("go").disabled = isRunning;
  byId("stop").disabled = !isRunning;
}

function attempt(action) {
  byId("error").textContent = "";
  action().catch((error) => {
    if (error.name !== "AbortError") byId("error").textContent = error.message;
  });
}

for (const [id, action] of [["key-form", connect], ["form", generate]]) {
  byId(id).addEventListener("submit", (event) => {
    event.preventDefault();
    attempt(action);
  });
}
byId("stop").addEventListener("click", () => running.abort());
attempt(connect);
