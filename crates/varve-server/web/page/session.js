// Follows the server: whether it is there and takes the key, the state of its models, and which of them is chosen.

import { ApiError, currentKey, json, keepKey, request, troubles } from "./api.js";
import { fill, find, messageOf, progressBar, textButton } from "./dom.js";
import { percent } from "./format.js";
import { explain } from "./refusals.js";

/**
 * @typedef {"connecting" | "away" | "loading" | "locked" | "refused" | "ready"} Phase
 * @typedef {import("./monitor/report.js").Model} Model
 *
 * @typedef {object} Abilities
 * @property {number} context
 * @property {boolean} hasVision
 * @property {boolean} thinks
 * @property {Record<string, number>} defaults The model's sampling settings.
 */

/** @type {Abilities} Until the server has told them. */
const NO_ABILITIES = { context: 0, hasVision: false, thinks: false, defaults: {} };
const CALM_POLL_MILLISECONDS = 3000;
const QUICK_POLL_MILLISECONDS = 500;

export const session = {
  /** @type {Phase} Of the server. A ready one takes requests, even while no model is loaded. */
  phase: "connecting",
  /** When the server started. It tells of a restart between two polls. */
  started: 0,
  /** @type {Model[]} */
  models: [],
  /** The chosen model's name. */
  model: "",
  /** The chosen model's. */
  abilities: NO_ABILITIES,
};

/** @type {(() => unknown)[]} */
const listeners = [];
const dialog = find("key-dialog", HTMLDialogElement);
const keyField = find("key", HTMLInputElement);
const keyError = find("key-error");
/** @type {Map<string, Promise<Abilities>>} By the server's start, and the model's name and context. */
const knownAbilities = new Map();
let timer = 0;
/** The name that was last asked for. The server may not offer it, or not yet be known to. */
let wantedModel = "";
/** What the listeners have last been told of. */
let announced = "";

/**
 * A route's path for a model.
 * @param {string} path
 */
export function forModel(path, model = session.model) {
  return `${path}?${new URLSearchParams({ model })}`;
}

/** @param {string | undefined} name */
export function modelNamed(name) {
  return session.models.find((model) => model.name === name);
}

/** @param {import("./monitor/report.js").LoadProgress} progress */
export function loadingBar({ task, done, total }) {
  return progressBar(`Loading the model: ${task}${total ? `, ${percent(done, total)}` : ""}`, done, total);
}

/**
 * Calls back whenever anything in `session` changes, but for the models' counters.
 * @param {() => unknown} listener
 */
export function onSession(listener) {
  listeners.push(listener);
}

function announce() {
  const state = JSON.stringify(session, (name, value) => (["stats", "idle_s"].includes(name) ? undefined : value));
  if (state === announced) return;
  announced = state;
  for (const listener of listeners) listener();
}

/**
 * Fails if the model's files cannot be opened.
 * @param {string} name
 */
export function abilitiesOf(name) {
  const key = JSON.stringify([session.started, name, modelNamed(name)?.context]);
  const reading = knownAbilities.get(key) ?? readAbilities(name);
  knownAbilities.set(key, reading);
  reading.catch(() => knownAbilities.delete(key));
  return reading;
}

/**
 * @param {string} name
 * @returns {Promise<Abilities>}
 */
async function readAbilities(name) {
  const props = await json(forModel("props", name));
  const { thinks } = await json(forModel("web/abilities", name));
  const { n_ctx: context, params: defaults } = props.default_generation_settings;
  return { context, hasVision: props.modalities.vision, thinks, defaults };
}

/** @param {string} name If the server does not offer it, the choice stays, or falls to a model that is ready. */
export function chooseModel(name) {
  wantedModel = name;
  const { models } = session;
  const usable = models.find(({ state }) => state === "loaded") ?? models.find(({ failure }) => !failure);
  const model = modelNamed(name) ?? modelNamed(session.model) ?? usable ?? models[0];
  session.model = model?.name ?? "";
  announce();
  // Asking about a model that has failed would have the server try its files again with every poll.
  if (!model || model.failure || session.phase !== "ready") return;
  const adopt = (/** @type {Abilities} */ abilities) => {
    if (session.model === model.name) session.abilities = abilities;
    announce();
  };
  abilitiesOf(model.name).then(adopt, () => adopt(NO_ABILITIES));
}

