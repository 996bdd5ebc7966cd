// The failures by cause, and the searchable table of failed items.

import { $, count, duration, element, fill, row } from "./dom.js";

const FIRST_ROWS = 10;
const MORE_ROWS = 200;

let report;
let filter = null;
let rows = FIRST_ROWS;

export function drawFailures(latest) {
  report = latest;
  $("causes-section").hidden = $("failures-section").hidden = !report.counts.failed;
  drawCauses();
  drawTable();
}

export function showIndexes(first, last) {
  const name = first === last ? `Index ${first}` : `Indexes ${first} to ${last}`;
  narrow({ name, test: ({ index }) => first <= index && index <= last });
}

function narrow(to) {
  filter = to;
  rows = FIRST_ROWS;
  $("search").value = "";
  drawTable();
  $("failures-section").scrollIntoView({ behavior: "smooth", block: "nearest" });
}

function drawCauses() {
  const list = $("causes");
  const opened = new Set([...list.querySelectorAll("[open]")].map((details) => details.dataset.cause));
  list.style.setProperty("--digits", `${count(report.counts.failed).length}ch`);
  fill(list, report.causes, (causes) =>
    causes.map((cause) => {
      const summary = element(
        "summary",
        "",
        element("span", "count", count(cause.count)),
        element("span", "what", element("b", "", cause.type), " ", cause.message),
        element("span", "where muted mono", cause.where),
      );
      const button = element("button", "", "List these items");
      button.onclick = () => narrow({ name: cause.type, test: (failure) => failure.cause === cause.id });
      const details = element("details", "", summary, element("pre", "", cause.traceback), button);
      details.dataset.cause = cause.id;
      details.open = opened.has(cause.id);
      return details;
    }),
  );
}

function drawTable() {
  const types = new Map(report.causes.map((cause) => [cause.id, cause.id === "other" ? "" : cause.type]));
  const words = $("search").value.toLowerCase().split(/\s+/);
  const found = report.failures.filter((failure) => {
    const text = `${report.name}[${failure.index}] ${failure.label ?? ""} ${types.get(failure.cause)}: ${failure.message}`;
    return (filter?.test(failure) ?? true) && words.every((word) => text.toLowerCase().includes(word));
  });

  const total = count(report.counts.failed);
  $("failures-caption").textContent = found.length === report.counts.failed ? total : `${count(found.length)} of ${total}`;
  $("filter").hidden = !filter;
  $("filter").textContent = `${filter?.name} ×`;
  $("more").hidden = found.length <= rows;
  $("no-match").hidden = found.length > 0;
  $("no-match").textContent = report.cut.includes("failures")
    ? "None of the listed failures matches. The download has the indexes of the others."
    : "No failed item matches.";
  fill($("failures"), found.slice(0, rows), (failures) =>
    failures.map((failure) =>
      row(
        ["number", String(failure.index)],
        failure.label ?? "",
        ["", element("b", "", types.get(failure.cause)), " ", failure.message],
        ["number", String(failure.attempts)],
        ["number", duration(failure.seconds)],
      ),
    ),
  );
}

$("search").oninput = drawTable;
$("filter").onclick = () => narrow(null);
$("more").onclick = () => {
  rows += MORE_ROWS;
  drawTable();
};
