// Running items again: the buttons, the selection, and the dialog that says first what will run.

import { ask, route, tell } from "./airflow.js";
import { $, count, write } from "./dom.js";

export const selected = new Set();

let mayRerun = false;
let overview;
let offer;

export function drawRerun(latest = overview) {
  if (latest?.report.try_number !== overview?.report.try_number) selected.clear();
  overview = latest;
  const isPossible = Boolean(mayRerun && overview?.finished && !overview.is_earlier_try);
  document.body.classList.toggle("may-rerun", isPossible);
  $("rerun-failed").hidden = !(isPossible && overview.report.counts.failed);
  $("rerun-item").hidden = !isPossible;
  $("rerun-selected").hidden = !(isPossible && selected.size);
  write($("rerun-selected"), `Rerun ${count(selected.size)} selected`);
}

export function select(index, isSelected) {
  if (isSelected) selected.add(index);
  else selected.delete(index);
  drawRerun();
}

export async function offerRerun(choice) {
  const mine = (offer = { ...choice, downstream: $("downstream").checked });
  show("Finding out what would run…", false);
  if (!$("rerun").open) $("rerun").showModal();
  const plan = await tell(route("rerun.json"), mine).catch((error) => ({ lines: [error.message] }));
  if (mine !== offer) return;
  mine.confirm = plan.confirm;
  show(plan.lines.join("\n"), Boolean(plan.confirm));
}

function show(text, canConfirm) {
  write($("plan"), text);
  $("confirm").disabled = !canConfirm;
}

async function confirm() {
  show("Clearing…", false);
  const before = overview.report;
  const reload = () => parent.location.reload(); // Airflow's page would go on showing the state that the task had.
  let notes;
  try {
    ({ notes } = await tell(route("rerun.json"), offer));
  } catch (error) {
    if (error.isExplained || error.status < 500) return show(error.message, false);
    show("The answer was lost. Finding out whether the task was cleared…", false);
    if (!(await wasCleared(before))) return show(`${error.message} The task has not been seen cleared; reload the page before you ask again.`, false);
    notes = ["The answer was lost, but the task has been cleared. Its log will say whether it runs as a rerun."];
  }
  if (!notes.length) return reload();
  show(notes.join("\n"), false);
  $("rerun").addEventListener("close", reload);
}

/** The server goes on with a rerun whose answer can't be delivered. */
async function wasCleared(before) {
  for (let looks = 0; looks < 30; looks++) {
    const now = await ask(route("overview.json")).catch(() => null);
    if (now && (!now.finished || now.report?.started_at !== before.started_at || now.report.try_number !== before.try_number)) return true;
    await new Promise((resolve) => setTimeout(resolve, 1000));
  }
  return false;
}

$("rerun-failed").onclick = () => offerRerun({ failed: true });
$("rerun-selected").onclick = () => offerRerun({ indexes: [...selected] });
$("downstream").onchange = () => offerRerun({ failed: offer.failed, indexes: offer.indexes });
$("cancel").onclick = () => $("rerun").close();
$("confirm").onclick = confirm;
ask("permissions.json").then(
  (permissions) => {
    mayRerun = permissions.may_rerun;
    drawRerun();
  },
  () => {}, // The overview meets the same error, and shows it.
);
