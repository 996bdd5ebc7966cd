// Polls the overview and draws it.

import { address, ask, followAirflow, route, shareLink } from "./airflow.js";
import { drawCauses } from "./causes.js";
import { $, count, duration, element, fill, keep, pill, row, write } from "./dom.js";
import { itemLink, refreshItem } from "./item.js";
import { drawList, narrow } from "./list.js";
import { drawMap } from "./map.js";
import { drawLatency, drawThroughput, drawWidth } from "./plots.js";
import { drawProgress } from "./progress.js";
import { drawRerun } from "./rerun.js";

const POLL_MS = { live: 2000, finished: 10000 };
const LONG_SECONDS = 3;
const SHARES_LINKED = 10;

let overview;
let timer;
let polls = 0;

async function poll() {
  clearTimeout(timer);
  const [began, mine] = [performance.now(), ++polls];
  if (!document.hidden || !overview) {
    const answer = await ask(route("overview.json")).catch((error) => error);
    if (mine !== polls) return;
    $("problem").hidden = !(answer instanceof Error);
    if (answer instanceof Error) {
      write($("problem"), `Could not ${overview ? "refresh" : "load"} the items: ${answer.message}`);
      if (!overview) $("message").hidden = true;
    } else {
      overview = answer;
      draw();
    }
  }
  // A task that was marked by hand has yet to write its last report.
  const isQuiet = overview?.finished && !(overview.report?.state === "stopped" && Date.now() / 1000 - overview.report.updated_at < 90);
  // A slow server, or a task with many shares, is asked less often.
  timer = setTimeout(poll, Math.max(isQuiet ? POLL_MS.finished : POLL_MS.live, 3 * (performance.now() - began)));
}

function draw() {
  const { report, pace, notes } = overview;
  drawTries(overview.earlier_tries);
  drawWhatToClear(overview.shares_to_clear);
  $("message").hidden = Boolean(report);
  $("report").hidden = !report;
  if (!report) {
    $("item").close();
    return write($("message"), notes.join(" "));
  }
  drawProgress(overview);
  $("on-clear").hidden = !overview.on_clear;
  write($("on-clear-text"), overview.on_clear ?? "");
  fill($("notes"), notes, () => notes.map((note) => element("p", "", note)));
  write($("policy"), report.policy);
  drawRerun(overview);
  drawRunning(report);
  drawCauses(report);
  drawMap(report, (first, last, hasFailed) => narrow(`Indexes ${first} to ${last}`, { first, last }, hasFailed ? "failed" : ""));
  drawList(overview);
  refreshItem(overview);
  drawThroughput(report);
  drawLatency(report, pace);
  drawWidth(report);
  drawTables(report, overview.shares);
}

function drawTries(earlier) {
  const numbers = new Set([$("try").value, ...earlier.map(String)].filter(Boolean));
  $("try").hidden = !numbers.size;
  const values = ["", ...[...numbers].sort((a, b) => b - a)];
  keep($("try"), values, String, (value) => new Option(value ? `Try ${value}` : "Latest try", value));
}

function drawWhatToClear(shares) {
  const note = $("to-clear");
  const before = $(overview.report ? "on-clear-text" : "message");
  if (before.nextSibling !== note) before.after(note);
  note.hidden = !shares.length;
  const name = `${address().get("task_id").replace(/__shares$/, "")}__shares`;
  fill(note, shares, () => [
    "To clear: ",
    ...shares.slice(0, SHARES_LINKED).flatMap((number) => [shareLink(`${name}[${number}]`, number), ", "]),
    shares.length > SHARES_LINKED ? `and ${count(shares.length - SHARES_LINKED)} more in ` : "in ",
    shareLink("the list of shares"),
  ]);
}

function drawRunning(report) {
  const items = (report.longest_running ?? []).filter((item) => item.seconds >= LONG_SECONDS).slice(0, 5);
  $("running-section").hidden = !items.length;
  const make = (item) => row(["number", itemLink(item.index)], item.label ?? "", ["number"]);
  keep($("running"), items, (item) => String(item.index), make, (tr, item) => write(tr.lastChild, duration(item.seconds)));
}

function drawTables(report, shares) {
  $("slowest-section").hidden = !report.slowest.length;
  write($("slowest-caption"), report.batch_size ? "each has the time of its batch" : "");
  keep($("slowest"), report.slowest, (item) => `${item.index} ${item.seconds}`, (item) =>
    row(["number", itemLink(item.index)], item.label ?? "", ["number", duration(item.seconds)]),
  );
  $("shares-section").hidden = !shares.length;
  const make = ({ map_index }) => row(["number", shareLink(String(map_index), map_index)], "", ["number"], ["number"]);
  keep($("shares"), shares, (share) => String(share.map_index), make, ({ cells }, { task_state, items, done, failed }) => {
    fill(cells[1], task_state, () => [pill(task_state)]);
    write(cells[2], items === null ? "" : items ? `${count(done)} of ${count(items)}` : "empty");
    write(cells[3], items ? count(failed) : "");
  });
}

const which = address();
const instance = which.has("map_index") ? `[${which.get("map_index")}]` : "";
$("where").append(element("b", "", `${which.get("task_id")}${instance}`), ` in run ${which.get("run_id")}`);
$("try").onchange = poll;
addEventListener("resize", () => overview && draw());
document.addEventListener("visibilitychange", poll);
followAirflow(() => overview?.finished && poll());
poll();
