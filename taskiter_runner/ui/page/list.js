// The list of items: its filters, its search and its pages. The server searches a stretch at a time.

import { ask, followOutside, route } from "./airflow.js";
import { $, count, duration, element, isInUse, keep, pill, row, write } from "./dom.js";
import { itemLink, openItem } from "./item.js";
import { select, selected } from "./rerun.js";

const ROWS = 25;
const TYPING_MS = 250;
const EMPTY = { "": "", failed: "failed ", success: "succeeded ", skipped: "skipped ", unfinished: "unfinished " };

let overview;
let chosenState = null;
let usualState = null;
let filter = null;
let starts = [null]; // Where each page begins, up to the one that is shown.
let next = null;
let loading = null;
let loaded = { of: null, isBehind: false, restsUntil: 0 };

const text = () => $("search").value.trim();
const state = () => chosenState ?? (text() ? "" : usualState);
const stamp = () => `${overview.report.updated_at} ${overview.task_state} ${$("try").value}`;

export function drawList(latest) {
  const isAnotherTry = latest.report.try_number !== overview?.report.try_number;
  overview = latest;
  const before = state();
  if (isAnotherTry || !(isInUse($("items-section")) || starts.length > 1)) {
    usualState = overview.report.counts.failed ? "failed" : "";
  }
  $("download").hidden = !overview.report.counts.failed;
  $("download").href = route("failures.csv", { spreadsheet: true });
  if (isAnotherTry || state() !== before) return restart();
  const isStale = loaded.of !== stamp() || loaded.isBehind;
  if (isStale && !loading && performance.now() > loaded.restsUntil) load();
}

/** Show only some items: those of a cause, or of a square. */
export function narrow(name, parameters, inState) {
  filter = { name, parameters };
  chosenState = inState;
  $("search").value = "";
  restart();
  $("filter").focus({ preventScroll: true });
  $("items-section").scrollIntoView({ block: "nearest" });
}

function restart() {
  starts = [null];
  return load(true);
}

async function load(isAskedFor = false) {
  loading?.abort();
  const { signal } = (loading = new AbortController());
  const [began, of, rows] = [performance.now(), stamp(), []];
  let found = { next: starts.at(-1) };
  drawTools();
  if (isAskedFor) $("items").ariaBusy = "true";
  try {
    do {
      const query = { state: state(), text: text(), ...filter?.parameters, start: found.next, limit: ROWS - rows.length };
      found = await ask(route("items.json", query), { signal });
      if (signal.aborted) return;
      rows.push(...found.rows);
      if (isAskedFor) drawRows(rows, `Searched up to index ${count(found.next ?? 0)}…`);
    } while (found.next !== null && rows.length < ROWS);
    drawRows(rows, remark(rows, found));
    next = found.next;
  } catch (error) {
    if (signal.aborted) return;
    drawRows([], `Could not list the items: ${error.message}`);
    [found, next] = [{ is_behind: true }, null];
  }
  // A long search is repeated less often while the task runs.
  loaded = { of, isBehind: found.is_behind, restsUntil: performance.now() + 3 * (performance.now() - began) };
  loading = null;
  $("items").ariaBusy = "false";
  drawTools();
}

function remark(rows, found) {
  const isRunning = overview.report.state === "running";
  const isLacking = found.has_only_failures && !(isRunning && found.is_behind);
  return [
    !rows.length && `No ${starts.length > 1 ? "further " : ""}${EMPTY[state()]}item${text() || filter ? " matches" : "s"}.`,
    isLacking && "Of this try, only the failed items can be listed.",
    found.is_behind && isRunning && "While the task runs, this list can be some seconds behind.",
    found.is_behind && !isRunning && "This try has not stored its last records, so an unfinished item may have ended.",
  ]
    .filter(Boolean)
    .join(" ");
}

function drawTools() {
  for (const each of $("states").children) each.ariaPressed = String(each.value === state());
  $("filter").hidden = !filter;
  write($("filter"), `${filter?.name} ×`);
  $("pages").hidden = starts.length === 1 && next === null;
  write($("page"), `Page ${starts.length}`);
  // A button that is disabled would lose the focus.
  $("previous").ariaDisabled = String(starts.length === 1);
  $("next").ariaDisabled = String(next === null);
}

function drawRows(rows, status) {
  write($("items-status"), status);
  keep($("items"), rows, (item) => JSON.stringify(item), makeRow, (tr, item) => (tr.querySelector("input").checked = selected.has(item.index)));
  $("select-page").checked = rows.length > 0 && rows.every((item) => selected.has(item.index));
}

function makeRow(item) {
  const box = Object.assign(element("input"), { type: "checkbox", value: item.index, ariaLabel: `Select item ${item.index}` });
  box.onchange = () => select(item.index, box.checked);
  const names = [item.key, item.label].filter((name) => name !== null).map(String);
  const made = row(
    ["choice", box],
    ["number", itemLink(item.index)],
    ["state", pill(item.state)],
    names.length ? ["name", [...new Set(names)].join(" · ")] : ["name muted mono", item.preview ?? ""],
    ["error", element("div", "", element("b", "", item.error_type ?? ""), " ", item.error_message ?? "")],
    ["number", String(item.try_number ?? "")],
    ["number", String(item.attempts ?? "")],
    ["number", item.seconds === null ? "" : duration(item.seconds)],
  );
  made.onclick = ({ target }) => target.closest("button, .choice") || !getSelection().isCollapsed || openItem(item.index);
  return made;
}

function moveFocus(event) {
  const from = event.target.closest("tr");
  const to = { ArrowDown: from.nextSibling, ArrowUp: from.previousSibling }[event.key];
  if (to === undefined) return;
  event.preventDefault();
  (to?.querySelector(event.target.localName) ?? (event.key === "ArrowUp" ? $("search") : event.target)).focus();
}

function turnTo(pages) {
  starts = pages;
  load(true);
}

let typing;
$("search").oninput = () => {
  clearTimeout(typing);
  typing = setTimeout(restart, TYPING_MS);
};
$("search").onkeydown = (event) => {
  if (event.key !== "ArrowDown") return;
  event.preventDefault();
  $("items").querySelector("button")?.focus();
};
$("items").onkeydown = moveFocus;
for (const each of $("states").children) {
  each.onclick = () => {
    chosenState = each.value;
    restart();
  };
}
$("filter").onclick = () => {
  filter = chosenState = null;
  $("search").focus();
  restart();
};
$("previous").onclick = () => starts.length > 1 && turnTo(starts.slice(0, -1));
$("next").onclick = () => next !== null && $("items").ariaBusy !== "true" && turnTo([...starts, next]);
$("select-page").onchange = ({ target }) => {
  for (const box of $("items").querySelectorAll("input")) select(Number(box.value), (box.checked = target.checked));
};
$("download").onclick = followOutside;
addEventListener("keydown", (event) => {
  if (event.key !== "/" || event.target === $("search") || document.querySelector("dialog[open]")) return;
  event.preventDefault();
  $("search").focus();
});
