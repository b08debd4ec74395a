// Numbers for people to read.

const compact = new Intl.NumberFormat("en", { notation: "compact", maximumSignificantDigits: 3 });

/** @param {number} value */
export function amount(value) {
  return compact.format(Math.round(value * 10) / 10);
}

/** @param {number} seconds */
export function duration(seconds) {
  return seconds < 0.9995 ? `${amount(seconds * 1000)} ms` : `${amount(seconds)} s`;
}

/** @param {number} share */
export function percent(share) {
  return `${amount(share * 100)}%`;
}

/**
 * @param {number} count
 * @param {string} noun
 */
export function counted(count, noun) {
  return `${count.toLocaleString("en")} ${noun}${count === 1 ? "" : "s"}`;
}

/** @param {(string | false | null)[]} parts */
export function joined(...parts) {
  return parts.filter(Boolean).join(" · ");
}