/**
 * @param {Phase} phase
 * @param {import("./dom.js").Child[]} banner
 */
function enter(phase, ...banner) {
  session.phase = phase;
  fill(find("banner"), ...banner);
  Object.assign(find("banner"), { hidden: banner.length === 0, className: `banner ${phase}` });
  find("open-key").hidden = phase !== "locked" && !currentKey();
  chooseModel(wantedModel);
}

function enterAway() {
  enter("away", "The server cannot be reached. Trying again…");
}

/** @param {{code?: string, message: string}} error */
function enterRefused(error) {
  const words = explain(error);
  // Left alone while it stands, so that an option can be selected and copied.
  if (session.phase !== "refused" || find("banner").textContent !== words) enter("refused", words);
}

async function check() {
  const response = await fetch("health", { signal: AbortSignal.timeout(10_000) }).catch(() => null);
  const health = await response?.json().catch(() => null);
  if (health?.status === "loading") return enter("loading", health.progress ? loadingBar(health.progress) : "Loading…");
  if (health?.status !== "ok") return health?.error ? enterRefused(health.error) : enterAway();
  // A refused key is not tried again and again, as each try writes a line to the server's log.
  if (session.phase === "locked") return;
  Object.assign(session, await json("web/models", ""));
  if (session.phase !== "ready") dialog.close();
  enter("ready");
}

/** Asks the server for its state now, and goes on doing so. */
export async function poll() {
  // The listeners in `startSession` show a missing key and a missing server.
  await check().catch((error) => {
    if (!(error instanceof ApiError && [0, 401].includes(error.status))) enterRefused(error);
  });
  const isChanging = (/** @type {Model} */ { state, waiting }) => state.endsWith("ing") || waiting > 0;
  const isCalm = session.phase === "ready" ? !session.models.some(isChanging) : session.phase === "refused";
  clearTimeout(timer);
  timer = setTimeout(poll, isCalm ? CALM_POLL_MILLISECONDS : QUICK_POLL_MILLISECONDS);
}

/** For after a request that may start a load, which the next poll should not be late for. */
export function pollSoon() {
  clearTimeout(timer);
  timer = setTimeout(poll, QUICK_POLL_MILLISECONDS / 2);
}

/** @param {string} complaint */
function askForKey(complaint) {
  Object.assign(keyError, { textContent: complaint, hidden: !complaint });
  find("forget-key").hidden = !currentKey();
  if (!dialog.open) dialog.showModal();
  keyField.select();
}

async function tryKey() {
  const offer = keyField.value.trim();
  if (!/^[!-~]+$/.test(offer)) return askForKey("A key has only ASCII letters, digits and signs, and no spaces.");
  try {
    await request("monitor", { offer });
  } catch (error) {
    const isWrong = error instanceof ApiError && error.status === 401;
    return askForKey(isWrong ? "The server does not know this key." : messageOf(error));
  }
  dialog.close();
  keyField.value = "";
  session.phase = "connecting";
  try {
    keepKey(offer, find("remember-key", HTMLInputElement).checked);
  } finally {
    await poll();
  }
}

export function startSession() {
  troubles.addEventListener("unreachable", enterAway);
  troubles.addEventListener("unauthorized", () => {
    if (session.phase === "locked") return;
    const ask = () => askForKey(currentKey() ? "The server does not know the saved key." : "");
    enter("locked", "The server needs its API key.", textButton("Enter it", ask));
    ask();
  });
  find("open-key").onclick = () => askForKey("");
  find("forget-key").onclick = () => {
    keepKey("", false);
    location.reload();
  };
  find("key-form").onsubmit = (event) => {
    event.preventDefault();
    tryKey();
  };
  poll();
}
