// The page of one item. It is a dialog, so Escape closes it and the focus goes back to where it was.

import { ask, route } from "./airflow.js";
import { $, button, duration, element, figures, fill, pill, write } from "./dom.js";
import { offerRerun } from "./rerun.js";

let shown = null;

export function itemLink(index) {
  return Object.assign(button("link", String(index), () => openItem(index)), { ariaLabel: `Open item ${index}` });
}

export function openItem(index) {
  shown = { index, isSettled: true };
  write($("item-name"), `Item ${index}`);
  drawItem({ notes: ["Loading…"] });
  $("item-log-section").hidden = true;
  $("item").showModal();
  load();
}

/** An item that has no outcome yet may have one by now. */
export function refreshItem(overview) {
  if (!$("item").open || shown.isSettled || shown.of === overview.report.updated_at) return;
  shown.of = overview.report.updated_at;
  load();
}

async function load() {
  const mine = Object.assign(shown, { isSettled: true });
  const query = { index: mine.index };
  const item = await ask(route("item.json", query)).catch((error) => ({ notes: [`Could not load it: ${error.message}`] }));
  if (mine !== shown) return;
  drawItem(item);
  if (!item.state) return;
  const log = await ask(route("log.json", query)).catch((error) => ({
    notes: [error.status === 403 ? "You may not read this Dag's logs." : `Could not read the log: ${error.message}`],
  }));
  if (mine !== shown) return;
  drawLog(log);
  mine.isSettled = ["success", "skipped", "failed"].includes(item.state);
}

function drawItem(item) {
  if (item.name) write($("item-name"), item.name);
  fill($("item-state"), item.state ?? null, (state) => (state ? [pill(state)] : []));
  const facts = Object.entries({ Share: item.share, Try: item.try_number, Attempts: item.attempts, Time: item.seconds })
    .filter(([, value]) => typeof value === "number")
    .map(([name, value]) => [name, name === "Time" ? duration(value) : String(value)]);
  fill($("item-facts"), facts, figures);
  fill($("item-notes"), item.notes, (notes) => notes.map((note) => element("p", "", note)));
  const parts = { Error: item.traceback, [item.input ? "Input" : "Input (preview)"]: item.input ?? item.preview, Result: item.result };
  fill($("item-parts"), parts, () =>
    Object.entries(parts)
      .filter(([, text]) => text)
      .map(([name, text]) => element("section", "", element("h2", "", name), element("pre", "", text))),
  );
}

function drawLog({ try_number, lines, notes }) {
  $("item-log-section").hidden = false;
  write($("item-log-caption"), try_number ? `try ${try_number}` : "");
  write($("item-log-notes"), [lines?.length === 0 && "The log has no line of this item.", ...notes].filter(Boolean).join(" "));
  $("item-log").hidden = !lines?.length;
  fill($("item-log"), lines ?? [], (all) =>
    all.map(({ timestamp, level, text }) => {
      const time = timestamp && new Date(timestamp).toLocaleTimeString("en-GB", { timeZone: "UTC", timeZoneName: "short" });
      return element("div", "", element("span", "muted", `${time ?? ""} ${level ?? ""}`), element("span", "", text));
    }),
  );
}

$("item-close").onclick = () => $("item").close();
$("rerun-item").onclick = () => offerRerun({ indexes: [shown.index] });
