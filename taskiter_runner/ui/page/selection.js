// The items that are ticked, on whichever page of whichever search.

import { $, button, count, fill, plural, write } from "./dom.js";

const NAMED = 12;

export const selected = new Set();

const listeners = [];

export const onSelection = (listener) => listeners.push(listener);

export function select(indexes, isSelected) {
  for (const index of indexes) selected[isSelected ? "add" : "delete"](index);
  const ordered = [...selected].sort((a, b) => a - b);
  const wasInUse = $("selection").contains(document.activeElement);
  $("selection").hidden = !selected.size;
  write($("selection-count"), `${plural(selected.size, "item")} selected:`);
  write($("rerun-selected"), `Rerun ${count(selected.size)} selected`);
  fill($("selection-items"), ordered, () => [
    ...ordered.slice(0, NAMED).map(chip),
    ordered.length > NAMED ? `and ${count(ordered.length - NAMED)} more` : "",
  ]);
  if (wasInUse) $(selected.size ? "selection-clear" : "search").focus({ preventScroll: true });
  for (const listener of listeners) listener();
}

export const clearSelection = () => select([...selected], false);

const chip = (index) => Object.assign(button("chip", `${index} ×`, () => select([index], false)), { ariaLabel: `Deselect item ${index}` });

$("selection-clear").onclick = clearSelection;
