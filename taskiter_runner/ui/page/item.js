// The page of one item. It is a dialog, so Escape closes it and the focus goes back to where it was.

import { ask, route, runLink } from "./airflow.js";
import { $, button, duration, element, figures, fill, meter, pill, row, write } from "./dom.js";
import { copyOnClick, go, onMove, place } from "./place.js";
import { offerRerun } from "./rerun.js";

const ENDED = ["success", "skipped", "failed", "unchanged"];

let overview;
let shown = null;

export function itemLink(index) {
  return Object.assign(button("link", String(index), () => go({ item: index })), { ariaLabel: `Open item ${index}` });
}

/** An item may have an outcome by now, or another. One from a try that is still running stands while that does. */
export function refreshItem(latest) {
  overview = latest;
  if (!shown) return;
  const { report, shares, finished } = overview;
  const tries = JSON.stringify([report?.ti_id, finished, shares.map((share) => [share.try_number, share.task_state])]);
  const isFinal = ENDED.includes(shown.item?.state) && (finished || (!shown.item.run_id && shown.item.try_number === report?.try_number));
  if (shown.tries === tries && (isFinal || shown.isLoading || shown.at === report?.updated_at)) return;
  shown = { ...shown, tries, at: report?.updated_at };
  if (report) load(shown);
  else blank(overview.notes);
}

function follow() {
  shown = place.item === null ? null : { index: place.item };
  if (!shown) return $("item").close();
  write($("item-name"), `Item ${shown.index}`);
  blank(["Loading…"]);
  if (!$("item").open) $("item").showModal();
  if (overview) refreshItem(overview);
}

function blank(notes) {
  shown.item = null;
  drawItem({ notes });
  $("item-log-section").hidden = true;
}

async function load(mine) {
  const query = { index: mine.index };
  mine.isLoading = true;
  const item = await ask(route("item.json", query)).catch((error) => error);
  if (mine !== shown) return;
  mine.isLoading = false;
  if (item instanceof Error) {
    mine.tries = item.status < 500 ? mine.tries : null;
    return blank([`Could not load it: ${item.message}`]);
  }
  const isSame = ENDED.includes(item.state) && JSON.stringify(item) === JSON.stringify(mine.item);
  drawItem((mine.item = item));
  if (isSame && !$("item-log-section").hidden) return;
  mine.isLoading = true;
  const log = await ask(route("log.json", query)).catch((error) => ({
    notes: [error.status === 403 ? "You may not read this Dag's logs." : `Could not read the log: ${error.message}`],
  }));
  mine.isLoading = false;
  if (mine === shown) drawLog(log);
}

function drawItem(item) {
  if (item.name) write($("item-name"), item.name);
  $("rerun-item").hidden = !item.state;
  fill($("item-state"), item.state ?? null, (state) => (state ? [pill(state)] : []));
  const facts = Object.entries({ Share: item.share, Try: item.try_number, Attempts: item.attempts, Time: item.seconds })
    .filter(([, value]) => typeof value === "number")
    .map(([name, value]) => [name, name === "Time" ? duration(value) : String(value)]);
  fill($("item-facts"), facts, figures);
  fill($("item-notes"), item.notes, (notes) => notes.map((note) => element("p", "", note)));
  fill($("item-run"), [item.run_id, item.key], ([run, key]) => (run ? [runLink("Find it in that run", run, key)] : []));
  drawSteps(Object.entries(item.steps ?? {}));
  const parts = {
    [item.step ? `Error in the step ${item.step}` : "Error"]: item.traceback,
    "Skipped because": item.reason,
    [item.input ? "Input" : "Input (preview)"]: item.input ?? item.preview,
    Result: item.result,
  };
  fill($("item-parts"), parts, () =>
    Object.entries(parts)
      .filter(([, text]) => text)
      .map(([name, text]) => element("section", "", element("h2", "", name), element("pre", "", text))),
  );
}

function drawSteps(steps) {
  $("item-steps-section").hidden = !steps.length;
  const longest = Math.max(...steps.map(([, step]) => step.seconds));
  const make = ([name, { state, attempts, seconds, try_number, error }]) => {
    const rerun = button("", "Rerun from here", () => offerRerun({ indexes: [shown.index], step: name }));
    rerun.ariaLabel = `Rerun from the step ${name}`;
    const [time, ...numbers] = attempts ? [duration(seconds), String(try_number), String(attempts)] : ["", "", ""];
    return row(
      ["step-name", name],
      ["state", pill(state)],
      ["number", time],
      ["share-of", attempts ? meter(seconds / longest) : ""],
      ...numbers.map((number) => ["number minor", number]),
      ["error", element("div", "", ...(error ? [error] : []))],
      ["choice", rerun],
    );
  };
  fill($("item-steps"), steps, () => steps.map(make));
}

function drawLog({ try_number, lines, notes }) {
  $("item-log-section").hidden = false;
  write($("item-log-caption"), try_number ? `try ${try_number}` : "");
  write($("item-log-notes"), [lines?.length === 0 && "The log has no line of this item.", ...notes].filter(Boolean).join(" "));
  $("item-log").hidden = !lines?.length;
  fill($("item-log"), lines ?? [], (all) =>
    all.map(({ timestamp, level, text, names_item }) => {
      const time = timestamp && new Date(timestamp).toLocaleTimeString("en-GB", { timeZone: "UTC", timeZoneName: "short" });
      return element("div", "", element("span", "muted", `${time ?? ""} ${level ?? ""}`), element(names_item ? "mark" : "span", "", text));
    }),
  );
}

$("item-close").onclick = () => go({ item: null });
$("item").onclose = () => $("item").open || go({ item: null });
$("rerun-item").onclick = () => offerRerun({ indexes: [shown.index] });
copyOnClick($("item-copy"));
onMove((hasChanged) => {
  if (hasChanged("try")) overview = null;
  if (hasChanged("item", "try")) follow();
});
follow();
