// Numbers for people. A rate over nothing is "n/a".

/** @param {number} value */
export function count(value) {
  return value.toLocaleString("en-US");
}

/**
 * @param {number} value
 * @param {string} noun In the singular.
 */
export function counted(value, noun) {
  return `${count(value)} ${noun}${value === 1 ? "" : "s"}`;
}

/** @param {number | null} value */
export function rate(value) {
  if (value === null) return "n/a";
  return value < 100 ? value.toFixed(value < 1 ? 2 : 1) : count(Math.round(value));
}

/**
 * @param {number | null} part
 * @param {number} whole
 */
export function percent(part, whole = 1) {
  if (part === null || whole === 0) return "n/a";
  const value = (100 * part) / whole;
  // Rounding must not hide the few misses that cost the most.
  const isNearAnEnd = (value > 0 && value < 1) || (value > 99 && value < 100);
  return `${value.toFixed(isNearAnEnd ? 1 : 0)}%`;
}

/** @param {number} value */
export function bytes(value) {
  if (value >= 2 ** 30) return `${(value / 2 ** 30).toFixed(1)} GiB`;
  if (value >= 2 ** 20) return `${Math.round(value / 2 ** 20)} MiB`;
  return value >= 2 ** 10 ? `${Math.round(value / 2 ** 10)} KiB` : `${Math.round(value)} B`;
}

/** @param {number} seconds */
export function duration(seconds) {
  if (seconds < 120) return `${Math.round(seconds)} s`;
  return seconds < 7200 ? `${Math.round(seconds / 60)} min` : `${Math.round(seconds / 3600)} h`;
}
