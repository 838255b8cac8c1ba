// Whether requests are merged and why, and the settings that decide it.

import { json } from "./api.js";
import { action, fill, h, problem, refill } from "./dom.js";
import { sentence } from "./format.js";

const MODES = { auto: "Auto: merge when it is shown to be safe", on: "On: always merge", off: "Off: never merge" };

export function batchingTab(path) {
  const [outlet, verdict] = [h("div", { role: "status" }), h("section.card.verdict")];
  const mode = h("select", Object.entries(MODES).map(([value, label]) => h("option", { value }, label)));
  const size = h("input", { type: "number", min: 1, placeholder: "By measured cost" });
  const delay = h("input", { type: "number", min: 0, step: "any", required: true });

  function showVerdict({ merging, reason, padding, padding_reason, trimming, trimming_reason, fixed_batch_size }) {
    refill(
      verdict,
      h("h2", h(`span.state.${merging ? "good" : "waiting"}`), merging ? "Requests are merged" : "Requests are not merged"),
      h("p", `${sentence(reason)}.`),
      merging && h("p", h("b", padding ? "Mixed lengths share a run: " : "Mixed lengths run apart: "), `${padding_reason}.`),
      padding && h("p", h("b", trimming ? "Callers' padding is skipped: " : "Callers' padding is computed: "), `${trimming_reason}.`),
      fixed_batch_size && h("p", `The model has a fixed batch of ${fixed_batch_size}.`),
    );
  }
  function showAll(batching) {
    showVerdict(batching);
    [mode.value, size.value, delay.value] = [batching.mode, batching.max_batch_size ?? "", batching.max_queue_delay_ms];
    fields.disabled = false;
  }
  const apply = action("button.primary", "Apply", outlet, async () => {
    if (!form.reportValidity()) return;
    const changes = {
      mode: mode.value,
      max_batch_size: size.value ? size.valueAsNumber : null,
      max_queue_delay_ms: delay.valueAsNumber,
    };
    showAll(await json("PATCH", `${path}/batching`, { body: JSON.stringify(changes) }));
    fill(outlet, h("p.better", "Applied, from the next batch on."));
  });
  apply.type = "submit";
  const field = (label, control, hint) => h("label.field", label, control, h("small", hint));
  const fields = h(
    "fieldset",
    { disabled: true },
    field("Mode", mode, "With On, you vouch that no row affects another row's answer."),
    field("Largest batch", size, "In rows. Empty lets the measured cost decide."),
    field("Longest wait", delay, "In milliseconds, for more requests. With 0, a batch takes what is waiting."),
    h("div", apply),
  );
  const form = h("form.card", { onsubmit: (event) => event.preventDefault() }, fields, outlet);

  function update(isOpening) {
    // Traffic can change the verdict. The fields are left to the user.
    json("GET", `${path}/batching`, { background: true }).then(
      isOpening || fields.disabled ? showAll : showVerdict,
      (error) => fill(outlet, problem(error)),
    );
  }
  return { element: h("div.columns", form, verdict), update };
}
