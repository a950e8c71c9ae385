// The monitor's tables of models and of finished requests.

import { element } from "../dom.js";
import { bytes, count, duration, rate } from "../format.js";
import { stateLabel } from "../models.js";

/** @typedef {import("./report.js").Report} Report */

/**
 * Each cell also carries its heading, which a phone shows beside it.
 * @param {string[]} heading
 * @param {{key: string, cells: string[]}[]} rows A row keeps its element, and so a selection, for as long as its key.
 * @param {number} textColumns The columns after these hold numbers.
 */
function table(heading, rows, textColumns) {
  /**
   * @param {"th" | "td"} tag
   * @param {{key: string, cells: string[]}} content
   */
  const row = (tag, { key, cells }) => {
    const cell = (/** @type {string} */ text, /** @type {number} */ column) => {
      const node = element(tag, column < textColumns ? {} : "right", text);
      node.dataset.heading = heading[column];
      return node;
    };
    const node = element("tr", {}, ...cells.map(cell));
    node.dataset.key = key;
    return node;
  };
  return element("table", {}, row("th", { key: "", cells: heading }), ...rows.map((content) => row("td", content)));
}

/** @param {Report} report */
export function modelTable({ models }) {
  const rows = models.map((model) => ({
    key: model.name,
    cells: [
      model.name,
      stateLabel(model),
      bytes(model.vram_bytes),
      bytes(model.ram_bytes),
      count(model.running),
      count(model.waiting),
    ],
  }));
  return table(["Model", "State", "VRAM", "RAM", "Running", "Waiting"], rows, 2);
}

/** @param {Report} report */
export function requestTable({ recent, models }) {
  if (recent.length === 0) return element("p", "quiet", "None has finished yet.");
  const rows = recent.map((request) => {
    const figures = [
      request.queued_ms < 1000 ? `${request.queued_ms} ms` : `${(request.queued_ms / 1000).toFixed(1)} s`,
      count(request.prompt_tokens),
      count(request.cached_tokens),
      rate(request.prompt_tok_s),
      count(request.generated_tokens),
      rate(request.decode_tok_s),
    ];
    const route = request.route.replace("/v1/", "");
    const cells = [
      `${duration(request.age_s)} ago`,
      models.length > 1 ? `${route} (${request.model})` : route,
      request.finish,
      // Nothing is known of a request that failed.
      ...figures.map((figure) => (request.finish === "error" ? "n/a" : figure)),
    ];
    return { key: String(request.number), cells };
  });
  const heading = ["Ended", "Route", "Finish", "Queued", "Prompt", "Cached", "Prefill tok/s", "Answer", "Decode tok/s"];
  return table(heading, rows, 3);
}
