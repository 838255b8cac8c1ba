// Uploads files or a folder that were picked, or dropped anywhere on the page.

import { json, modelPath, patch } from "./api.js";
import { byId } from "./dom.js";
import { bundle, droppedFiles, pickedFiles } from "./files.js";
import { bytes } from "./format.js";
import { acceptsChanges, trafficPath } from "./rollout.js";

const TOO_LATE = "It is too late to cancel: the server has the whole model, and is loading it…";

/** `onUploaded` gets the route to the new version. */
export function acceptUploads(onUploaded) {
  const offerAny = (files) => files.length && !document.querySelector("dialog[open]") && offer(bundle(files), onUploaded);
  for (const picker of [byId("file"), byId("folder")]) {
    picker.onchange = () => {
      offerAny(pickedFiles(picker));
      picker.value = "";
    };
  }
  // A file field, such as the one for a picture, takes its own drops.
  const isUpload = (event) => event.dataTransfer.types.includes("Files") && event.target.type !== "file";
  addEventListener("dragover", (event) => {
    if (document.body.classList.toggle("dragging", isUpload(event))) event.preventDefault();
  });
  addEventListener("dragleave", (event) => event.relatedTarget || document.body.classList.remove("dragging"));
  addEventListener("drop", async (event) => {
    if (!isUpload(event)) return;
    event.preventDefault();
    document.body.classList.remove("dragging");
    offerAny(await droppedFiles(event.dataTransfer));
  });
}

function offer({ body, label, name: suggestion }, onUploaded) {
  const parts = ["dialog", "name", "hold", "progress", "status", "start", "cancel"];
  const [dialog, name, hold, progress, status, start, cancel] = parts.map((part) => byId(`upload-${part}`));
  const transfer = new AbortController();
  let isSent = false;

  function show(text, isBusy) {
    status.textContent = text;
    status.className = text && !isBusy ? "problem" : "";
    progress.hidden = !isBusy;
    if (isBusy) cancel.focus();
    start.disabled = name.disabled = hold.disabled = isBusy;
  }
  function onProgress({ loaded, total }) {
    isSent = loaded >= total;
    if (isSent) progress.removeAttribute("value");
    else progress.value = loaded / total;
    show(isSent ? "Checking and loading…" : `${bytes(loaded)} of ${bytes(total)}`, true);
  }
  cancel.onclick = () => dialog.close();
  // The server goes on with a model that it has received, so the dialog stays open to show the outcome.
  dialog.onclose = () => {
    if (!isSent) return transfer.abort();
    dialog.showModal();
    show(TOO_LATE, true);
  };
  dialog.querySelector("form").onsubmit = async (event) => {
    event.preventDefault();
    onProgress({ loaded: 0, total: body.size || 1 });
    try {
      const route = await upload(name.value.trim().normalize(), hold.checked, { body, onProgress, signal: transfer.signal });
      isSent = false;
      dialog.close();
      onUploaded(route);
    } catch (error) {
      isSent = false;
      if (!transfer.signal.aborted) show(error.message, false);
    }
  };
  byId("upload-file").textContent = `${label}, ${bytes(body.size)}`;
  [name.value, hold.checked] = [suggestion, false];
  show("", false);
  dialog.showModal();
}

/** A version that would replace another is held at first, and is promoted once its differences are accepted. */
async function upload(name, isHeld, options) {
  const { models } = await json("GET", "v2/models");
  const isServed = models.some((each) => each.name === name && each.platform);
  const wasHolding = isServed && (await json("GET", trafficPath(name))).weights !== null;
  options.signal.throwIfAborted();
  const made = await json("PUT", `${modelPath(name)}${isServed || isHeld ? "?promote=false" : ""}`, options);
  let staysHeld = isHeld || wasHolding;
  if (isServed && !staysHeld) {
    staysHeld = !(await acceptsChanges(made.version, made.changes, "Promote"));
    if (!staysHeld) await patch(trafficPath(name), { weights: null });
  }
  return { model: made.name, version: made.version, tab: staysHeld && "rollout" };
}
