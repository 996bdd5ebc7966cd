// Polls the overview and draws it.

import { address, ask, followAirflow, route, shareLink } from "./airflow.js";
import { drawCauses } from "./causes.js";
import { $, count, element, fill, keep, write } from "./dom.js";
import { refreshItem } from "./item.js";
import { drawList, narrow } from "./list.js";
import { drawMap } from "./map.js";
import { go, onMove, place } from "./place.js";
import { drawLatency, drawThroughput, drawWidth } from "./plots.js";
import { drawProgress } from "./progress.js";
import { drawRerun } from "./rerun.js";
import { drawSteps } from "./steps.js";
import { drawTables } from "./tables.js";

const POLL_MS = { live: 2000, finished: 10000 };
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
      if (answer.status === 404 && place.try !== null) {
        $("report").hidden = true;
        drawTries(overview?.earlier_tries ?? []);
      }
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
  drawRerun(overview);
  refreshItem(overview);
  if (!report) return write($("message"), notes.join(" "));
  drawProgress(overview);
  $("on-clear").hidden = !overview.on_clear;
  write($("on-clear-text"), overview.on_clear ?? "");
  const told = [...notes, ...(overview.not_kept ? [`${overview.not_kept}.`] : [])];
  fill($("notes"), told, () => told.map((note) => element("p", "", note)));
  write($("policy"), report.policy);
  $("error").hidden = !report.error;
  write($("error-title"), report.state === "stopped" ? "The try was stopped" : "The task's own error");
  write($("error-text"), report.error ?? "");
  drawSteps(overview);
  drawCauses(report);
  drawMap(overview, (first, last, hasFailed) => narrow({ first, last, state: hasFailed ? "failed" : null }));
  drawList(overview);
  drawThroughput(report);
  drawLatency(report, pace);
  drawWidth(report);
  drawTables(overview);
}

function drawTries(earlier) {
  const numbers = new Set([place.try, ...earlier].filter(Boolean).map(String));
  $("try").hidden = !numbers.size;
  const values = ["", ...[...numbers].sort((a, b) => b - a)];
  keep($("try"), values, String, (value) => new Option(value ? `Try ${value}` : "Latest try", value));
  $("try").value = place.try || "";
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

const which = address();
const instance = which.has("map_index") ? `[${which.get("map_index")}]` : "";
$("where").append(element("b", "", `${which.get("task_id")}${instance}`), ` in run ${which.get("run_id")}`);
$("try").onchange = () => go({ try: $("try").value, cause: null });
onMove((hasChanged) => hasChanged("try") && poll());
addEventListener("resize", () => overview && draw());
document.addEventListener("visibilitychange", poll);
followAirflow(() => overview?.finished && poll());
poll();
