// What ties the tab to Airflow's page around it, and to the server.

import { element } from "./dom.js";
import { place } from "./place.js";

/** The task's address. Airflow leaves {MAP_INDEX} as it is for a task that isn't mapped, and has no word for a loop's pass. */
export function address() {
  const parameters = new URLSearchParams(location.search);
  if (!/^\d+$/.test(parameters.get("map_index"))) parameters.delete("map_index");
  for (const [name, value] of new URLSearchParams(parent.location.search)) {
    if (name === "region_id" || name === "region_index") parameters.set(name, value);
  }
  return parameters;
}

/** A route's URL for this task and the chosen try. */
export function route(name, more = {}) {
  const parameters = address();
  for (const [key, value] of Object.entries({ try_number: place.try, ...more })) {
    if ((value ?? "") !== "") parameters.set(key, value);
  }
  return `${name}?${parameters}`;
}

export async function ask(url, options) {
  const response = await fetch(url, options);
  if (response.status === 401) throw Object.assign(new Error("Your session has ended; reload the page to log in."), { isExplained: true });
  const body = await response.json().catch(() => ({}));
  if (response.ok) return body;
  const message = typeof body.detail === "string" ? body.detail : `The server answered ${response.status}.`;
  throw Object.assign(new Error(message), { status: response.status, isExplained: typeof body.detail === "string" });
}

export const tell = (url, body) =>
  ask(url, { method: "POST", headers: { "Content-Type": "application/json", "X-Taskiter": "1" }, body: JSON.stringify(body) });

/** A link to something below the task's page in a run. For a share, the task is the one that it is of. */
function taskLink(text, run, below) {
  const [, base, dag] = location.pathname.match(/^(.*)\/taskiter\/dags\/([^/]+)\//);
  const task = encodeURIComponent(address().get("task_id").replace(/__shares$/, ""));
  const href = `${base}/dags/${dag}/runs/${encodeURIComponent(run)}/tasks/${task}${below}`;
  return Object.assign(element("a", "", text), { href, onclick: followOutside });
}

/** A link to one share's page, or to the list of them. */
export const shareLink = (text, number) =>
  taskLink(text, address().get("run_id"), `__shares/mapped${number === undefined ? "" : `/${number}/plugin/taskiter`}`);

/** A link to this tab in another run, and there to the item with a key. */
export const runLink = (text, run, key) =>
  taskLink(text, run, `/plugin/taskiter${key === undefined ? "" : `#${new URLSearchParams({ search: key })}`}`);

/** A plugin's frame may not leave the page, and on Airflow 3.3.0 may not download. So Airflow's page follows the link. */
export function followOutside(event) {
  if (event.ctrlKey || event.metaKey || event.shiftKey) return;
  event.preventDefault();
  const link = Object.assign(parent.document.createElement("a"), { href: event.currentTarget.href });
  if (event.currentTarget.hasAttribute("download")) link.download = "";
  link.click();
}

/** Have `onNews` called when Airflow's page has asked about a task or has changed one. */
export function followAirflow(onNews) {
  followTheme();
  if (!frameElement) return;
  const passes = String(address());
  const theme = new MutationObserver(followTheme);
  const frame = new MutationObserver(followAddress);
  const requests = new parent.PerformanceObserver((list) => {
    if (String(address()) !== passes) location.reload();
    else if (list.getEntries().some(({ name }) => /\/api\/v2\/.*(taskInstances|\/clear)/i.test(name))) onNews();
  });
  theme.observe(parent.document.documentElement, { attributeFilter: ["class"] });
  frame.observe(frameElement, { attributeFilter: ["src"] });
  requests.observe({ type: "resource" });
  addEventListener("pagehide", ({ persisted }) => persisted || [theme, frame, requests].forEach((each) => each.disconnect()));
  followAddress();
}

/** Left to itself the frame gets a history entry for each task, and Back would then turn it back without the page. */
function followAddress() {
  if (frameElement.src !== location.href) location.replace(frameElement.src);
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
