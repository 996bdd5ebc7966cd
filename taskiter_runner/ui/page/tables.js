// The small tables: what is held back, what runs longest or waits for a retry, the slowest items and the shares.

import { shareLink } from "./airflow.js";
import { $, count, duration, element, fill, keep, meter, pill, row, write } from "./dom.js";
import { itemLink } from "./item.js";

const LONG_SECONDS = 3;
const NAMED = 5;
const WAITS = {
  limit: ({ limit }) => ["Limit", limit],
  retry_after: ({ seconds }) => ["Retry-After", `the service has asked for a pause, with ${duration(seconds ?? 0)} to go`],
  width: () => ["Width", "earlier items of this value have yet to end"],
  paused: ({ limit }) => ["Paused", `${limit} is 0`],
  stopped: () => ["Stopped", "too many items in a row have failed for stop_after; a retry or a clear resumes"],
};

export function drawTables({ report, shares }) {
  drawWaits(report.waits ?? []);
  drawRunning(report);
  drawRetrying(report);
  $("slowest-section").hidden = !report.slowest.length;
  write($("slowest-caption"), report.batch_size ? "each has the time of its batch" : "");
  keep($("slowest"), report.slowest, (item) => `${item.index} ${item.seconds}`, (item) =>
    row(["number", itemLink(item.index)], nameCell(item.label), ["number", duration(item.seconds)]),
  );
  drawShares(shares);
}

const nameCell = (name) => ["name", element("div", "", String(name ?? ""))];

function drawWaits(waits) {
  $("waits-section").hidden = !waits.length;
  $("waits").parentNode.classList.toggle("without-steps", !waits.some((wait) => wait.step));
  fill($("waits"), waits, () =>
    waits.map((wait) => {
      const [name, why] = WAITS[wait.reason](wait);
      const value = wait.value === undefined ? element("span", "muted", "all items") : wait.value;
      const kind = element("span", `pill ${wait.reason === "stopped" ? "stopped" : "retrying"}`, name);
      return row(["step-name", wait.step ?? ""], ["value", value], ["", kind, " ", why], ["number", wait.items ? count(wait.items) : ""]);
    }),
  );
}

function drawRunning(report) {
  const items = (report.longest_running ?? []).filter((item) => item.seconds >= LONG_SECONDS).slice(0, NAMED);
  $("running-section").hidden = !items.length;
  const make = (item) => row(["number", itemLink(item.index)], nameCell(item.label), ["number"]);
  keep($("running"), items, (item) => String(item.index), make, (tr, item) => write(tr.lastChild, duration(item.seconds)));
}

function drawRetrying({ counts, unfinished = [] }) {
  const items = counts.retrying ? unfinished.filter((item) => item.error).slice(0, NAMED) : [];
  $("retrying-section").hidden = !items.length;
  write($("retrying-caption"), counts.retrying > items.length ? `${items.length} of ${count(counts.retrying)}; the list has them under Unfinished` : "");
  const make = (item) => row(["number", itemLink(item.index)], nameCell(item.label ?? item.key ?? item.preview), ["error", element("div")], ["number minor"], ["number"]);
  keep($("retrying"), items, (item) => String(item.index), make, ({ cells }, item) => {
    write(cells[2].firstChild, item.error);
    write(cells[3], String(item.attempts));
    write(cells[4], duration(item.retry_in));
  });
}

function drawShares(shares) {
  $("shares-section").hidden = !shares.length;
  const longest = Math.max(...shares.map((share) => share.seconds));
  const make = ({ map_index }) =>
    row(["number", shareLink(String(map_index), map_index)], ["state"], ["number"], ["number"], ["number"], ["number"], ["share-of"]);
  keep($("shares"), shares, (share) => String(share.map_index), make, ({ cells }, share) => {
    const { task_state, items, done, failed, seconds } = share;
    fill(cells[1], task_state, () => [pill(task_state)]);
    write(cells[2], String(share.try_number ?? ""));
    write(cells[3], items === null ? "" : items ? `${count(done)} of ${count(items)}` : "empty");
    write(cells[4], items ? count(failed) : "");
    write(cells[5], seconds === null ? "" : duration(seconds));
    fill(cells[6], seconds / longest, (part) => (seconds === null ? [] : [meter(part)]));
  });
}
