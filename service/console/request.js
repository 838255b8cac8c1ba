// Sends tensors, a text, a picture or a record, and shows the reply.

import { call, json } from "./api.js";
import { action, card, fill, h, save, setOptions } from "./dom.js";
import { pictureEditor, recordEditor, rerankEditor, tensorEditor, textEditor } from "./editors.js";
import { feed } from "./feed.js";
import { bytes } from "./format.js";
import { stages } from "./reply.js";

const TASK_MS = 10_000;

export function requestTab(path, model) {
  const reply = h("div.stack", h("p.muted", "Send the request to see the outputs and where the time went."));
  const [place, buttons] = [h("div"), h("span.buttons")];
  const form = h("select", { ariaLabel: "Send as", hidden: true });
  // Editors are kept by their labels, with what was typed into them.
  const editors = new Map([["Tensors", tensorEditor(path)]]);
  let [editor, hasChosen] = [null, false];

  function open(label) {
    if (editor === editors.get(label)) return;
    editor = editors.get(label);
    fill(place, editor.element);
    fill(buttons, editor.buttons);
    editor.update?.(true);
  }
  function offer([metadata, task]) {
    const offered = Object.entries(editorsFor(model, metadata, task)).filter(([, build]) => build);
    for (const [label, build] of offered) if (!editors.has(label)) editors.set(label, build());
    const labels = [...offered.map(([label]) => label), "Tensors"];
    const usual = labels.find((label) => label !== "Record");
    setOptions(form, labels.map((label) => [label, label]), hasChosen ? form.value : usual);
    form.hidden = labels.length === 1;
    open(form.value);
  }
  const read = (method, _, options) => Promise.all([path, `${path}/task`].map((each) => json(method, each, options)));
  const tasks = feed(path, offer, { everyMs: TASK_MS, read });
  form.onchange = () => open(form.value);

  const send = action("button.primary", "Send", reply, async () => {
    const { request, show } = editor;
    const [target, body] = request();
    const answer = await call("POST", target, { body, headers: { "Server-Timing": "1" } });
    const suffix = answer.header("Inference-Header-Content-Length") ? "bin" : "json";
    const onclick = () => save(answer.body, `${model.name}-reply.${suffix}`);
    const download = h("button", { onclick }, `Download reply (${bytes(answer.body.size)})`);
    fill(reply, stages(answer.header("Server-Timing")), await show(answer), h("div", download));
  });
  const request = card("request", "Request", tasks.outlet, form, place, h("div.actions", buttons, send));
  request.oninput = () => (hasChosen = true);
  request.onkeydown = (event) => {
    if (event.key === "Enter" && (event.ctrlKey || event.metaKey)) send.click();
  };

  function update(isOpening) {
    if (editor) editor.update?.(isOpening);
    else open("Tensors");
    tasks.update(isOpening);
  }
  return { element: h("div.columns", request, card("reply", "Reply", reply)), update };
}

/** For each label, what builds its editor, or false if the model takes no such request. */
function editorsFor(model, { inputs, outputs }, { kind, image }) {
  const isColumn = ({ shape }) => shape.length === 1 ? shape[0] === -1 : shape.length === 2 && shape[1] === 1;
  const hasScores = outputs.length === 1 && outputs[0].shape.length === 2;
  return {
    Text: ["embedding", "text-classification"].includes(kind) && (() => textEditor(model, kind !== "embedding")),
    "Query and documents": kind === "rerank" && (() => rerankEditor(model)),
    Picture: image && (() => pictureEditor(model, hasScores)),
    Record: inputs.length && inputs.every(isColumn) && (() => recordEditor(model, inputs)),
  };
}
