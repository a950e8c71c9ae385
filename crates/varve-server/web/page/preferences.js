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

/** @param {Partial<typeof DEFAULTS>} changes */
export function prefer(changes) {
  Object.assign(preferences, changes);
  // Another tab may have changed the other fields.
  localStorage.setItem(NAME, JSON.stringify({ ...load(), ...changes }));
}
