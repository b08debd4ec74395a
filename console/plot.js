// A small line chart in SVG, stretched over whatever box it is given.

/** @typedef {{ x: number, y: number }} Point x is from 0 to 1 */

const SIZE = 100;

/**
 * @param {string} tag
 * @param {Record<string, string>} attributes
 */
function shape(tag, attributes) {
  const made = document.createElementNS("http://www.w3.org/2000/svg", tag);
  for (const [name, value] of Object.entries(attributes)) made.setAttribute(name, value);
  return made;
}

/**
 * The least of 1, 2 and 5 times a power of ten that is not below `value`.
 * @param {number} value above 0
 */
export function roundUp(value) {
  const power = 10 ** Math.floor(Math.log10(value));
  return power * ([1, 2, 5].find((step) => step * power >= value) ?? 10);
}

/**
 * @param {Point[][][]} series for each, its unbroken runs of points; a run of one is a dot
 * @param {number} top the value at the upper edge
 */
export function plot(series, top) {
  const at = (/** @type {Point} */ { x, y }) => `${(SIZE * x).toFixed(2)} ${(SIZE * (1 - y / top)).toFixed(2)}`;
  const line = (/** @type {Point[]} */ run) => `M${run.map(at).join("L")}`;
  const area = (/** @type {Point[]} */ run) => `${line(run)}V${SIZE}H${SIZE * run[0].x}Z`;
  const svg = shape("svg", { viewBox: `0 0 ${SIZE} ${SIZE}`, preserveAspectRatio: "none", "aria-hidden": "true" });
  svg.append(shape("path", { class: "grid", d: [0, SIZE / 2, SIZE].map((y) => `M0 ${y}H${SIZE}`).join("") }));
  for (const [i, runs] of [...series.entries()].reverse()) {
    const lines = runs.filter((run) => run.length > 1), dots = runs.filter((run) => run.length === 1);
    svg.append(
      shape("path", { class: `series-${i} area`, d: lines.map(area).join("") }),
      shape("path", { class: `series-${i} line`, d: lines.map(line).join("") }),
      shape("path", { class: `series-${i} dots`, d: dots.map((run) => `${line(run)}h0`).join("") }),
    );
  }
  return svg;
}
