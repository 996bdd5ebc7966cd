// A group's steps as a diagram. Each stands after those that it follows, across the page or, if that is narrow, down it.

import { $, button, count, duration, element, fill, plural, rate, secondsOf, shape, write } from "./dom.js";
import { narrow } from "./list.js";

const LEAST_WIDTH = 190;
const STATES = { kept: "kept", success: "succeeded", skipped: "skipped", failed: "failed" };

export function drawSteps({ report, size, bottleneck }) {
  const steps = report.steps ?? [];
  $("steps-section").hidden = !steps.length;
  if (!steps.length) return;
  const { layers, edges } = layOut(steps);
  const box = $("steps");
  const layer = (names) => element("div", "layer", ...names.map((name) => (typeof name === "number" ? card(steps[name], name) : gap(name))));
  fill(box, [layers, steps.map(({ name }) => name)], () => [shape("svg", { "aria-hidden": true }), ...layers.map(layer)]);
  box.classList.toggle("down", box.clientWidth < LEAST_WIDTH * layers.length);
  steps.forEach((step, at) => update(nodeOf(at), step, report, size, step.name === bottleneck));
  write($("steps-caption"), bottleneck ? `${bottleneck} is the bottleneck: at its width and rate, its calls take the longest` : "");
  drawEdges(edges, box.classList.contains("down"));
}

/** An edge that skips layers gets a gap in each, so that it passes beside their steps and not behind them. */
function layOut(steps) {
  const [depths, layers, edges] = [[], [], []];
  steps.forEach(({ parents }, at) => {
    depths[at] = Math.max(-1, ...parents.map((parent) => depths[parent])) + 1;
    (layers[depths[at]] ??= []).push(at);
    for (const parent of parents) {
      const path = [parent];
      for (let depth = depths[parent] + 1; depth < depths[at]; depth++) {
        path.push(`${parent}-${depth}`);
        if (!layers[depth].includes(path.at(-1))) layers[depth].push(path.at(-1));
      }
      edges.push([...path, at]);
    }
  });
  return { layers, edges };
}

const nodeOf = (name) => $("steps").querySelector(`[data-node="${name}"]`);

function gap(name) {
  const made = element("div", "gap");
  made.dataset.node = name;
  return made;
}

function card({ name }, at) {
  const failed = button("link", "", () => narrow({ step: name, state: "failed" }));
  const bar = element("div", "bar", ...Object.keys(STATES).map((state) => element("i", state)));
  const heading = element("div", "step-heading", element("b", "", name), element("span", "pill", "Bottleneck"));
  const made = element("div", "step", heading, bar, element("p", "", element("span"), failed), element("p", "muted"), element("p", "muted"));
  made.dataset.node = at;
  return made;
}

function update(node, step, report, size, isBottleneck) {
  const { width, batch_size, calls = 0, seconds = 0, least_seconds = 0, failed = 0, waiting = 0 } = step;
  const [heading, bar, counts, pace, limits] = node.children;
  node.classList.toggle("bottleneck", isBottleneck);
  heading.lastChild.hidden = !isBottleneck;
  for (const part of bar.children) part.style.width = `${(100 * (step[part.className] ?? 0)) / (size || 1)}%`;
  const told = ["success", "kept", "skipped"].filter((state) => step[state] || state === "success");
  const parts = told.map((state) => `${count(step[state] ?? 0)} ${STATES[state]}`);
  if (waiting) parts.push(`${count(waiting)} ${report.state === "running" ? "here now" : "stopped here"}`);
  write(counts.firstChild, parts.join(", ") + (failed ? ", " : ""));
  counts.lastChild.hidden = !failed;
  write(counts.lastChild, `${count(failed)} failed`);
  const elapsed = secondsOf(report) || Infinity;
  write(pace, calls ? `${rate(((step.success ?? 0) + failed) / elapsed)} · ${duration(seconds / calls)} a call` : "No call in this try");
  const busy = calls && `${Math.min(100, Math.round((100 * least_seconds) / elapsed))}% busy`;
  const wide = batch_size ? `${plural(width, "batch", "batches")} of ${count(batch_size)}` : `${count(width)} wide`;
  write(limits, [wide, busy].filter(Boolean).join(" · "));
}

function drawEdges(edges, isDown) {
  const origin = $("steps").getBoundingClientRect();
  /** Where an edge enters a node and where it leaves it, each as [along, across]. */
  const ends = (name) => {
    const { left, right, top, bottom } = nodeOf(name).getBoundingClientRect();
    const [xs, ys] = [[left, right].map((x) => x - origin.left), [top, bottom].map((y) => y - origin.top)];
    const [along, across] = isDown ? [ys, xs] : [xs, ys];
    return along.map((each) => [each, (across[0] + across[1]) / 2]);
  };
  const point = (along, across) => (isDown ? `${across} ${along}` : `${along} ${across}`);
  const lines = edges.map((path) => {
    const [[, start], ...rest] = path.map(ends);
    let [from, line] = [start, `M${point(...start)}`];
    for (const [at, [entry, exit]] of rest.entries()) {
      const middle = (from[0] + entry[0]) / 2;
      line += `C${point(middle, from[1])} ${point(middle, entry[1])} ${point(entry[0] - 6, entry[1])}`;
      from = at < rest.length - 1 ? exit : entry;
      line += `L${point(...from)}`;
    }
    return `${line}M${point(from[0] - 5, from[1] - 4)}L${point(...from)}L${point(from[0] - 5, from[1] + 4)}`;
  });
  fill($("steps").firstChild, lines, () => lines.map((d) => shape("path", { d })));
}
