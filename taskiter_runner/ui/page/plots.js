// The throughput and latency plots: bar charts in SVG.

import { $, duration, plural, rate, rateUnit, secondsOf, shape, write } from "./dom.js";

const MARGIN = { left: 36, top: 6, bottom: 20 };
const TIME_STEPS = [0.1, 0.25, 0.5, 1, 2, 5, 10, 15, 30, 60, 120, 300, 600, 900, 1800, 3600, 7200, 21600, 86400];
const compact = new Intl.NumberFormat("en-US", { notation: "compact", maximumSignificantDigits: 3 });

export function drawThroughput(report) {
  const { step, ended, failed } = report.timeline;
  const seconds = secondsOf(report);
  // Several steps to a bar, lest items that end in waves draw a comb.
  const group = Math.ceil(ended.length / Math.min(40, Math.max(8, sum(ended) / 5)));
  const bars = [];
  for (let at = 0; at < ended.length; at += group) {
    const [all, bad] = [ended, failed].map((series) => sum(series.slice(at, at + group)));
    const [from, to] = [at * step, Math.min((at + group) * step, seconds)];
    const previous = bars.at(-1);
    // A sliver at the end would turn a few items into a spike.
    if (previous && to - from < (group * step) / 2) {
      Object.assign(previous, { to, all: previous.all + all, bad: previous.bad + bad });
    } else if (to > from) bars.push({ from, to, all, bad });
  }
  const [unit, unitName] = rateUnit(Math.max(0, ...bars.map(({ from, to, all }) => all / (to - from))));
  write($("throughput-caption"), `items/${unitName}`);

  const drawn = bars.map(({ from, to, all, bad }) => ({
    from,
    to,
    value: (unit * all) / (to - from),
    bad: (unit * bad) / (to - from),
    tip: `${rate(all / (to - from))} at ${duration(to)}\n${plural(all, "item")}${bad ? `, ${bad} failed` : ""}`,
  }));
  draw($("throughput"), drawn, [0, seconds], timeTicks(seconds));
}

export function drawWidth(report) {
  const { step, width = [] } = report.timeline;
  $("width-section").hidden = !width.length;
  if (!width.length) return;
  const seconds = secondsOf(report);
  write($("width-caption"), `${report.batch_size ? "batches" : "items"} allowed at a time, at most ${report.concurrency}`);
  const bars = width.map((value, at) => ({
    from: Math.min(at * step, seconds),
    to: Math.min((at + 1) * step, seconds),
    value,
    tip: `${value} at ${duration((at + 1) * step)}`,
  }));
  draw($("width"), bars, [0, seconds], timeTicks(seconds));
}

function timeTicks(seconds) {
  const step = TIME_STEPS.find((candidate) => seconds / candidate <= 5) ?? seconds / 4;
  const ticks = [[0, "0"]];
  for (let at = step; at < seconds * 0.97; at += step) ticks.push([at, duration(at)]);
  return ticks;
}

export function drawLatency(report, pace) {
  const edge = (bucket) => 10 ** (bucket / 10 - 6);
  const used = report.latency.flatMap((items, bucket) => (items ? [bucket] : []));
  const percentiles = { median: pace.median_seconds, p95: pace.p95_seconds, p99: pace.p99_seconds };
  const told = Object.entries(percentiles).map(([name, seconds]) => `${name} ${duration(seconds)}`);
  write($("latency-title"), report.batch_size ? "Time of an item's batch" : "Time per item");
  write($("latency-caption"), used.length ? told.join(" · ") : "no item has ended in this try");
  const from = Math.floor(((used[0] ?? 41) - 1) / 10) * 10;
  const to = Math.ceil((used.at(-1) ?? 60) / 10) * 10;
  const ticks = [];
  const spacing = to - from > 60 ? 20 : 10;
  for (let bucket = Math.max(from, 0); bucket <= to; bucket += spacing) ticks.push([bucket, duration(edge(bucket))]);
  const bars = used.map((bucket) => ({
    from: bucket - 1,
    to: bucket,
    value: report.latency[bucket],
    tip: `${duration(bucket ? edge(bucket - 1) : 0)} to ${duration(edge(bucket))}\n${plural(report.latency[bucket], "item")}`,
  }));
  draw($("latency"), bars, [from, to], ticks);
}

const sum = (numbers) => numbers.reduce((a, b) => a + b, 0);

function draw(box, bars, [left, right], ticks) {
  const [width, height] = [box.clientWidth - 14, box.clientHeight];
  const floor = height - MARGIN.bottom;
  const top = roundUp(Math.max(1, ...bars.map((bar) => bar.value)));
  const x = (at) => MARGIN.left + ((at - left) / (right - left || 1)) * (width - MARGIN.left);
  const y = (value) => floor - (value / top) * (floor - MARGIN.top);

  const plot = shape("svg", { width, height });
  for (const value of [0, top / 2, top]) {
    plot.append(shape("line", { x1: MARGIN.left, x2: width, y1: y(value), y2: y(value) }));
    plot.append(shape("text", { x: MARGIN.left - 6, y: y(value) + 4, "text-anchor": "end" }, compact.format(value)));
  }
  for (const [at, text] of ticks) plot.append(shape("text", { x: x(at), y: height - 4, "text-anchor": "middle" }, text));
  for (const bar of bars) {
    const across = { x: x(bar.from), width: Math.max(1, x(bar.to) - x(bar.from) - 1) };
    plot.append(shape("rect", { ...across, y: 0, height: floor, class: "hover", "data-tip": bar.tip }));
    for (const [value, name] of [[bar.value, ""], [bar.bad, "failed"]].filter(([value]) => value)) {
      const tall = Math.max(2, floor - y(value));
      plot.append(shape("rect", { ...across, y: floor - tall, height: tall, rx: 1, class: name, "data-tip": bar.tip }));
    }
  }
  box.replaceChildren(plot);
}

function roundUp(value) {
  const power = 10 ** Math.floor(Math.log10(value));
  return power * [1, 1.2, 1.6, 2, 3, 4, 5, 6, 8, 10].find((factor) => factor * power >= value);
}
