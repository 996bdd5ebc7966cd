// Polls the overview and draws it.

import { $, count, duration, element, fill, plural, rate, row } from "./dom.js";
import { drawFailures, showIndexes } from "./failures.js";
import { drawMap, STATES } from "./map.js";
import { drawLatency, drawThroughput } from "./plots.js";

const POLL_MS = { live: 2000, finished: 10000 };
const TITLES = { running: "Running", success: "Succeeded", failed: "Failed", skipped: "Skipped", stopped: "Stopped" };

let overview;

/** The task's address. Airflow leaves {MAP_INDEX} as it is for a task that isn't mapped, and has no word for a loop's pass. */
function query() {
  const parameters = new URLSearchParams(location.search);
  if (!/^\d+$/.test(parameters.get("map_index"))) parameters.delete("map_index");
  for (const [name, value] of new URLSearchParams(parent.location.search)) {
    if (name === "region_id" || name === "region_index") parameters.set(name, value);
  }
  return parameters;
}

function followTheme() {
  const root = document.documentElement;
  const framed = parent !== window;
  const dark = framed
    ? parent.document.documentElement.classList.contains("dark")
    : matchMedia("(prefers-color-scheme: dark)").matches;
  root.classList.toggle("dark", dark);
  const behind = [parent.document.body, parent.document.documentElement]
    .map((node) => getComputedStyle(node).backgroundColor)
    .find((colour) => colour !== "rgba(0, 0, 0, 0)");
  if (framed && behind) root.style.setProperty("--page", behind);
  if (framed) root.style.setProperty("--font", getComputedStyle(parent.document.body).fontFamily);
}

async function poll() {
  const began = performance.now();
  if (!document.hidden || !overview) {
    try {
      const response = await fetch(`overview.json?${query()}`);
      const body = await response.json();
      if (response.status === 401) throw new Error("Your session has ended; reload the page to log in.");
      if (!response.ok) throw new Error(typeof body.detail === "string" ? body.detail : response.statusText);
      overview = body;
      $("problem").hidden = true;
      draw();
    } catch (error) {
      $("problem").hidden = false;
      $("problem").textContent = `Could not ${overview ? "refresh" : "load"} the items: ${error.message}`;
      if (!overview) $("message").hidden = true;
    }
  }
  // A slow server, or a task with many shares, is asked less often.
  setTimeout(poll, Math.max(overview?.finished ? POLL_MS.finished : POLL_MS.live, 3 * (performance.now() - began)));
}

function draw() {
  const { report, pace, notes } = overview;
  $("message").hidden = Boolean(report);
  $("report").hidden = !report;
  if (!report) {
    $("message").textContent = notes.join(" ");
    return;
  }
  drawProgress(report, pace);
  $("on-clear").hidden = !overview.on_clear;
  fill($("on-clear"), overview.on_clear, (text) => [text ?? ""]);
  fill($("notes"), notes, () => notes.map((note) => element("p", "", note)));
  fill($("policy"), report.policy, (policy) => [policy]);
  $("download").href = `failures.csv?${query()}`;
  drawFailures(report);
  drawMap(report, showIndexes);
  drawThroughput(report);
  drawLatency(report, pace);
  drawTables(report, overview.shares);
}

function drawProgress(report, pace) {
  const { counts } = report;
  const size = report.stop - report.start;
  const done = counts.success + counts.kept + counts.skipped + counts.failed;
  const running = report.state === "running";

  $("state").className = `pill ${report.state}`;
  $("state").textContent = TITLES[report.state];
  $("done").textContent = count(done);
  $("size").textContent = `of ${plural(size, "item")} done${done < size ? ` · ${Math.floor((100 * done) / size)}%` : ""}`;
  $("bar").setAttribute("aria-valuemax", size);
  $("bar").setAttribute("aria-valuenow", done);
  for (const part of $("bar").children) {
    const items = counts[part.classList[0]];
    part.classList.toggle("some", items > 0);
    part.style.width = `${(100 * items) / size}%`;
  }

  const figures = [
    [running ? "Rate now" : "Rate", rate(pace.items_per_second)],
    [running ? "Elapsed" : "Took", duration(report.updated_at - report.started_at)],
  ];
  if (running) figures.push(["Time left", pace.seconds_left === null ? "–" : duration(Math.ceil(pace.seconds_left))]);
  fill($("figures"), figures, () =>
    figures.map(([name, value]) => element("div", "", element("dt", "", name), element("dd", "", value))),
  );

  const legend = Object.entries({ ...STATES, kept: "kept from earlier tries", running: "running" })
    .map(([state, name]) => [state, counts[state], name])
    .concat([["waiting", Math.max(0, size - done - counts.running), running ? "waiting" : "unfinished"]])
    .filter(([state, items]) => items || state === "success" || state === "failed");
  fill($("legend"), legend, () =>
    legend.map(([state, items, name]) => element("li", state, element("b", "", count(items)), ` ${name}`)),
  );

  $("about").textContent = [
    overview.shares.length ? plural(overview.shares.length, "share") : `Try ${report.try_number}`,
    size < report.total && size > 0 && `indexes ${report.start} to ${report.stop - 1}`,
    `${count(report.concurrency)} at a time`,
    counts.retries && `${count(counts.retries)} item ${counts.retries === 1 ? "retry" : "retries"}`,
  ]
    .filter(Boolean)
    .join(" · ");
}

function drawTables(report, shares) {
  $("slowest-section").hidden = !report.slowest.length;
  fill($("slowest"), report.slowest, (items) =>
    items.map((item) => row(["number", String(item.index)], item.label ?? "", ["number", duration(item.seconds)])),
  );
  $("shares-section").hidden = !shares.length;
  fill($("shares"), shares, () =>
    shares.map(({ map_index, task_state, items, done, failed }) =>
      row(
        ["number", String(map_index)],
        element("span", `pill ${task_state}`, TITLES[task_state] ?? (task_state ?? "not started").replaceAll("_", " ")),
        ["number", items === null ? "" : `${count(done)} of ${count(items)}`],
        ["number", items === null ? "" : count(failed)],
      ),
    ),
  );
}

/** Airflow 3.3.0 gives a plugin's frame no downloads, so there the link is followed from Airflow's own page. */
function download(event) {
  if (!frameElement?.sandbox.length || frameElement.sandbox.contains("allow-downloads")) return;
  event.preventDefault();
  Object.assign(parent.document.createElement("a"), { href: $("download").href, download: "" }).click();
}

$("download").onclick = download;
followTheme();
if (parent !== window) {
  new MutationObserver(followTheme).observe(parent.document.documentElement, { attributeFilter: ["class"] });
}
addEventListener("resize", () => overview && draw());
poll();
