// Events a second, from the node's counters, for as long as the page has been open.

import { element, render } from "./dom.js";
import { count } from "./format.js";

const SPAN_MS = 120000;
const SERIES = { published: "published here", backfilled: "from peers" };

let points = [];
let sample = null;

export function noteCounters(counters, now) {
  const before = sample;
  sample = counters && { ...counters, at: Date.parse(now) };
  if (!(before && sample && sample.at > before.at)) return;
  // A new broker counts from zero.
  const rate = (name) => (1000 * Math.max(0, sample[name] - before[name])) / (sample.at - before.at);
  points = points.filter(({ at }) => sample.at - at < SPAN_MS && at < sample.at);
  points.push({ at: sample.at, published: rate("published"), backfilled: rate("backfilled") });
}

export function showThroughput() {
  const names = Object.keys(SERIES);
  const top = roundUp(Math.max(1, ...points.flatMap((point) => names.map((name) => point[name]))));
  render("throughput",
    element("div.tools", element("h2", "Events a second"), names.map((name) =>
      element(`span.series.${name}`, element("b", count(sample && points.at(-1)?.[name])), " ", SERIES[name]))),
    element("div.plot",
      element("span", { id: "peak" }, count(top)),
      element("svg", { viewBox: "0 0 100 100", preserveAspectRatio: "none", role: "img", "aria-label": "Events a second" },
        points.length > 1 && names.map((name) => pathsOf(name, top)))),
    element("div.axis", element("span", "2 minutes ago"), element("span", "now")));
}

function roundUp(number) {
  const step = 10 ** Math.floor(Math.log10(number));
  return Math.ceil(number / step) * step;
}

function pathsOf(name, top) {
  const x = ({ at }) => (100 - (100 * (points.at(-1).at - at)) / SPAN_MS).toFixed(2);
  const line = `M${points.map((point) => `${x(point)},${(100 - (100 * point[name]) / top).toFixed(2)}`).join("L")}`;
  return [element(`path.area.${name}`, { d: `${line}V100H${x(points[0])}Z` }), element(`path.${name}`, { d: line })];
}
