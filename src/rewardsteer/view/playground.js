
const byId = (id) => document.getElementById(id);
let server = null;
let running = null;

async function call(path, options = {}) {
  const key = byId("key").value;
  const headers = { "Content-Type": "application/json", ...(key ? { Authorization: `Bearer ${key}` } : {}) };
  const response = await fetch(path, { ...options, headers });
  if (response.status === 401) byId("key-form").hidden = false;
  if (!response.ok) throw new Error((await response.json()).error.message);
  return response;
}

const opensMethod = (name) => server.open.methods === true || name in (server.open.methods || {});

function slider([name, weight]) {
  const reach = Math.max(5, 2 * Math.abs(weight));
  const range = server.open.weights === true ? [-reach, reach] : (server.open.weights || {})[name];
  const [min, max] = range || [weight - 1, weight + 1];
  const input = html("input", { type: "range", min, max, step: (max - min) / 100 || 1, value: weight, "data-name": name });
  const shown = html("span", {}, `${name}: ${weight}`);
  input.disabled = !range;
  input.addEventListener("input", () => {
    input.dataset.moved = "yes";
    shown.textContent = `${name}: ${input.value}`;
  });
  return html("label", {}, shown, input);
}

async function connect() {
  server = await (await call("v1/steer")).json();
  byId("model").textContent = server.model;
  byId("method").replaceChildren(
    html("option", { value: "" }, server.method ? `default (${server.method.name})` : "default"),
    ...Object.keys(server.methods).filter(opensMethod).map((name) => html("option", {}, name)));
  byId("weights").replaceChildren(...Object.entries(server.weights).map(slider));
  byId("keywords").disabled = byId("max-words").disabled = !server.open.requirements;
  byId("max-tokens").value = Math.min(160, server.limits.max_tokens);
  const closed = ["methods", "weights", "requirements", "trace"].filter((name) => !server.open[name]);
  byId("closed").textContent = `The operator has not opened: ${closed.join(", ")}. To try them, start the server with --open all.`;
  byId("closed").hidden = !closed.length;
  [byId("key-form").hidden, byId("form").hidden] = [true, false];
}

async function* chunksOf(response) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let unread = "";
  for (let part = await reader.read(); !part.done; part = await reader.read()) {
    const events = (unread + part.value).split("\n\n");
    unread = events.pop();
    for (const event of events) if (event.startsWith("data: {")) yield JSON.parse(event.slice(6));
  }
}

async function answer(side, steer, seed, signal) {
  const messages = [{ role: "user", content: byId("prompt").value }];
  const body = JSON.stringify({ messages, steer, seed, stream: true, max_tokens: Number(byId("max-tokens").value) });
  byId(`${side}-summary`).textContent = "searching…";
  for await (const chunk of chunksOf(await call("v1/chat/completions", { method: "POST", body, signal }))) {
    if (chunk.error) throw new Error(chunk.error.message);
    byId(side).append(chunk.choices[0].delta.content || "");
    if (chunk.steer) byId(`${side}-summary`).textContent = summary(chunk.steer);
    if (chunk.steer?.trace) byId("search").replaceChildren(...searchView(chunk.steer.trace));
  }
}

async function generate() {
  running?.abort();
  const { signal } = (running = new AbortController());
  for (const id of ["unguided", "steered", "unguided-summary", "search"]) byId(id).replaceChildren();
  const moved = [...document.querySelectorAll("#weights [data-moved]")];
  const weights = Object.fromEntries(moved.map((input) => [input.dataset.name, Number(input.value)]));
  const seed = byId("seed").value === "" ? Math.floor(Math.random() * 1e6) : Number(byId("seed").value);
  const steer = {
    weights,
    method: byId("method").value || null,
    keywords: byId("keywords").value.trim() || null,
    max_words: Number(byId("max-words").value) || null,
    trace: server.open.trace,
  };
  const sides = [answer("steered", steer, seed, signal)];
  if (opensMethod("sample")) sides.push(answer("unguided", { weights, method: "sample" }, seed, signal));
  else byId("unguided-summary").textContent = "not opened by the operator";
  await Promise.all(sides);
}

function attempt(action) {
  byId("error").textContent = "";
  action().catch((error) => {
    if (error.name === "AbortError") return;
    running?.abort();
    byId("error").textContent = error.message;
    for (const side of ["unguided", "steered"]) byId(`${side}-summary`).replaceChildren();
  });
}

for (const [id, action] of [["key-form", connect], ["form", generate]]) {
  byId(id).addEventListener("submit", (event) => {
    event.preventDefault();
    attempt(action);
  });
}
attempt(connect);
