// Elements and figures. Nothing in the page is ever parsed as HTML: users' text goes in through `append`, as text.

export const $ = (id) => document.getElementById(id);

export function element(tag, className, ...children) {
  const made = document.createElement(tag);
  if (className) made.className = className;
  made.append(...children);
  return made;
}

/** A table row. A cell is a child, or `[className, ...children]`. */
export const row = (...cells) =>
  element("tr", "", ...cells.map((cell) => (Array.isArray(cell) ? element("td", ...cell) : element("td", "", cell))));

const shown = new WeakMap();

/** Replace a node's children only if `data` has changed, so that a refresh leaves selected text alone. */
export function fill(node, data, make) {
  const key = JSON.stringify(data);
  if (shown.get(node) !== key) node.replaceChildren(...make(data));
  shown.set(node, key);
}

export function write(node, text) {
  if (node.textContent !== text) node.textContent = text;
}

/** Whether the focus or some selected text is in a node. */
export const isInUse = (node) =>
  node.contains(document.activeElement) || (!getSelection().isCollapsed && getSelection().containsNode(node, true));

/** Give a node one child for each entry. A child stays for as long as its key does, and is not moved while in use. */
export function keep(node, entries, keyOf, make, update = () => {}) {
  const keys = new Set(entries.map(keyOf));
  for (const child of [...node.children]) if (!keys.has(child.dataset.key)) child.remove();
  const present = new Map([...node.children].map((child) => [child.dataset.key, child]));
  const mayMove = !isInUse(node);
  let previous = null;
  for (const entry of entries) {
    const child = present.get(keyOf(entry)) ?? make(entry);
    const place = previous ? previous.nextSibling : node.firstChild;
    if (child !== place && (mayMove || !child.parentNode)) node.insertBefore(child, place);
    child.dataset.key = keyOf(entry);
    update(child, entry);
    previous = child;
  }
}

export function button(className, text, onclick) {
  return Object.assign(element("button", className, text), { type: "button", onclick });
}

export function shape(tag, attributes, ...children) {
  const made = document.createElementNS("http://www.w3.org/2000/svg", tag);
  for (const [name, value] of Object.entries(attributes)) made.setAttribute(name, value);
  made.append(...children);
  return made;
}

/** A bar that is so much of its room. */
export function meter(part) {
  const bar = element("i");
  bar.style.width = `${100 * (part || 0)}%`;
  return element("div", "meter", bar);
}

export const figures = (pairs) =>
  pairs.map(([name, value]) => element("div", "", element("dt", "", name), element("dd", "", value)));

const TITLES = {
  success: "Succeeded",
  retrying: "Waiting for a retry",
  up_for_retry: "Waiting for a retry",
  upstream_failed: "Upstream failed",
};
export const title = (state) => TITLES[state] ?? (state ?? "not started").replace(/^./, (first) => first.toUpperCase());
export const pill = (state) => element("span", `pill ${state}`, title(state));

export const count = (number) => number.toLocaleString("en-US");
export const plural = (number, noun, nouns = `${noun}s`) => `${count(number)} ${number === 1 ? noun : nouns}`;
export const figure = (number) => count(number >= 10 ? Math.round(number) : Math.round(number * 10) / 10);

export function duration(seconds) {
  if (seconds < 0.0009995) return `${figure(seconds * 1e6)} µs`;
  if (seconds < 0.9995) return `${figure(seconds * 1000)} ms`;
  if (seconds < 59.5) return `${figure(seconds)} s`;
  const whole = Math.round(seconds);
  const [hours, minutes] = [Math.floor(whole / 3600), Math.floor(whole / 60) % 60];
  if (hours) return `${hours} h${minutes ? ` ${minutes} min` : ""}`;
  return `${minutes} min${whole % 60 ? ` ${whole % 60} s` : ""}`;
}

export const secondsOf = (report) => report.updated_at - report.started_at - (report.idle_seconds ?? 0);

/** The unit in which a rate is at least 1, as `[seconds, name]`. */
export function rateUnit(perSecond) {
  if (perSecond === 0 || perSecond >= 1) return [1, "s"];
  return perSecond * 60 >= 1 ? [60, "min"] : [3600, "h"];
}

export function rate(perSecond) {
  const [seconds, name] = rateUnit(perSecond);
  return `${figure(perSecond * seconds)}/${name}`;
}

addEventListener("pointermove", ({ target, clientX, clientY }) => {
  const tip = $("tip");
  tip.hidden = !target.dataset?.tip;
  if (tip.hidden) return;
  tip.textContent = target.dataset.tip;
  tip.style.left = `${Math.max(0, Math.min(clientX + 12, innerWidth - tip.offsetWidth - 20))}px`;
  tip.style.top = `${clientY + 20 + tip.offsetHeight < innerHeight ? clientY + 16 : clientY - tip.offsetHeight - 8}px`;
});
document.documentElement.addEventListener("pointerleave", () => ($("tip").hidden = true));
