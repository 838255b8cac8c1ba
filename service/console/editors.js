// The ways to write a request. Each editor is `{element, request, show}`, and may have `buttons` and `update`.
// `request()` gives the `[path, body]` to post, and `show(answer)` resolves to the nodes that show the reply.

import { call, modelPath } from "./api.js";
import { action, field, fill, h } from "./dom.js";
import { feed } from "./feed.js";
import { output, prediction, ranking } from "./reply.js";
import { editable, parseTensors } from "./tensors.js";

const TOP_K = "?top_k=5";
const JSON_NUMBER = /^-?(0|[1-9]\d*)(\.\d+)?(e[+-]?\d+)?$/i;

const predictPath = ({ name, version }) => `${modelPath(name, version, "v1")}:predict`;
const showPrediction = async ({ body }) => prediction(await body.text());

async function showClasses({ body }) {
  const [classes] = JSON.parse(await body.text()).predictions;
  return ranking(classes.map(({ label, score }) => [label, score]));
}

/** An inference request as JSON. It follows the model's example until the user edits it. */
export function tensorEditor(path) {
  const [outlet, hint] = [h("div", { role: "status" }), h("small.line")];
  const editor = h("textarea", { ariaLabel: "Request", spellcheck: false, rows: 16 });
  let example = null;
  const isEdited = () => editor.value !== (example?.text ?? "");
  const body = () => example?.expand(editor.value) ?? editor.value;
  const read = async (...request) => editable(parseTensors(await (await call(...request)).body.text()));

  function adopt(fetched) {
    [example, editor.value] = [fetched, fetched.text];
    fill(hint, example.isShortened && "Each <…> is sent as the values that it stands for.");
  }
  const examples = feed(`${path}/example`, (fetched) => isEdited() || adopt(fetched), { everyMs: Infinity, read });
  const reset = action("button", "Reset", outlet, async () => adopt(await read("GET", `${path}/example`)));
  const keep = action("button", "Save as example", outlet, async () => {
    await call("PUT", `${path}/example`, { body: body() });
    fill(outlet, h("p.better", "Saved. Measure now and warm-up use this request."));
  });
  editor.oninput = () => fill(outlet);

  async function show(answer) {
    // An edited request may ask for binary tensors, which follow the JSON.
    const jsonBytes = answer.header("Inference-Header-Content-Length") ?? undefined;
    return parseTensors(await answer.body.slice(0, jsonBytes).text()).outputs.map(output);
  }
  return {
    element: h("div", editor, hint, examples.outlet, outlet),
    buttons: [reset, keep],
    update: (isOpening) => examples.update(isOpening && !isEdited()),
    request: () => [`${path}/infer`, body()],
    show,
  };
}

export function textEditor(model, isClassifier) {
  const text = h("textarea", { rows: 6 });
  return {
    element: field("Text", text),
    request: () => [predictPath(model) + (isClassifier ? TOP_K : ""), JSON.stringify({ instances: [text.value] })],
    show: isClassifier ? showClasses : showPrediction,
  };
}

export function rerankEditor({ name }) {
  const [query, lines] = [h("input"), h("textarea", { rows: 6 })];
  let documents = [];
  function request() {
    documents = lines.value.split("\n").filter((line) => line.trim());
    return ["v1/rerank", JSON.stringify({ model: name, query: query.value, documents })];
  }
  async function show({ body }) {
    const { results } = JSON.parse(await body.text());
    return ranking(results.map(({ index, relevance_score }) => [documents[index], relevance_score]));
  }
  const hint = "One on each line. Reranking names no version, so the serving one answers.";
  return { element: h("fieldset", field("Query", query), field("Documents", lines, hint)), request, show };
}

export function pictureEditor(model, isClassifier) {
  const picker = h("input", { type: "file", accept: "image/jpeg,image/png,image/webp" });
  const preview = h("img", { alt: "", hidden: true });
  picker.onchange = () => {
    URL.revokeObjectURL(preview.src);
    preview.hidden = !picker.files.length;
    if (picker.files.length) preview.src = URL.createObjectURL(picker.files[0]);
  };
  function request() {
    if (!picker.files.length) throw new Error("Choose a picture first");
    return [predictPath(model) + (isClassifier ? TOP_K : ""), picker.files[0]];
  }
  const element = h("fieldset", field("Picture", picker, "JPEG, PNG or WebP."), preview);
  return { element, request, show: isClassifier ? showClasses : showPrediction };
}

/** One field for each input. */
export function recordEditor(model, inputs) {
  const controls = inputs.map(() => h("input", { spellcheck: false }));
  const hint = ({ datatype }) => (datatype.startsWith("FP") ? `${datatype}; empty means missing` : datatype);
  function request() {
    const entries = inputs.map(({ name, datatype }, index) => `${JSON.stringify(name)}:${literal(controls[index].value, datatype)}`);
    return [predictPath(model), `{"instances":[{${entries}}]}`];
  }
  const element = h("fieldset", inputs.map((input, index) => field(input.name, controls[index], hint(input))));
  return { element, request, show: showPrediction };
}

/** A typed value as JSON. Numbers keep their digits, and the server names any value that does not fit its input. */
function literal(text, datatype) {
  if (datatype === "BYTES") return JSON.stringify(text);
  const word = text.trim().toLowerCase();
  if (!word) return "null";
  if (JSON_NUMBER.test(word) || ["true", "false"].includes(word)) return word;
  return JSON.stringify(Number.isFinite(Number(word)) ? Number(word) : text);
}
