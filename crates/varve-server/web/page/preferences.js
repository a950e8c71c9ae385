// What the user has chosen, kept in the browser. A later version of the format gets another name.

const NAME = "varve.preferences.1";

const DEFAULTS = {
  /** Empty follows the system. */
  theme: "",
  system: "",
  effort: "",
  /** @type {Record<string, number>} Fields of the request. */
  sampling: {},
};

/** Storage may be blocked or damaged, and then the defaults serve. */
function load() {
  try {
    const stored = JSON.parse(localStorage.getItem(NAME) ?? "{}");
    const kept = Object.entries(DEFAULTS).filter(
      ([name, value]) => stored[name] && typeof stored[name] === typeof value,
    );
    return { ...DEFAULTS, ...Object.fromEntries(kept.map(([name]) => [name, stored[name]])) };
  } catch {
    return { ...DEFAULTS };
  }
}

/** @type {typeof DEFAULTS} */
export const preferences = load();

/** @type {(() => unknown)[]} */
const listeners = [];

/**
 * Calls back now, and whenever this tab or another changes a preference.
 * @param {() => unknown} listener
 */
export function onPreferences(listener) {
  listeners.push(listener);
  listener();
}

/** @param {Partial<typeof DEFAULTS>} changes */
function apply(changes) {
  Object.assign(preferences, changes);
  for (const listener of listeners) listener();
}

/** @param {Partial<typeof DEFAULTS>} changes Only what the user has changed, as another tab may have set the rest. */
export function prefer(changes) {
  apply(changes);
  localStorage.setItem(NAME, JSON.stringify({ ...load(), ...changes }));
}

addEventListener("storage", ({ key }) => {
  if (key === NAME) apply(load());
});
