// The state, the counts and the bar at the top.

import { runLink } from "./airflow.js";
import { $, button, count, duration, element, figures, fill, keep, plural, rate, secondsOf, title, write } from "./dom.js";
import { narrow } from "./list.js";

export function drawProgress(overview) {
  const { report, status, size } = overview;
  const { counts } = report;
  const done = counts.success + counts.kept + counts.skipped + counts.failed;
  const isOpen = report.is_total_known === false;
  // With batches or steps the report counts the calls that are running, and not their items.
  const running = report.batch_size || report.steps ? 0 : counts.running;
  const parts = { ...counts, running, unchecked: isOpen ? 0 : counts.unchecked };

  document.body.classList.toggle("tolerated", overview.are_failures_tolerated);
  $("state").className = `pill ${status}`;
  write($("state"), title(status));
  write($("done"), count(done));
  const share = done < size ? ` · ${Math.floor((100 * done) / size)}%` : "";
  write($("size"), isOpen ? `done of ${plural(size, "item")} read so far · no total yet` : `of ${plural(size, "item")} done${share}`);
  $("bar").ariaValueMax = isOpen ? null : size;
  $("bar").ariaValueNow = isOpen ? null : done;
  $("bar").classList.toggle("open", isOpen);
  for (const part of $("bar").children) {
    const items = parts[part.classList[0]];
    part.classList.toggle("some", items > 0);
    part.style.width = `${((isOpen ? 80 : 100) * items) / (size || 1)}%`;
  }
  drawFigures(overview, isOpen);
  drawRuns(overview);
  drawLegend(overview, Math.max(0, overview.without_outcome - running - counts.retrying));

  const about = [
    overview.shares.length ? plural(overview.shares.length, "share") : `Try ${report.try_number}`,
    size < report.total && size > 0 && (report.own ? `a share of ${plural(report.total, "item")}` : `indexes ${report.start} to ${report.stop - 1}`),
    overview.width,
    counts.retries && plural(counts.retries, "item retry", "item retries"),
  ];
  write($("about"), about.filter(Boolean).join(" · "));
}

function drawFigures({ report, pace, status }, isOpen) {
  const time = duration(secondsOf(report));
  const isRunning = status === "running";
  const pairs = [
    [isRunning ? "Rate now" : "Rate", rate(pace.items_per_second)],
    [isRunning ? "Elapsed" : status === "waiting" ? "Ran for" : "Took", time],
  ];
  if (isRunning && !isOpen) pairs.push(["Time left", pace.seconds_left === null ? "unknown" : `about ${duration(Math.ceil(pace.seconds_left))}`]);
  fill($("figures"), pairs, figures);
}

/** For an incremental task: what has run in this Dag run, in any try, and what has not had to. */
function drawRuns({ report }) {
  const { is_incremental = false, removed = null, earlier_run, counts } = report;
  document.body.classList.toggle("incremental", is_incremental);
  $("runs").hidden = !is_incremental;
  fill($("runs-since"), earlier_run ?? null, (run) =>
    run ? ["Only what has changed since ", runLink(run, run)] : ["Incremental, with no outcome from an earlier run"],
  );
  const ran = counts.success + counts.kept + counts.skipped + counts.failed - counts.unchanged;
  const states = Object.entries({ ran, unchanged: counts.unchanged, removed }).filter(([, items]) => items !== null);
  const make = ([state]) => button("link", "", () => narrow({ state }));
  keep($("runs-counts"), states, ([state]) => state, make, (link, [state, items]) => write(link, `${count(items)} ${state}`));
}

function drawLegend({ report, are_failures_tolerated }, rest) {
  const { counts, batch_size, steps } = report;
  const [call, calls] = batch_size ? ["batch ", "batches "] : steps ? ["call ", "calls "] : ["", ""];
  const entries = [
    ["unchanged", counts.unchanged, "unchanged"],
    ["kept", counts.kept - counts.unchanged, "kept from earlier tries"],
    ["success", counts.success, "succeeded"],
    ["skipped", counts.skipped, "skipped"],
    ["failed", counts.failed, are_failures_tolerated ? "failed and tolerated" : "failed"],
    ["running", counts.running, `${counts.running === 1 ? call : calls}running`],
    ["retrying", counts.retrying, "waiting for a retry"],
    ["unchecked", counts.unchecked, "stored earlier, kept if their input is the same"],
    ["unfinished", rest, report.state === "running" && !call ? "waiting" : "unfinished"],
  ].filter(([state, items]) => items || state === "success" || state === "failed");
  fill($("legend"), entries, () =>
    entries.map(([state, items, name]) => element("li", state, element("b", "", count(items)), ` ${name}`)),
  );
}
