// The list of items: its filters, its search and its pages. The server searches a stretch at a time.

import { ask, followOutside, route } from "./airflow.js";
import { $, count, plural, write } from "./dom.js";
import { copyOnClick, go, onMove, place } from "./place.js";
import { drawRows, focusFirstRow } from "./rows.js";

const ROWS = 25;
const TYPING_MS = 250;
const STATES = {
  all: "",
  failed: "failed ",
  success: "succeeded ",
  skipped: "skipped ",
  unfinished: "unfinished ",
  ran: "new or changed ",
  unchanged: "unchanged ",
  removed: "removed ",
};
const NO_FILTER = { cause: null, step: null, first: null, last: null };

let overview;
let usualState = null; // It is chosen once, so that the list does not change under its reader.
let starts = [null]; // Where each page begins, up to the one that is shown.
let next = null;
let matches = null;
let loading = null;
let loaded = { of: null, isBehind: false, restsUntil: 0 };
let onAnswer = null; // What a key is to do, once the search has got far enough. It says whether it has.

const isFiltered = () => Object.keys(NO_FILTER).some((name) => place[name] !== null);
const state = () => (Object.hasOwn(STATES, place.state) ? place.state : place.search || isFiltered() ? "all" : usualState);
const stamp = () => `${overview.report.updated_at} ${overview.task_state}`;

export function drawList(latest) {
  overview = latest;
  $("downloads").hidden = !overview.report.counts.failed;
  $("download").href = route("failures.csv", { spreadsheet: true });
  $("download-json").href = route("failures.jsonl");
  if (usualState === null) {
    const { failed, unchanged, success } = overview.report.counts;
    usualState = failed ? "failed" : unchanged && success ? "ran" : "all";
    const isLinkedTo = loaded.of === null && (place.search || isFiltered());
    return restart().then(() => isLinkedTo && $("items-section").scrollIntoView({ block: "nearest" }));
  }
  const isStale = loaded.of !== stamp() || loaded.isBehind;
  if (isStale && !loading && performance.now() > loaded.restsUntil) load();
}

/** Show only some items: those of a cause, a step, a square or a state. */
export function narrow(filter) {
  go({ ...NO_FILTER, search: null, state: null, ...filter });
  (isFiltered() ? $("filter") : $("search")).focus({ preventScroll: true });
  $("items-section").scrollIntoView({ block: "nearest" });
}

function restart() {
  starts = [null];
  matches = null;
  return load(true);
}

/** The first page of a search goes through all items, to count the matches and to put a key first. */
async function load(isAskedFor = false) {
  loading?.abort();
  const { signal } = (loading = new AbortController());
  const [began, of, first, rows] = [performance.now(), stamp(), [], []];
  const counts = starts.length === 1 && (place.search !== null || isFiltered());
  const { search: text, cause, step } = place;
  const query = { state: state() === "all" ? null : state(), text, cause, step, first: place.first, last: place.last, counts };
  let [found, more, counted] = [{ next: starts.at(-1) }, null, 0];
  drawTools();
  if (isAskedFor) $("items").ariaBusy = "true";
  try {
    do {
      found = await ask(route("items.json", { ...query, start: found.next, limit: ROWS - rows.length }), { signal });
      if (signal.aborted) return;
      if (starts.length === 1) first.unshift(...found.first);
      rows.push(...found.rows);
      [more, counted] = [more ?? found.more, counted + found.matches];
      if (isAskedFor && found.next !== null) {
        show(first, rows, `${counts ? `${plural(counted, "match", "matches")} so far. ` : ""}Searched up to index ${count(found.next)}…`);
      }
    } while (found.next !== null && (counts || more === null));
    [next, matches] = [more, counts ? counted : matches];
    loading = null;
    show(first, rows, remark(first.length + rows.length, found));
  } catch (error) {
    if (signal.aborted) return;
    [found, next, loading] = [{ is_behind: true }, null, null];
    show([], [], `Could not list the items: ${error.message}`);
  }
  // A long search is repeated less often while the task runs.
  loaded = { of, isBehind: found.is_behind, restsUntil: performance.now() + 3 * (performance.now() - began) };
  $("items").ariaBusy = "false";
  drawTools();
}

function show(first, rows, status) {
  write($("items-status"), status);
  drawRows([...first, ...rows]);
  if (onAnswer?.(first, rows) || !loading) onAnswer = null;
}

