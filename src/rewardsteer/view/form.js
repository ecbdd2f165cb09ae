// Builds the playground's fields from what the server allows, and reads them back as a request.

const byId = (id) => document.getElementById(id);
const labelled = (text, ...inputs) => html("label", {}, html("span", {}, text), ...inputs);
const opensMethod = (server, name) => server.open.methods === true || name in (server.open.methods || {});
const lines = (text) => text.split("\n").filter((line) => line.trim());
const inputsIn = (id) => [...byId(id).querySelectorAll("[data-key]:enabled")];

// How each form of requirement is typed, and read.
const FORMS = {
  limit: { tag: "input", attributes: { type: "number", min: 1 }, read: Number },
  phrases: { tag: "input", attributes: { placeholder: "one, two", dir: "auto" }, read: String },
  labels: { tag: "input", attributes: { placeholder: "yes, no", dir: "auto" }, read: String },
  patterns: { tag: "input", attributes: { placeholder: "a pattern" }, read: String },
  schema: { tag: "textarea", attributes: { rows: 1, placeholder: "JSON" }, read: String },
  grammar: { tag: "textarea", attributes: { rows: 1, placeholder: "Lark" }, read: String },
  lines: { tag: "textarea", attributes: { rows: 1, placeholder: "one on each line", dir: "auto" }, read: lines },
};

function ruleField([key, { form, help }]) {
  const { tag, attributes } = FORMS[form];
  const input = html(tag, { ...attributes, id: key, title: help, "data-key": key, "data-form": form });
  return labelled(key.replaceAll("_", " "), input);
}

function ruleFields(server) {
  const thresholds = { require: { form: "lines", help: "a threshold on a reward, such as NAME < 0.2" } };
  const principles = { principles: { form: "lines", help: "a statement that a good answer makes true" } };
  return Object.entries({
    ...(server.open.requirements ? server.requirements : {}),
    ...(server.open.requirements && Object.keys(server.weights).length ? thresholds : {}),
    ...(server.open.principles ? principles : {}),
  }).map(ruleField);
}

function weightField(server, name, weight) {
  const reach = Math.max(5, 2 * Math.abs(weight));
  const range = (server.open.weights || {})[name];
  const [min, max] = range ?? [-reach, reach];
  const disabled = !range && server.open.weights !== true;
  const number = html("input", { type: "number", step: "any", value: weight, disabled, "data-key": name });
  const slider = html("input", { type: "range", min, max, step: "any", value: weight, disabled, "aria-label": name });
  slider.addEventListener("input", () => {
    number.value = Math.min(max, Math.max(min, Number(Number(slider.value).toPrecision(2))));
  });
  number.addEventListener("input", () => {
    slider.value = number.value;
  });
  return labelled(`weight of ${name}${range ? `, ${min} to ${max}` : ""}`, html("div", { class: "weight" }, number, slider));
}

function settingFields(server, name) {
  const { name: _, ...settings } = (server.method?.name === name ? server.method : server.methods[name]) ?? {};
  return Object.entries(settings).map(([key, value]) => {
    const range = (server.open.methods || {})[name]?.[key];
    const number = typeof value === "number" || range ? { type: "number", step: "any", min: range?.[0], max: range?.[1] } : {};
    const disabled = !range && server.open.methods !== true;
    const input = html("input", { ...number, value, disabled, size: 8, placeholder: "none", "data-key": key });
    return labelled(range ? `${key}, ${range[0]} to ${range[1]}` : key, input);
  });
}

function buildForm(server) {
  const names = Object.keys(server.methods).filter((name) => opensMethod(server, name));
  const showSettings = () => byId("settings").replaceChildren(...settingFields(server, byId("method").value || server.method?.name));
  byId("method").replaceChildren(
    html("option", { value: "" }, "default"),
    ...names.map((name) => html("option", {}, name)));
  byId("method").onchange = showSettings;
  showSettings();
  byId("weights").replaceChildren(...Object.entries(server.weights).map((entry) => weightField(server, ...entry)));
  byId("rule-fields").replaceChildren(...ruleFields(server));
  byId("rules").hidden = !byId("rule-fields").children.length;
  byId("max-tokens").value = server.max_tokens;
  byId("max-tokens").max = server.limits.max_tokens;
  byId("seed").value = server.seed ?? "";
  const closed = ["methods", "weights", "requirements", "principles", "trace"].filter((name) => !server.open[name]);
  byId("closed").textContent = `The operator has not opened: ${closed.join(", ")}. To try them, start the server with --open all.`;
  byId("closed").hidden = !closed.length;
}

function readMethod(server) {
  const valueOf = ({ value }) => (value.trim() === "" ? null : Number.isNaN(Number(value)) ? value : Number(value));
  const changed = inputsIn("settings").filter((input) => input.value !== input.defaultValue);
  const name = byId("method").value || server.method?.name;
  if (!byId("method").value && !changed.length) return null;
  const usual = server.method?.name === name ? server.method : {};
  const unusual = Object.entries(usual).filter(([key, value]) => value !== server.methods[name]?.[key]);
  return { ...Object.fromEntries([...unusual, ...changed.map((input) => [input.dataset.key, valueOf(input)])]), name };
}

function readSteer(server) {
  const rules = inputsIn("rules").filter((input) => input.value.trim());
  return {
    ...Object.fromEntries(rules.map((input) => [input.dataset.key, FORMS[input.dataset.form].read(input.value)])),
    weights: Object.fromEntries(inputsIn("weights").map((input) => [input.dataset.key, Number(input.value)])),
    method: readMethod(server),
    trace: server.open.trace,
  };
}
