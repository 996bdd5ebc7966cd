// Running items again: the buttons, and the dialog that says first what will run.

import { ask, route, tell } from "./airflow.js";
import { $, element, fill, write } from "./dom.js";
import { clearSelection, selected } from "./selection.js";

const LOOK_MS = 1000;
const LOOKS = { untouched: 15, unknown: 60 }; // The request may still be on its way, or the server at work on it.
const FATES = {
  begun: "The answer was lost, but the rerun has begun.",
  cleared: "The answer was lost. The task was cleared, but not as a rerun: it runs what a plain clear does.",
  untouched: "The answer was lost, and the rerun has not begun: nothing was cleared. You can ask again.",
  unknown: "The answer was lost, and Airflow does not show whether the rerun has begun. Reload the page before you ask again.",
};
const FROM = { start: "#start", failed: "" }; // No step has such a name.

let mayRerun = false;
let overview;
let offer;
let isClearing = false;

export function drawRerun(latest = overview) {
  if (latest?.report?.try_number !== overview?.report?.try_number) clearSelection();
  overview = latest;
  const isPossible = Boolean(mayRerun && overview?.report && overview.finished && !overview.is_earlier_try);
  document.body.classList.toggle("may-rerun", isPossible);
  $("rerun-failed").hidden = !(isPossible && overview.report.counts.failed);
}

/** `choice` has `failed` or `indexes`, and may have a `step`. */
export function offerRerun({ step = FROM.start, ...choice }) {
  const steps = (overview.report?.steps ?? []).map(({ name }) => [name, name]);
  const starts = [["its first step", FROM.start], ["the step that failed", FROM.failed], ...steps];
  $("from").replaceChildren(...starts.map(([text, value]) => new Option(text, value, false, value === step)));
  $("from-label").hidden = !steps.length;
  $("downstream").checked = true;
  write($("cancel"), "Cancel");
  $("rerun").showModal();
  plan(choice);
}

async function plan({ failed, indexes }) {
  const step = $("from").value === FROM.start ? null : $("from").value;
  const mine = (offer = { failed, indexes, step, downstream: $("downstream").checked });
  show({ lines: ["Finding out what would run…"] });
  const answer = await tell(route("rerun.json"), mine).catch((error) => ({ lines: [error.message] }));
  if (mine !== offer) return;
  Object.assign(mine, { confirm: answer.confirm, planned: answer.planned });
  show(answer);
}

function show({ lines, warnings = [], confirm }) {
  write($("plan"), lines.join("\n"));
  fill($("warnings"), warnings, () => warnings.map((warning) => element("p", "note warning", warning)));
  $("confirm").disabled = !confirm;
  for (const id of ["cancel", "downstream", "from"]) $(id).disabled = isClearing;
}

async function confirm() {
  isClearing = true;
  show({ lines: ["Clearing… This can no longer be cancelled."] });
  const { lines, isCleared } = await carryOut(offer);
  const reload = () => parent.location.reload(); // Airflow's page would go on showing the state that the task had.
  if (!lines.length) return reload();
  isClearing = false;
  show({ lines });
  write($("cancel"), "Close");
  $("cancel").focus();
  if (isCleared) {
    $("downstream").disabled = $("from").disabled = true;
    $("rerun").addEventListener("close", reload);
  }
}

async function carryOut({ planned, ...request }) {
  try {
    return { lines: (await tell(route("rerun.json"), request)).notes, isCleared: true };
  } catch (error) {
    if (error.isExplained || error.status < 500) return { lines: [error.message], isCleared: error.status === 504 };
  }
  show({ lines: ["The answer was lost. Finding out whether the rerun has begun…"] });
  for (let looks = 1; ; looks++) {
    const { fate } = await tell(route("fate.json"), { planned }).catch(() => ({ fate: "unknown" }));
    if (looks >= (LOOKS[fate] ?? 0)) return { lines: [FATES[fate]], isCleared: fate !== "untouched" };
    await new Promise((resolve) => setTimeout(resolve, LOOK_MS));
  }
}

$("rerun-failed").onclick = () => offerRerun({ failed: true });
$("rerun-selected").onclick = () => offerRerun({ indexes: [...selected] });
$("downstream").onchange = $("from").onchange = () => plan(offer);
$("cancel").onclick = () => $("rerun").close();
$("confirm").onclick = confirm;
// A browser lets a dialog refuse only the first Escape.
addEventListener("keydown", (event) => isClearing && event.key === "Escape" && event.preventDefault());
$("rerun").onclose = () => isClearing && $("rerun").showModal();
ask("permissions.json").then(
  (permissions) => {
    mayRerun = permissions.may_rerun;
    drawRerun();
  },
  () => {}, // The overview meets the same error, and shows it.
);
