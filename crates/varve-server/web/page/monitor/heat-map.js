// Layers by experts: the colour is where an expert lies, and its strength how much it was used lately.

import { element, fill, find, update } from "../dom.js";
import { count } from "../format.js";
import { key } from "./charts.js";

/** @typedef {import("./report.js").Stage} Stage */

const TIERS = [
  { letter: "v", tone: "vram", name: "VRAM" },
  { letter: "r", tone: "ram", name: "RAM" },
  { letter: "f", tone: "file", name: "the file" },
];
/** By level of heat. */
const OPACITY = [0.16, 0.22, 0.28, 0.36, 0.47, 0.62, 0.8, 0.93, 1, 1];
/** For all layers together, unless that makes a row too thick or too thin. */
const HEIGHT_PIXELS = 216;

/**
 * A layer's experts from left to right.
 * @param {import("./report.js").Layer} layer
 */
function cells({ tiers, heat }) {
  const tierOf = (/** @type {string} */ letter) => TIERS.findIndex((tier) => tier.letter === letter);
  const row = [...tiers].map((letter, expert) => ({ expert, tier: tierOf(letter), heat: Number(heat[expert]) }));
  return find("sorted", HTMLInputElement).checked ? row.sort((a, b) => a.tier - b.tier || b.heat - a.heat) : row;
}

/** @param {number} heat */
function usage(heat) {
  if (heat === 0) return "not used lately";
  if (heat === 5) return "used as often as the layer's mean";
  return `used about ${heat > 5 ? `${2 ** (heat - 5)} times` : `1/${2 ** (5 - heat)}`} as often as the layer's mean`;
}

/**
 * Divides a length into cells of whole pixels, with a gap between them where there is room.
 * @param {number} parts
 * @param {number} pixels
 */
function grid(parts, pixels) {
  return {
    gap: pixels / parts >= 6 ? 1 : 0,
    edge: (/** @type {number} */ index) => Math.round((index * pixels) / parts),
  };
}

/**
 * @param {HTMLCanvasElement} canvas
 * @param {Stage} stage
 */
function paint(canvas, stage) {
  const rows = stage.layers.map(cells);
  const width = canvas.clientWidth * devicePixelRatio;
  const height = canvas.clientHeight * devicePixelRatio;
  const context = Object.assign(canvas, { width, height }).getContext("2d");
  if (!context) return;
  const colours = TIERS.map(({ tone }) => getComputedStyle(canvas).getPropertyValue(`--${tone}`));
  rows.forEach((row, layer) => {
    const across = grid(row.length, width);
    const down = grid(rows.length, height);
    const top = down.edge(layer);
    let first = 0;
    row.forEach(({ tier, heat }, place) => {
      // Like cells that touch are painted at once, as a large model has tens of thousands.
      const next = row[place + 1];
      if (!across.gap && next?.tier === tier && next.heat === heat) return;
      const left = across.edge(first);
      first = place + 1;
      Object.assign(context, { fillStyle: colours[tier], globalAlpha: OPACITY[heat] });
      context.fillRect(left, top, across.edge(first) - left - across.gap, down.edge(layer + 1) - top - down.gap);
    });
  });
  canvas.onpointermove = ({ offsetX, offsetY }) => {
    const layer = Math.floor((offsetY / canvas.clientHeight) * rows.length);
    const cell = rows[layer]?.[Math.floor((offsetX / canvas.clientWidth) * (rows[layer]?.length ?? 0))];
    if (!cell) return;
    const place = `Layer ${stage.first_layer + layer}, expert ${cell.expert}`;
    canvas.title = `${place}: in ${TIERS[cell.tier]?.name}, ${usage(cell.heat)}`;
  };
}

/** @param {Stage[]} stages */
export function showHeatMap(stages) {
  const map = find("heat-map");
  const layers = stages.flatMap((stage) => stage.layers);
  const all = layers.map(({ tiers }) => tiers).join("");
  // A dense model has no experts.
  find("experts").hidden = !all;
  const rowPixels = Math.max(3, Math.min(14, Math.round(HEIGHT_PIXELS / layers.length)));
  // The canvases stay, so that a tooltip survives the next report.
  if (map.children.length !== stages.length) {
    fill(
      map,
      ...stages.map(() => element("figure", {}, element("figcaption", "quiet"), element("canvas", { role: "img" }))),
    );
  }
  stages.forEach((stage, index) => {
    const [caption, canvas] = map.children[index]?.children ?? [];
    if (!caption || !(canvas instanceof HTMLCanvasElement)) return;
    const last = stage.first_layer + stage.layers.length - 1;
    const range = last === stage.first_layer ? `layer ${last}` : `layers ${stage.first_layer} to ${last}`;
    canvas.ariaLabel = `${stage.device}, ${range}`;
    update(caption, canvas.ariaLabel);
    canvas.style.height = `${rowPixels * stage.layers.length}px`;
    paint(canvas, stage);
  });
  const keys = TIERS.map(({ letter, tone, name }) => key(tone, `${count(all.split(letter).length - 1)} in ${name}`));
  update(find("heat-legend"), ...keys, element("span", "end", "The stronger the colour, the more it was used lately"));
}
