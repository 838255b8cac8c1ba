// Builds elements. Strings only ever become text nodes, so no name can turn into markup.

export const byId = (id) => document.getElementById(id);

/** `h("td.number", {title}, "text", child)`. Children that are null, false or empty are left out. */
export function h(selector, ...children) {
  const [tag, ...classes] = selector.split(".");
  const element = document.createElement(tag);
  element.classList.add(...classes);
  if (children[0]?.constructor === Object) Object.assign(element, children.shift());
  return fill(element, children);
}

export function fill(element, ...children) {
  element.replaceChildren(...children.flat(Infinity).filter(Boolean));
  return element;
}

/**
 * Like `fill`, but changes the nodes that are there, so that polling disturbs no click, focus or selection.
 * A kept node keeps its event handlers. Give a node a `key` to match it by that, and not by its position.
 */
export function refill(element, ...children) {
  patchChildren(element, fill(element.cloneNode(false), children));
}

function patchChildren(parent, wanted) {
  const children = [...wanted.childNodes];
  const keys = new Set(children.map((child) => child.key));
  for (const old of [...parent.childNodes]) if (!keys.has(old.key)) old.remove();
  children.forEach((fresh, index) => {
    const old = parent.childNodes[index];
    if (old && old.key === fresh.key) patch(old, fresh);
    else parent.insertBefore(fresh, old ?? null);
  });
  while (parent.childNodes.length > children.length) parent.lastChild.remove();
}

function patch(old, fresh) {
  if (old.isEqualNode(fresh)) return;
  if (old.nodeName !== fresh.nodeName || !old.attributes) return old.replaceWith(fresh);
  for (const name of old.getAttributeNames()) if (!fresh.hasAttribute(name)) old.removeAttribute(name);
  for (const { name, value } of fresh.attributes) {
    // The Content-Security-Policy allows styles only through the `style` property.
    if (name === "style") old.style.cssText = value;
    else old.setAttribute(name, value);
  }
  patchChildren(old, fresh);
}

/** Gives a select its `[value, label]` options. It shows `chosen`, or else the first. */
export function setOptions(select, options, chosen = select.value) {
  refill(select, options.map(([value, label]) => h("option", { value }, label)));
  const index = Math.max(0, options.findIndex(([value]) => value === chosen));
  if (select.selectedIndex !== index) select.selectedIndex = index;
}

/** A heading that begins with `>` marks a column of numbers. `keys` has a `key` for each row. */
export function table(headings, rows, keys = []) {
  const labels = headings.map((text) => text.replace(/^>/, ""));
  function cell(tag, content, column) {
    const element = h(headings[column].startsWith(">") ? `${tag}.number` : tag, content);
    // A narrow window has no row of headings, and shows each number's label beside it.
    element.dataset.label = labels[column];
    return element;
  }
  const row = (tag, cells, key) => h("tr", { key }, cells.map((content, column) => cell(tag, content, column)));
  const body = rows.map((cells, index) => row("td", cells, keys[index]));
  return h("div.scroll", h("table", h("thead", row("th", labels)), h("tbody", body)));
}

export const card = (name, title, ...content) => h(`section.card.${name}`, h("h2", title), content);

export const tile = (label, value, detail) => h("div.card.tile", h("small", label), h("strong", value), detail);

export const field = (label, control, hint) => h("label.field", label, control, hint && h("small", hint));

export function bar(share, kind = "compute") {
  const filled = h(`i.${kind}`);
  filled.style.width = `${(100 * Math.min(1, Math.max(0, share))).toFixed(1)}%`;
  return h("span.bar", filled);
}

/** An error about the connection or the key removes itself once the server accepts calls again. */
export function problem(error) {
  const element = h("p.problem", { role: "alert" }, error.message);
  if (error.isOffline || error.needsKey) addEventListener("accepted", () => element.remove(), { once: true });
  return element;
}

/** A button that ignores presses while `work` runs, and shows a failure in `outlet`. */
export function action(selector, label, outlet, work) {
  const button = h(selector, { type: "button" }, label);
  button.onclick = async () => {
    // The `disabled` attribute would take the keyboard's focus away.
    if (button.ariaDisabled) return;
    button.ariaDisabled = button.ariaBusy = "true";
    fill(outlet);
    try {
      await work();
    } catch (error) {
      fill(outlet, problem(error));
    }
    button.ariaDisabled = button.ariaBusy = null;
  };
  return button;
}

/** A form that `button` submits, so that Enter in a field presses the button. */
export function formOf(selector, button, ...children) {
  button.type = "submit";
  return h(selector, { noValidate: true, onsubmit: (event) => event.preventDefault() }, children);
}

/** Asks a question in a dialog. Resolves to whether the user pressed the button called `verb`. */
export function ask(question, details, verb) {
  fill(byId("question-title"), question);
  fill(byId("question-details"), details);
  fill(byId("question-yes"), verb);
  return confirmed(byId("question-dialog"));
}

/** Resolves to whether the dialog was confirmed. */
export function confirmed(dialog) {
  dialog.returnValue = "";
  dialog.showModal();
  return new Promise((resolve) => {
    dialog.addEventListener("close", () => resolve(dialog.returnValue === "yes"), { once: true });
  });
}

export function save(blob, filename) {
  const link = h("a", { href: URL.createObjectURL(blob), download: filename });
  link.click();
  setTimeout(() => URL.revokeObjectURL(link.href), 60_000);
}
