// The Monitor view. It asks for a report once a second, and only while it can be seen.

import { json } from "../api.js";
import { element, find, progressBar, update, withCode } from "../dom.js";
import { bytes, count, counted, duration, percent } from "../format.js";
import { stateLabel } from "../models.js";
import { forModel, modelNamed, onSession, session } from "../session.js";
import { rateChart, stack } from "./charts.js";
import { showHeatMap } from "./heat-map.js";
import { modelTable, requestTable } from "./tables.js";

/** @typedef {import("./report.js").Report} Report */

const PERIOD_MILLISECONDS = 1000;
let timer = 0;
/** The model that the user has picked since the view came into sight. Without one, the server chooses. */
let picked = "";

/**
 * @param {string} title
 * @param {import("./report.js").Counters | undefined} counters
 * @param {string} note
 */
function uses(title, counters, note) {
  const { vram = 0, pcie = 0, cpu = 0, file = 0 } = counters?.experts ?? {};
  const whole = vram + pcie + cpu + file;
  const parts = [
    { tone: "vram", label: "VRAM", amount: vram },
    { tone: "pcie", label: "PCIe", amount: pcie },
    { tone: "ram", label: "CPU", amount: cpu },
    { tone: "file", label: "File", amount: file },
  ].map((part) => ({ ...part, label: `${part.label} ${percent(part.amount, whole)}` }));
  return stack(title, note, parts, whole);
}

/** @param {Report} report */
function routes({ decode, prompt, stats, stages }) {
  const ofStages = stages.map(({ device, busy, prompt_busy: promptBusy }, index) => {
    const counters = decode.stats.stages[index];
    const kv = counters?.kv.block_reads ? `, KV hits ${percent(counters.kv.vram_hits, counters.kv.block_reads)}` : "";
    return uses(`Stage ${index}, ${device}`, counters, `busy ${percent(busy)}, in prefill ${percent(promptBusy)}${kv}`);
  });
  return [
    uses("Decode", decode.stats, decode.tok_s === null ? "n/a" : "last seconds"),
    stages.length > 1 && element("div", "stages", ...ofStages),
    uses("Prefill", prompt.stats, prompt.tok_s === null ? "n/a" : "last seconds"),
    uses("Finished requests", stats, "since the start"),
  ];
}

/**
 * @param {import("./report.js").Store} store
 * @param {number} scale The width of the bar, in bytes, for a store of unknown size.
 */
function memory({ name, capacity_bytes: capacity, parts }, scale) {
  const used = parts.reduce((sum, part) => sum + part.bytes, 0);
  // Experts have their tier's colour here too.
  const tier = { RAM: "ram", SSD: "file" }[name] ?? "vram";
  const others = ["pcie", "lilac", "slate"];
  const toned = parts.map((part) => ({
    tone: (part.name.startsWith("Expert") ? tier : others.shift()) ?? "slate",
    label: `${part.name} ${bytes(part.bytes)}`,
    amount: part.bytes,
  }));
  const note = used === 0 ? "nothing" : bytes(used) + (capacity ? ` of ${bytes(capacity)}` : "");
  return stack(name, note, toned, Math.max(used, capacity ?? scale));
}

/**
 * @param {string} title
 * @param {string} figure
 * @param {string} unit
 * @param {string} note
 */
function tile(title, figure, unit, note) {
  const headline = element("p", "figure", figure, figure !== "n/a" && element("small", {}, ` ${unit}`));
  return element("article", {}, element("h2", {}, title), headline, element("p", "quiet", note));
}

/** @param {import("./report.js").Gpu} gpu */
function gpuTile({ index, name, load, watts, watts_limit: limit, celsius }) {
  const power = watts !== null && `${Math.round(watts)}${limit === null ? "" : ` of ${Math.round(limit)}`} W`;
  const readings = [power, celsius !== null && `${celsius} °C`].filter(Boolean).join(" · ");
  return tile(`GPU ${index}: ${name}`, percent(load), "load", readings || "The driver gives no sensor readings");
}

/** @param {Report} report */
function tiles({ decode, stats, queue, prefix_cache: cache, cards: gpus }) {
  const { kv, drafts } = decode.stats;
  const { accepted, proposed } = stats.drafts;
  const overall =
    proposed > 0 ? `${count(accepted)} of ${count(proposed)} in finished requests` : "None in finished requests";
  const pages = queue.pages > 0 ? ` · KV ${percent(queue.pages_in_use, queue.pages)} full` : "";
  const reused = `${counted(cache.cached_tokens, "token")} reused, and ${counted(cache.conversations, "conversation")} kept`;
  return [
    tile("Queue", `${queue.running.length} of ${queue.slots}`, "running", `${queue.waiting} waiting${pages}`),
    tile("Drafts", percent(drafts.accepted, drafts.proposed), "accepted", overall),
    tile("Prefix reuse", percent(cache.cached_tokens, cache.prompt_tokens), "of prompts", reused),
    kv.block_reads > 0 &&
      tile("Streamed KV", percent(kv.vram_hits, kv.block_reads), "in VRAM", `${bytes(kv.ram_bytes)} fetched from RAM`),
    ...gpus.map(gpuTile),
  ];
}