function remark(shown, found) {
  const { report } = overview;
  const isRunning = report.state === "running";
  const isLacking = found.has_only_failures && !(isRunning && found.is_behind);
  const nameless = overview.without_outcome - (report.unfinished?.length ?? 0);
  const isNarrow = place.search || isFiltered();
  return [
    !shown && `No ${starts.length > 1 ? "further " : ""}${STATES[state()]}item${isNarrow ? " matches" : "s"}.`,
    state() === "removed" && report.removed === undefined && "What is removed is known only once a try has read all of its input.",
    isLacking && "Of this try, only failed items and some unfinished ones can be listed.",
    nameless > 0 &&
      (state() === "unfinished" || (place.search && state() === "all")) &&
      `${plural(nameless, "unfinished item is", "unfinished items are")} known only by index: the report names the first that were read.`,
    found.is_behind && isRunning && "While the task runs, this list can be some seconds behind.",
    found.is_behind && !isRunning && "This try has not stored its last records, so an unfinished item may have ended.",
  ]
    .filter(Boolean)
    .join(" ");
}

function drawTools() {
  for (const each of $("states").children) each.ariaPressed = String(each.value === state());
  const cause = place.cause && (overview.report.causes.find(({ id }) => id === place.cause)?.type ?? "A cause that this try lacks");
  const indexes = (place.first ?? place.last) !== null && `Indexes ${place.first ?? 0} to ${place.last ?? "the end"}`;
  write($("matches"), matches === null ? "" : plural(matches, "match", "matches"));
  $("filter").hidden = !isFiltered();
  write($("filter"), `${[cause, place.step && `Failed at ${place.step}`, indexes].filter(Boolean).join(", ")} ×`);
  $("pages").hidden = starts.length === 1 && next === null;
  write($("page"), `Page ${starts.length}`);
  // A button that is disabled would lose the focus.
  $("previous").ariaDisabled = String(starts.length === 1);
  $("next").ariaDisabled = String(next === null);
}

function turnTo(pages) {
  starts = pages;
  load(true);
}

let typing;

function search() {
  clearTimeout(typing);
  go({ search: $("search").value.trim() || null });
}

/** Enter opens the item that the text names, or the only match. */
function openOrFocus(first, rows) {
  const isKey = first.some(({ key }) => key !== null && String(key).toLowerCase() === place.search?.toLowerCase());
  if (loading && !isKey) return false;
  focusFirstRow();
  if (place.search && state() !== "removed" && (first.length || rows.length === 1)) go({ item: (first[0] ?? rows[0]).index });
  return true;
}

function openFirst(first, rows) {
  if (!loading && focusFirstRow()) go({ item: (first[0] ?? rows[0]).index });
  return !loading;
}

$("search").value = place.search ?? "";
$("search").oninput = () => {
  clearTimeout(typing);
  onAnswer = null;
  typing = setTimeout(search, TYPING_MS);
};
$("search").onkeydown = (event) => {
  if (!["ArrowDown", "Enter"].includes(event.key) || event.isComposing) return;
  event.preventDefault();
  search();
  // The rows may still be those of the search before.
  if (event.key === "ArrowDown" && $("items").ariaBusy !== "true") return focusFirstRow();
  if (!loading || starts.length > 1) restart();
  if (event.key === "ArrowDown") onAnswer = focusFirstRow;
  else onAnswer = onAnswer === focusFirstRow ? openFirst : (onAnswer ?? openOrFocus);
};
onMove((hasChanged) => {
  if (hasChanged("search") && $("search").value.trim() !== (place.search ?? "")) $("search").value = place.search ?? "";
  if (hasChanged("try")) {
    loading?.abort();
    [usualState, loading] = [null, null];
  } else if (usualState && hasChanged("state", "search", ...Object.keys(NO_FILTER))) restart();
});
for (const each of $("states").children) each.onclick = () => go({ state: each.value });
$("filter").onclick = () => narrow({});
$("previous").onclick = () => starts.length > 1 && turnTo(starts.slice(0, -1));
$("next").onclick = () => next !== null && $("items").ariaBusy !== "true" && turnTo([...starts, next]);
$("download").onclick = $("download-json").onclick = followOutside;
copyOnClick($("copy"), () => ({ state: state() }));
addEventListener("keydown", (event) => {
  if (event.key !== "/" || event.target === $("search") || document.querySelector("dialog[open]")) return;
  event.preventDefault();
  $("search").focus();
});
