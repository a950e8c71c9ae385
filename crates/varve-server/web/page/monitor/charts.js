// Bars and charts. A `tone` is a class that sets a colour.

import { element, shape } from "../dom.js";
import { count, rate } from "../format.js";

/** @typedef {{tone: string, label: string, amount: number}} Part */

/**
 * @param {string} tone
 * @param {string} label
 */
export function key(tone, label) {
  return element("span", {}, element("i", tone), label);
}

/**
 * A titled bar of parts, with their legend.
 * @param {string} title
 * @param {string} note
 * @param {Part[]} parts
 * @param {number} whole
 */
export function stack(title, note, parts, whole) {
  const present = parts.filter(({ amount }) => amount > 0);
  const segment = (/** @type {Part} */ { tone, amount }) => {
    const node = element("i", tone);
    node.style.width = `${(100 * amount) / whole}%`;
    return node;
  };
  return element(
    "div",
    "stack",
    element("div", "row", element("b", {}, title), element("span", "quiet end", note)),
    element("div", "bar", ...present.map(segment)),
    element("div", "legend", ...present.map(({ tone, label }) => key(tone, label))),
  );
}

/**
 * The least of 1, 2, 4, 6, 8 and 10 times a power of ten that is not below `value`.
 * @param {number} value
 */
function ceiling(value) {
  const power = 10 ** Math.floor(Math.log10(value));
  return ([1, 2, 4, 6, 8].find((factor) => factor * power >= value) ?? 10) * power;
}

/**
 * A column for each second in which something ran.
 * @param {string} title
 * @param {string} tone
 * @param {import("./report.js").Throughput} throughput
 */
export function rateChart(title, tone, { tok_s: latest, history }) {
  const top = ceiling(Math.max(0, ...history.map((value) => value ?? 0)) || 10);
  const column = (/** @type {number | null} */ value, /** @type {number} */ second) =>
    value === null ? "" : `M${second} 100v${(-100 * value) / top}h0.8V100z`;
  const box = { viewBox: `0 0 ${history.length || 1} 100`, preserveAspectRatio: "none", "aria-hidden": "true" };
  const headline = element("p", "figure end", rate(latest), element("small", {}, " tok/s"));
  return [
    element("div", "row", element("h2", {}, title), headline),
    element(
      "div",
      `chart ${tone}`,
      element("div", "scale", ...[top, top / 2, 0].map((value) => element("span", {}, count(value)))),
      shape("svg", box, shape("path", { d: history.map(column).join("") })),
      element("div", "time", element("span", {}, "2 min ago"), element("span", {}, "now")),
    ),
  ];
}
