// A form for settings that others may change too. It sends only the fields that the user changed.

import { patch } from "./api.js";
import { action, field, fill, formOf, h } from "./dom.js";

/**
 * `settings` maps each name in the route's JSON to `[label, control, hint]`. `onApplied` gets the server's reply.
 * Returns the form, and `show`, which takes the server's current values.
 */
export function settingsForm(path, settings, onApplied, confirmation) {
  const outlet = h("div", { role: "status" });
  const entries = Object.entries(settings).map(([name, [label, control, hint]]) => ({
    name,
    label,
    control,
    row: field(label, control, hint),
    // The server's value, as the control writes it.
    saved: control.value,
  }));
  const isChanged = ({ control, saved }) => control.value !== saved;
  const markChanges = () => entries.forEach((each) => each.row.classList.toggle("changed", isChanged(each)));

  function show(values) {
    for (const entry of entries) {
      const value = String(values[entry.name] ?? "");
      if (!isChanged(entry) && value !== entry.saved) entry.control.value = value;
      entry.saved = value;
    }
    fields.disabled = false;
    markChanges();
  }

  const apply = action("button.primary", "Apply", outlet, async () => {
    if (!form.reportValidity()) return;
    const sent = entries.filter(isChanged).map((entry) => [entry, entry.control.value]);
    if (!sent.length) return fill(outlet, h("p.muted", "Nothing was changed."));
    const changes = sent.map(([{ name, control }]) => [name, valueOf(control)]);
    const reply = await patch(path, Object.fromEntries(changes)).catch((error) => {
      for (const { name, label } of entries) error.message = error.message.replaceAll(name, label);
      throw error;
    });
    for (const [entry, text] of sent) entry.saved = text;
    onApplied(reply);
    fill(outlet, h("p.better", confirmation));
  });
  const fields = h("fieldset", { disabled: true }, entries.map(({ row }) => row), h("div", apply));
  const form = formOf("form.card", apply, fields, outlet);
  form.oninput = () => {
    fill(outlet);
    markChanges();
  };
  return { form, show };
}

function valueOf(control) {
  if (control.type !== "number") return control.value;
  return control.value ? control.valueAsNumber : null;
}
