"use strict";
// Builds elements. Every string enters the page as a text node.

function fill(element, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) {
    if (value !== null && value !== undefined && value !== false) element.setAttribute(name, value);
  }
  element.append(...children.flat().filter((child) => child !== null));
  return element;
}

const html = (tag, attributes = {}, ...children) => fill(document.createElement(tag), attributes, children);
const svg = (tag, attributes = {}, ...children) =>
  fill(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);

const heading = (text) => html("h2", {}, text);
const note = (text) => html("p", { class: "faint" }, text);
const textBox = (...children) => html("div", { class: "text", dir: "auto" }, ...children);
const prose = (...children) => html("div", { class: "prose", dir: "auto" }, ...children);
const figure = (value) => (value === null ? "none" : value.toFixed(Math.abs(value) < 1 ? 3 : 2));
const eventsOf = (events, kind) => events.filter((event) => event.event === kind);

// Each cell carries its column's heading, which a narrow screen shows above it.
function table(headings, rows, winner = -1) {
  const cells = (row) => row.map((cell, column) => html("td", { "data-heading": headings[column] }, cell));
  return html("table", {},
    html("tr", { class: "headings" }, headings.map((text) => html("th", {}, text))),
    rows.map((row, index) => html("tr", { class: index === winner && "winner" }, cells(row))));
}
