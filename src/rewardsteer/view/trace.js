// Draws the result that the page holds.

const { messages, result } = JSON.parse(document.getElementById("data").textContent);
const turnView = ({ role, content }) => [
  heading(role[0].toUpperCase() + role.slice(1)),
  html("div", { class: "text turn", dir: "auto", tabindex: 0 }, content),
];
document.querySelector("main").append(
  html("h1", {}, "rewardsteer ", html("span", { class: "faint" }, summary(result))),
  ...messages.flatMap(turnView),
  heading(result.satisfied ? "Answer" : "Best attempt, which was withheld"),
  textBox(result.attempt ?? result.text),
  ...remarks(result),
  ...methodView(result.method),
  ...searchView(result.trace, result.attempt ?? result.text),
);
