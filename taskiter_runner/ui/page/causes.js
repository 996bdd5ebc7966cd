// The failures by cause.

import { $, button, count, element, keep, write } from "./dom.js";
import { narrow } from "./list.js";

export function drawCauses(report) {
  $("causes-section").hidden = !report.counts.failed;
  $("causes").style.setProperty("--digits", `${count(report.counts.failed).length}ch`);
  keep($("causes"), report.causes, (cause) => `${report.try_number} ${cause.id}`, make, (details, cause) => {
    write(details.querySelector(".count"), count(cause.count));
    write(details.querySelector(".varies"), cause.varies ? "and similar" : "");
  });
}

function make(cause) {
  const summary = element(
    "summary",
    "",
    element("span", "count"),
    element("span", "what", element("b", "", cause.type), " ", cause.message),
    element("span", "varies muted"),
    element("span", "where muted mono", cause.where),
  );
  const list = button("", "List these items", () => narrow({ cause: cause.id, state: "failed" }));
  return element("details", "", summary, element("pre", "", cause.traceback), list);
}
