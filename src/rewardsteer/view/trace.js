
const { messages, result } = JSON.parse(document.getElementById("data").textContent);
document.querySelector("main").append(
  html("h1", {}, "rewardsteer ", html("span", { class: "faint" }, summary(result))),
  ...messages.flatMap((message) => [html("h2", {}, message.role[0].toUpperCase() + message.role.slice(1)), textBox(message.content)]),
  html("h2", {}, result.satisfied ? "Answer" : "Best attempt, which was withheld"),
  textBox(result.attempt ?? result.text),
  ...result.notes.map(note),
  ...searchView(result.trace),
);
