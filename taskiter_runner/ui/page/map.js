// The map: one square for each cell of the report, in index order.

import { $, count, element, write } from "./dom.js";
import { go } from "./place.js";

const STATES = { kept: "kept", success: "succeeded", skipped: "skipped", failed: "failed" };

export function drawMap({ report, cell_sizes }, onPick) {
  const { map } = report;
  const cells = map.success.length;
  const grid = $("map");
  const worst = Math.max(...map.failed);
  const failures = new Map(report.failures.map((failure) => [failure.index, failure]));

  const rest = report.counts.unchecked ? "unfinished or not yet checked" : "unfinished";
  const names = { ...STATES, kept: !report.counts.unchanged ? "kept" : report.counts.unchanged < report.counts.kept ? "kept or unchanged" : "unchanged" };
  const fitting = Math.max(10, Math.floor(grid.clientWidth / (cells > 300 ? 7.5 : 18)));
  grid.style.setProperty("--columns", [100, 50, 25, 20, 10].find((columns) => columns <= fitting));
  if (grid.children.length !== cells) grid.replaceChildren(...map.success.map(() => element("i")));
  const several = `${count(map.cell_size)} to a square, in index order${worst ? "; coloured as failed if any did" : ""}`;
  write($("map-caption"), map.cell_size === 1 ? "one square each, in index order" : several);

  [...grid.children].forEach((square, cell) => {
    const first = Math.max(report.start, (map.first + cell) * map.cell_size);
    const last = Math.min(report.stop, (map.first + cell + 1) * map.cell_size) - 1;
    const size = cell_sizes[cell] ?? last - first + 1;
    const isOne = first === last;
    const present = Object.keys(STATES).filter((state) => map[state][cell]);
    const left = size - present.reduce((sum, state) => sum + map[state][cell], 0);
    const failed = map.failed[cell];

    square.style.background = failed ? redness(failed, worst) : layers(map, cell, present, size);
    square.hidden = !size;
    square.onclick = () => (isOne ? go({ item: first }) : onPick(first, last, failed > 0));
    if (isOne) {
      const failure = failures.get(first);
      const name = `Index ${first}${failure?.label ? ` (${failure.label})` : ""}`;
      square.dataset.tip = `${name}: ${names[present[0]] ?? rest}\n${failure?.message ?? ""}`.trim();
    } else {
      const parts = present.map((state) => `${count(map[state][cell])} ${names[state]}`);
      if (left) parts.push(`${count(left)} ${rest}`);
      square.dataset.tip = `Indexes ${first} to ${last}\n${parts.join(", ")}`;
    }
  });
}

/** One failure in a thousand must show, and a cluster must stand out from that. */
function redness(failed, worst) {
  const strength = 55 + 45 * (worst > 1 ? Math.log(failed) / Math.log(worst) : 1);
  return `color-mix(in srgb, var(--failed) ${strength}%, var(--page))`;
}

function layers(map, cell, present, size) {
  let filled = 0;
  const stops = present.map((state) => `var(--${state}) 0 ${(filled += (100 * map[state][cell]) / size)}%`);
  return `linear-gradient(to top, ${[...stops, "var(--waiting) 0 100%"].join(", ")})`;
}
