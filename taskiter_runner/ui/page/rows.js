// The rows of the list. A row stays while its item does, so the focus and the selection outlast a change in it.

import { $, duration, element, fill, keep, pill, row, write } from "./dom.js";
import { itemLink } from "./item.js";
import { go } from "./place.js";
import { onSelection, select, selected } from "./selection.js";

export function drawRows(items) {
  const body = $("items");
  const focused = [...body.children].findIndex((tr) => tr.contains(document.activeElement));
  keep(body, items, (item) => `${item.state === "removed"} ${item.index}`, make, update);
  if (focused >= 0 && !body.contains(document.activeElement)) {
    ((body.children[focused] ?? body.lastChild)?.querySelector("button") ?? $("search")).focus({ preventScroll: true });
  }
  body.parentNode.classList.toggle("without-errors", !items.some((item) => item.error_type || item.reason));
  write($("error-heading"), items.some((item) => item.reason) ? "Error or reason" : "Error");
  drawBoxes();
}

/** Say whether there is one. */
export function focusFirstRow() {
  const link = $("items").querySelector("button");
  link?.focus();
  return Boolean(link);
}

function make({ index, state }) {
  const rest = [["state"], ["name"], ["error"], ["number minor"], ["number minor"], ["number"]];
  if (state === "removed") return row(["choice"], ["number"], ...rest); // It has no index in this run.
  const box = Object.assign(element("input"), { type: "checkbox", value: index, ariaLabel: `Select item ${index}` });
  box.onchange = () => select([index], box.checked);
  const made = row(["choice", box], ["number", itemLink(index)], ...rest);
  made.onclick = ({ target }) => target.closest("button, .choice") || !getSelection().isCollapsed || go({ item: index });
  return made;
}

function update({ cells: [, , state, name, error, ...numbers] }, item) {
  fill(state, item.state, () => [pill(item.state)]);
  const names = [...new Set([item.key, item.label].filter((each) => each !== null).map(String))].join(" · ");
  fill(name, [names, item.preview], () => [element("div", names ? "" : "muted mono", names || (item.preview ?? ""))]);
  const said = [item.step, item.error_type, item.error_message, item.reason];
  fill(error, said, ([step, type, message, reason]) => {
    const parts = [step && element("span", "muted", `${step}: `), type && element("b", "", `${type} `), message ?? reason];
    return [element("div", "", ...parts.filter(Boolean))];
  });
  const figures = [item.run_id ? null : item.try_number, item.attempts, item.seconds === null ? null : duration(item.seconds)];
  numbers.forEach((cell, at) => write(cell, String(figures[at] ?? "")));
}

const boxes = () => [...$("items").querySelectorAll("input")];

function drawBoxes() {
  for (const box of boxes()) box.checked = selected.has(Number(box.value));
  $("select-page").checked = boxes().length > 0 && boxes().every((box) => box.checked);
}

$("items").onkeydown = (event) => {
  const from = event.target.closest("tr");
  const to = { ArrowDown: from.nextSibling, ArrowUp: from.previousSibling }[event.key];
  if (to === undefined) return;
  event.preventDefault();
  (to?.querySelector(event.target.localName) ?? (event.key === "ArrowUp" ? $("search") : event.target)).focus();
};
$("select-page").onchange = ({ target }) => select(boxes().map((box) => Number(box.value)), target.checked);
onSelection(drawBoxes);
