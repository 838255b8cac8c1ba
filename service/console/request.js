// Sends an editable request, and shows the reply and where its time went.

import { call } from "./api.js";
import { action, bar, fill, h, save } from "./dom.js";
import { bytes, duration, number, shape } from "./format.js";
import { editable, extremes, parseTensors } from "./tensors.js";

const PREVIEW_CHARS = 360;

export function requestTab(path, model) {
  const [outlet, hint] = [h("div"), h("small.grow")];
  const reply = h("div.stack", h("p.muted", "Send the request to see the outputs and where the time went."));
  const editor = h("textarea", { ariaLabel: "Request", spellcheck: false, rows: 16 });
  let example = null;
  const reset = action("button", "Reset", outlet, async () => {
    example = editable(parseTensors(await (await call("GET", `${path}/example`)).body.text()));
    editor.value = example.text;
    fill(hint, example.isShortened && "Each <…> is sent as the values that it stands for.");
  });
  const send = action("button.primary", "Send", reply, async () => {
    const body = example?.expand(editor.value) ?? editor.value;
    const answer = await call("POST", `${path}/infer`, { body, headers: { "Server-Timing": "1" } });
    // An edited request may ask for binary tensors, which follow the JSON.
    const jsonBytes = answer.header("Inference-Header-Content-Length");
    const { outputs } = parseTensors(await answer.body.slice(0, jsonBytes ?? undefined).text());
    const onclick = () => save(answer.body, `${model.name}-reply.${jsonBytes ? "bin" : "json"}`);
    fill(
      reply,
      stages(answer.header("Server-Timing") ?? ""),
      outputs.map(output),
      h("div", h("button", { onclick }, `Download reply (${bytes(answer.body.size)})`)),
    );
  });
  editor.onkeydown = (event) => {
    if (event.key === "Enter" && (event.ctrlKey || event.metaKey)) send.click();
  };
  reset.click();
  const request = h("section.card", h("h2", "Request"), editor, outlet, h("div.actions", hint, reset, send));
  return { element: h("div.columns", request, h("section.card.reply", h("h2", "Reply"), reply)) };
}

/** The stages follow one another, so each bar begins where the last one ended. */
function stages(header) {
  const times = [...header.matchAll(/(\w+);dur=([\d.]+)/g)].map(([, name, ms]) => [name, ms / 1000]);
  const total = Math.max(...times.map(([, seconds]) => seconds)) || 1;
  let elapsed = 0;
  const rows = times.map(([name, seconds]) => {
    const drawn = bar(seconds / total, { run: "compute", total: "baseline" }[name] ?? "layout");
    if (name !== "total") drawn.firstChild.style.marginLeft = `${(100 * elapsed) / total}%`;
    elapsed += seconds;
    return [h("dt", name), h("dd", drawn), h("dd", duration(seconds))];
  });
  return h("dl.stages", rows);
}

function output({ name, datatype, shape: sizes, data }) {
  const heading = h("div.tensor", h("code", name), h("small", `${datatype} ${shape(sizes)}`));
  if (data === undefined) return h("div.output", heading, h("small.line", "Sent in binary."));
  const isCut = data.length > PREVIEW_CHARS;
  let preview = data.slice(0, PREVIEW_CHARS);
  if (datatype !== "BYTES") preview = (isCut ? preview.replace(/[^,]*$/, "") : preview).replaceAll(",", ", ");
  const hasRange = /^(FP|BF)/.test(datatype) && data.includes(",");
  return h("div.output", heading, h("pre", `[${preview}${isCut ? "…" : "]"}`), hasRange && range(data));
}

function range(data) {
  const { low, high, highAt, nonFinite } = extremes(data);
  return h(
    "small.line",
    highAt >= 0 && `From ${low} to ${high}, the largest at index ${highAt}. `,
    nonFinite && h("span.worse", `${number(nonFinite)} not finite.`),
  );
}