/**
 * The tiers in a row, with what flows between them.
 * @param {import("./report.js").Traffic} traffic
 * @param {boolean} hasGpu
 */
function flows({ ram_to_vram: up, vram_to_ram: down, file_to_ram: file, ssd_to_ram: ssd }, hasGpu) {
  const flow = (/** @type {string} */ route, /** @type {number} */ amount) =>
    element("p", {}, element("span", "quiet", route), element("b", {}, `${bytes(amount)}/s`));
  const fromFile = ssd === null ? [flow("File → RAM", file)] : [flow("SSD → RAM", ssd)];
  if (ssd !== null && file > 2 * ssd) fromFile.push(flow("Cached file → RAM", file - ssd));
  return [
    element("div", "row", element("h2", {}, "Traffic between the tiers"), element("span", "quiet end", "last seconds")),
    element(
      "div",
      "flows",
      element("div", "tier file", "SSD"),
      element("div", {}, ...fromFile),
      element("div", "tier ram", "RAM"),
      hasGpu && element("div", {}, flow("RAM → VRAM", up), flow("VRAM → RAM", down)),
      hasGpu && element("div", "tier vram", "VRAM"),
    ),
  ];
}

/** @param {import("./report.js").Running} request */
function running({ prompt_tokens: prompt, read_tokens: read, generated_tokens: generated }) {
  if (read < prompt) return progressBar(`Prefill: ${count(read)} of ${counted(prompt, "token")}`, read, prompt);
  return element("p", "progress", `Decode: ${counted(generated, "token")} after a prompt of ${count(prompt)}`);
}

/**
 * Which model the figures are of, and whether they are past.
 * @param {Report} report
 */
function subject({ model, models, bottleneck }) {
  const idle = models.find(({ name }) => name === model)?.idle_s ?? 0;
  const isPast = idle >= 5 && bottleneck.kind !== "idle";
  return [
    models.length > 1 && `The figures are those of ${model}.`,
    isPast && `It has been idle for ${duration(idle)}, so this is about its last requests.`,
  ];
}

/** @param {Report} report */
function draw(report) {
  const { kind, sentence } = report.bottleneck;
  update(find("sentence"), ...withCode(sentence));
  update(find("subject"), subject(report).filter(Boolean).join(" "));
  const hasFailed = report.models.some((model) => model.name === report.model && stateLabel(model) === "failed");
  find("bottleneck").dataset.kind = hasFailed ? "failed" : kind;
  update(find("decode"), ...rateChart("Decode", "vram", report.decode));
  update(find("prompt"), ...rateChart("Prefill", "pcie", report.prompt));
  update(find("tiles"), ...tiles(report));
  find("traffic").hidden = !report.traffic;
  if (report.traffic) update(find("traffic"), ...flows(report.traffic, report.cards.length > 0));
  update(find("routes"), ...routes(report));
  const largest = Math.max(...report.memory.map((store) => store.capacity_bytes ?? 0));
  const unloaded = report.memory.length === 0 && element("p", "quiet", "Nothing, while the model is not loaded.");
  update(find("memory"), ...report.memory.map((store) => memory(store, largest)), unloaded);
  update(find("running"), ...report.queue.running.map(running));
  update(find("recent"), requestTable(report));
  find("offered").hidden = report.models.length < 2;
  update(find("model-table"), modelTable(report));
  showHeatMap(report.stages);
}

export async function showMonitor() {
  const view = find("view-monitor");
  clearTimeout(timer);
  if (view.hidden) picked = "";
  if (view.hidden || document.hidden) return;
  const path = modelNamed(picked) ? forModel("monitor", picked) : "monitor";
  // The banner says why there is none.
  const report = ["ready", "loading"].includes(session.phase) && (await json(path).catch(() => null));
  view.classList.toggle("stale", !report);
  clearTimeout(timer);
  timer = setTimeout(showMonitor, PERIOD_MILLISECONDS);
  if (report) draw(report);
}

/** Turns to the model that the user has just picked. */
export function watchModel() {
  picked = session.model;
  showMonitor();
}

export function startMonitor() {
  document.addEventListener("visibilitychange", showMonitor);
  find("sorted").onchange = showMonitor;
  onSession(showMonitor);
}
