// What the reader is looking at. It stands in the fragment of the page's address, which Airflow leaves alone.

import { write } from "./dom.js";

const NUMBERS = ["try", "first", "last", "item"];
const TEXTS = ["state", "search", "cause", "step"];
const COPIED_MS = 2000;

/** Each of those names, or null. Only this module changes it. */
export const place = {};

const listeners = [];
let lastChange = null;

export const onMove = (listener) => listeners.push(listener);

/** Each move is a step for Back, but typing a search is only one. */
export function go(changes) {
  const address = addressOf({ ...place, ...changes });
  if (address === addressOf(place)) return;
  const isTyping = Object.keys(changes).join() === "search" && lastChange === "search";
  parent.history[isTyping ? "replaceState" : "pushState"](parent.history.state, "", address);
  follow();
  lastChange = Object.keys(changes).join();
}

function addressOf(values) {
  const fragment = String(new URLSearchParams(Object.entries(values).filter(([, value]) => (value ?? "") !== "")));
  return parent.location.href.split("#")[0] + (fragment && `#${fragment}`);
}

function follow() {
  const given = new URLSearchParams(parent.location.hash.slice(1));
  const before = { ...place };
  for (const name of NUMBERS) place[name] = /^\d{1,9}$/.test(given.get(name)) ? Number(given.get(name)) : null;
  for (const name of TEXTS) place[name] = given.get(name) || null;
  lastChange = null;
  const hasChanged = (...names) => names.some((name) => place[name] !== before[name]);
  for (const listener of listeners) listener(hasChanged);
}

/** Make a button copy the address. `implied` gives what the page has chosen by itself. */
export function copyOnClick(button, implied = () => ({})) {
  const name = button.textContent;
  button.onclick = async () => {
    const address = addressOf({ ...place, ...implied() });
    write(button, (await copy(address, button)) ? "Copied" : "Copy it from the address bar");
    setTimeout(() => write(button, name), COPIED_MS);
  };
}

/** A page that is served without TLS has no clipboard object. */
async function copy(text, button) {
  try {
    await navigator.clipboard.writeText(text);
    return true;
  } catch {
    const field = Object.assign(document.createElement("input"), { value: text });
    button.after(field);
    field.select();
    const isCopied = document.execCommand("copy");
    field.remove();
    button.focus();
    return isCopied;
  }
}

parent.addEventListener("popstate", follow);
addEventListener("pagehide", ({ persisted }) => persisted || parent.removeEventListener("popstate", follow));
follow();
