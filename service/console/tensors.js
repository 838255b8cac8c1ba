// Tensor data stays text here: JSON.parse refuses NaN and rounds 64-bit integers.

import { number } from "./format.js";

// The server writes each tensor's data as one flat list.
const DATA = /"data":\[([^\]"]*(?:"[^"\\]*(?:\\.[^"\\]*)*"[^\]"]*)*)\]/g;
const MAX_EDITABLE_CHARS = 20_000;

/** Parses a request or reply from the server. Each tensor's `data` is the text between its brackets. */
export function parseTensors(text) {
  const lists = [];
  const outline = text.replace(DATA, (_, list) => `"data":${lists.push(list) - 1}`);
  return JSON.parse(outline, (key, value) => (key === "data" ? lists[value] : value));
}

/** A request laid out for editing, with stand-ins for long data. `expand` puts that data back. */
export function editable({ inputs }) {
  const standIns = new Map();
  const entries = inputs.map(({ name, datatype, shape, data }, index) => {
    let list = `[${datatype === "BYTES" ? data : data.replaceAll(",", ", ")}]`;
    if (data.length > MAX_EDITABLE_CHARS) {
      list = `"<${number(shape.reduce((a, b) => a * b, 1))} example values for input ${index + 1}>"`;
      standIns.set(list, `[${data}]`);
    }
    const fields = [`"name": ${JSON.stringify(name)}`, `"datatype": "${datatype}"`, `"shape": [${shape.join(", ")}]`];
    return `  {\n    ${[...fields, `"data": ${list}`].join(",\n    ")}\n  }`;
  });
  return {
    text: `{"inputs": [\n${entries.join(",\n")}\n]}`,
    isShortened: standIns.size > 0,
    expand: (text) => text.replace(/"<[^"<>]*>"/g, (found) => standIns.get(found) ?? found),
  };
}

/** The extremes of a list of numbers, and how many of them are not finite. */
export function extremes(data) {
  const found = { low: Infinity, high: -Infinity, highAt: -1, nonFinite: 0 };
  for (let start = 0, index = 0; start < data.length; index++) {
    const comma = data.indexOf(",", start);
    const end = comma < 0 ? data.length : comma;
    const value = Number(data.slice(start, end));
    if (!Number.isFinite(value)) found.nonFinite++;
    if (value < found.low) found.low = value;
    if (value > found.high) [found.high, found.highAt] = [value, index];
    start = end + 1;
  }
  return found;
}
