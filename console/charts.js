// The live charts: which suit the model, and the readings of the last two minutes.
import { byId, element } from "./dom.js";
import { amount, duration, percent } from "./format.js";
import { plot, roundUp } from "./plot.js";
import { readBetween } from "./readings.js";

/** @typedef {import("./status.js").Status} Status */
/** @typedef {import("./readings.js").Readings} Readings */

/**
 * @typedef {object} Chart
 * @property {string} title
 * @property {[keyof Readings, string][]} series each with the words that follow its value
 * @property {(value: number) => string} format
 * @property {number} least the scale ends no lower
 */

const WINDOW_SECONDS = 120;
const SPAN_SECONDS = 5; // that a rate or a mean covers, so that single requests do not make it leap
const GAP_SECONDS = 5; // a line does not bridge a longer time without a reading

/** @type {Record<string, Chart>} */
const CHARTS = {
  output: { title: "Throughput", series: [["generatedRate", "tokens/s out"]], format: amount, least: 10 },
  input: { title: "Throughput", series: [["promptRate", "tokens/s in"]], format: amount, least: 10 },
  requests: { title: "Finished inputs", series: [["requestRate", "a second"]], format: amount, least: 2 },
  latency: { title: "Latency", series: [["requestSeconds", "mean"]], format: duration, least: 0.01 },
  first: { title: "Time to first token", series: [["firstTokenSeconds", "mean"]], format: duration, least: 0.01 },
  later: { title: "Time between tokens", series: [["laterTokenSeconds", "mean"]], format: duration, least: 0.001 },
  queue: { title: "Queue", series: [["running", "running"], ["waiting", "waiting"]], format: amount, least: 2 },
  kv: { title: "KV cache", series: [["kvHeld", "held"], ["kvCached", "cached"]], format: percent, least: 0.01 },
  hits: { title: "Cache hits", series: [["hitRate", "of prompt tokens"]], format: percent, least: 1 },
};

/** @type {{ seconds: number, readings: Readings }[]} */
let samples = [];
/** @type {Status[]} */
let recent = [];

/** @param {Status} status */
function chartsFor({ model, role }) {
  const { output, input, requests, latency, first, later, queue, kv, hits } = CHARTS;
  if (role === "prefill") return [input, queue, kv, hits];
  if (model.generates) return [output, first, later, queue, kv, hits];
  return [input, requests, latency, queue, ...(model.keeps_kv ? [kv, hits] : [])];
}

/**
 * @param {keyof Readings} name
 * @param {number} nowSeconds
 */
function runsOf(name, nowSeconds) {
  /** @type {import("./plot.js").Point[][]} */
  const runs = [];
  let lastSeconds = -Infinity;
  for (const { seconds, readings: { [name]: y } } of samples) {
    if (y === null) continue;
    if (seconds - lastSeconds > GAP_SECONDS) runs.push([]);
    runs.at(-1)?.push({ x: 1 - (nowSeconds - seconds) / WINDOW_SECONDS, y });
    lastSeconds = seconds;
  }
  return runs;
}

/**
 * @param {Chart} chart
 * @param {number} nowSeconds
 */
function draw({ title, series, format, least }, nowSeconds) {
  const runs = series.map(([name]) => runsOf(name, nowSeconds));
  const top = roundUp(Math.max(least, ...runs.flat(2).map((point) => point.y)));
  const latest = series.map(([, words], i) => {
    const point = runs[i].at(-1)?.at(-1);
    return element(
      "span",
      { class: `reading series-${i}` },
      element("b", {}, point ? format(point.y) : "–"),
      " ",
      words,
    );
  });
  return element(
    "figure",
    { class: "card chart", "aria-label": title },
    element("figcaption", {}, title),
    element("p", { class: "readings" }, ...latest),
    element("div", { class: "plot", "aria-hidden": "true" }, plot(runs, top), element("span", {}, format(top))),
  );
}

/** @param {Status} status */
export function showCharts(status) {
  const seconds = status.clock_seconds;
  const previous = recent.at(-1);
  if (previous?.started === status.started && previous.instances.length === status.instances.length) {
    while (recent.length > 1 && seconds - recent[1].clock_seconds >= SPAN_SECONDS) recent.shift();
    samples.push({ seconds, readings: readBetween(recent[0], status) });
  } else {
    samples = [];
    recent = [];
  }
  recent.push(status);
  samples = samples.filter((sample) => seconds - sample.seconds <= WINDOW_SECONDS);
  byId("charts", HTMLElement).replaceChildren(...chartsFor(status).map((chart) => draw(chart, seconds)));
}
