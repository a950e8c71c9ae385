// The chosen model and its state in the page's head, and the dialog that loads and unloads models.

import { request } from "./api.js";
import { element, find, progressBar, textButton, update } from "./dom.js";
import { bytes, count, counted } from "./format.js";
import { explain } from "./refusals.js";
import { chooseModel, loadingBar, modelNamed, onSession, poll, pollSoon, session } from "./session.js";

/**
 * @typedef {import("./monitor/report.js").Model} Model
 * @typedef {"load" | "unload"} Order
 */

const picker = find("models", HTMLSelectElement);
/** @type {Map<string, Order>} By model, what the server has been asked to do and has not answered yet. */
const orders = new Map();
/** @type {Map<string, string>} By model, why the last order was not carried out. */
const refusals = new Map();

/** @param {Model} model */
export function stateLabel({ state, failure }) {
  return state === "unloaded" && failure ? "failed" : state;
}

/**
 * @param {string} name
 * @param {Order} order
 */
async function give(name, order) {
  orders.set(name, order);
  refusals.delete(name);
  show();
  pollSoon();
  await request(`models/${order}`, { body: JSON.stringify({ model: name }), signal: null }).catch((error) =>
    refusals.set(name, explain(error)),
  );
  await poll();
  orders.delete(name);
  // The model's own failure says the same, and ends with the next load.
  if (modelNamed(name)?.failure) refusals.delete(name);
  show();
}

/** @param {Model} model */
function progress({ name, state, progress, running }) {
  if (progress) return loadingBar(progress);
  if (orders.get(name) === "load") return progressBar("Waiting for room", 0, 0);
  if (orders.get(name) === "unload" && running > 0)
    return progressBar(`Waiting for ${counted(running, "request")} to end`, 0, 0);
  return (orders.has(name) || state === "unloading") && progressBar("Unloading", 0, 0);
}

/** @param {Model} model */
function row(model) {
  const { name, state, failure, context, vram_bytes: vram, ram_bytes: ram } = model;
  const facts = [
    stateLabel(model),
    context && `context ${count(context)}`,
    vram && `${bytes(vram)} of VRAM`,
    ram && `${bytes(ram)} of RAM`,
  ];
  const order = state === "loaded" || state === "unloading" ? "unload" : "load";
  const label = order === "load" ? "Load" : "Unload";
  const button = Object.assign(
    textButton(label, () => give(name, order)),
    { ariaLabel: `${label} ${name}`, disabled: orders.has(name) || state.endsWith("ing") },
  );
  const trouble = refusals.get(name) ?? (stateLabel(model) === "failed" && failure);
  return element(
    "li",
    {},
    element("span", `dot ${stateLabel(model)}`),
    element("div", {}, element("b", {}, name), element("p", "quiet", facts.filter(Boolean).join(" · "))),
    button,
    element("div", "below", progress(model) || (trouble && element("p", "error", trouble))),
  );
}

/** @param {Model | undefined} model */
function showBanner(model) {
  const banner = find("model-banner");
  const hasFailed = model && stateLabel(model) === "failed" && !orders.has(model.name);
  const parts = hasFailed
    ? [`${model.name} could not be loaded: ${model.failure}.`, textButton("Try again", () => give(model.name, "load"))]
    : [model?.progress && loadingBar(model.progress)];
  update(banner, ...parts);
  Object.assign(banner, { hidden: !parts[0], className: hasFailed ? "banner refused" : "banner" });
}

function show() {
  const { phase, models } = session;
  const chosen = phase === "ready" ? modelNamed(session.model) : undefined;
  const state = !chosen ? phase : chosen.state === "loaded" ? "ready" : stateLabel(chosen);
  Object.assign(find("phase"), { className: `dot ${state}`, ariaLabel: state, title: state });
  update(picker, ...models.map(({ name }) => element("option", { value: name }, name)));
  Object.assign(picker, { value: session.model, hidden: models.length < 2 });
  Object.assign(find("model"), { textContent: session.model || "varve", hidden: !picker.hidden });
  document.title = session.model ? `${session.model} · varve` : "varve";
  find("open-models").hidden = phase !== "ready";
  if (phase !== "ready") find("models-dialog", HTMLDialogElement).close();
  update(find("model-list"), ...models.map(row));
  showBanner(chosen);
}

/** @param {() => unknown} onPick Called when the user has chosen another model. */
export function startModels(onPick) {
  const dialog = find("models-dialog", HTMLDialogElement);
  onSession(show);
  picker.onchange = () => {
    chooseModel(picker.value);
    onPick();
  };
  find("open-models").onclick = () => {
    dialog.showModal();
    poll();
  };
  find("close-models").onclick = () => dialog.close();
}
