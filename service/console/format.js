// Formats numbers for display.

export const NONE = "–";

export function number(value) {
  const size = Math.abs(value);
  return value.toLocaleString("en", { maximumFractionDigits: size >= 100 ? 0 : size >= 10 ? 1 : 2 });
}

export function duration(seconds) {
  const size = Math.abs(seconds);
  const [scale, unit] = size >= 1 ? [1, "s"] : size >= 1e-3 ? [1e3, "ms"] : [1e6, "µs"];
  return `${number(seconds * scale)} ${unit}`;
}

export function bytes(count) {
  const power = Math.min(4, Math.floor(Math.log10(count || 1) / 3));
  return `${number(count / 1000 ** power)} ${["B", "kB", "MB", "GB", "TB"][power]}`;
}

export const percent = (share, digits = 1) => `${(100 * share).toFixed(digits)}%`;

export const shape = (sizes) => sizes.map((size) => (size < 0 ? "?" : size)).join("×") || "scalar";

export const sentence = (text) => text.charAt(0).toUpperCase() + text.slice(1);

export const count = (amount, noun) => `${number(amount)} ${noun}${amount === 1 ? "" : "s"}`;

/** Formats a value that may be missing. */
export const known = (value, format) => (value === null || value === undefined ? NONE : format(value));

/** Formats the error between two answers. JSON has no infinity, so the server writes that as 1e308. */
export function errorSize(size) {
  if (size >= 1e308) return "infinite";
  return size && size < 1e-4 ? size.toExponential(1) : String(Number(size.toPrecision(2)));
}

export const cosine = (value) => value.toFixed(5);

export function age(seconds) {
  const units = [[86_400, "day"], [3600, "hour"], [60, "minute"], [1, "second"]];
  const [size, unit] = units.find(([size]) => seconds >= size) ?? [];
  return unit ? `${count(Math.floor(seconds / size), unit)} ago` : "just now";
}
