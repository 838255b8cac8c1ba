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

/** Like `fill`, but leaves equal nodes alone, so that polling disturbs no click, focus or selection. */
export function refill(element, ...children) {
  patch(element, fill(element.cloneNode(false), children));
}

function patch(old, fresh) {
  if (old.isEqualNode(fresh)) return;
  const isAlike = old.cloneNode(false).isEqualNode(fresh.cloneNode(false));
  if (!isAlike) old.replaceWith(fresh);
  else if (old.childNodes.length !== fresh.childNodes.length) old.replaceChildren(...fresh.childNodes);
  else [...fresh.childNodes].forEach((child, index) => patch(old.childNodes[index], child));
}

/** Gives a select its `[value, label]` options. It shows `chosen`, or else the first. */
export function setOptions(select, options, chosen = select.value) {
  refill(select, options.map(([value, label]) => h("option", { value }, label)));
  const index = Math.max(0, options.findIndex(([value]) => value === chosen));
  if (select.selectedIndex !== index) select.selectedIndex = index;
}

/** A heading that begins with `>` marks a column of numbers. */
export function table(headings, rows) {
  const cell = (tag, content, column) => h(headings[column].startsWith(">") ? `${tag}.number` : tag, content);
  const head = h("tr", headings.map((text, column) => cell("th", text.replace(">", ""), column)));
  const body = rows.map((row) => h("tr", row.map((content, column) => cell("td", content, column))));
  return h("div.scroll", h("table", h("thead", head), h("tbody", body)));
}

export function bar(share, kind = "compute") {
  const filled = h(`i.${kind}`);
  filled.style.width = `${(100 * Math.min(1, Math.max(0, share))).toFixed(1)}%`;
  return h("span.bar", filled);
}

export const problem = (error) => h("p.problem", { role: "alert" }, error.message);

/** A button that is disabled while `work` runs, and shows a failure in `outlet`. */
export function action(selector, label, outlet, work) {
  const button = h(selector, { type: "button" }, label);
  button.onclick = async () => {
    button.disabled = true;
    button.ariaBusy = "true";
    fill(outlet);
    try {
      await work();
    } catch (error) {
      fill(outlet, problem(error));
    }
    button.disabled = false;
    button.ariaBusy = null;
  };
  return button;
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
