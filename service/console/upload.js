// Uploads a file that was picked, or dropped anywhere on the page.

import { json, modelPath } from "./api.js";
import { byId } from "./dom.js";
import { bytes } from "./format.js";

/** `onServed` gets the new version's metadata. */
export function acceptUploads(onServed) {
  const picker = byId("file");
  picker.onchange = () => {
    if (picker.files.length) offer(picker.files[0], onServed);
    picker.value = "";
  };
  const holdsFiles = (event) => event.dataTransfer.types.includes("Files");
  addEventListener("dragover", (event) => {
    if (!holdsFiles(event)) return;
    event.preventDefault();
    document.body.classList.add("dragging");
  });
  addEventListener("dragleave", (event) => event.relatedTarget || document.body.classList.remove("dragging"));
  addEventListener("drop", (event) => {
    if (!holdsFiles(event)) return;
    event.preventDefault();
    document.body.classList.remove("dragging");
    const [file] = event.dataTransfer.files;
    if (file && !document.querySelector("dialog[open]")) offer(file, onServed);
  });
}

function offer(file, onServed) {
  const [dialog, name, progress, status, start] = ["dialog", "name", "progress", "status", "start"].map((part) =>
    byId(`upload-${part}`),
  );
  const transfer = new AbortController();
  const show = (text, isBusy) => {
    status.textContent = text;
    status.className = text && !isBusy ? "problem" : "";
    progress.hidden = !isBusy;
    start.disabled = name.disabled = isBusy;
  };
  const onProgress = ({ loaded, total }) => {
    if (loaded < total) progress.value = loaded / total;
    else progress.removeAttribute("value");
    show(loaded < total ? `${bytes(loaded)} of ${bytes(total)}` : "Checking and loading…", true);
  };
  byId("upload-file").textContent = `${file.name}, ${bytes(file.size)}`;
  name.value = file.name.replace(/\.(onnx|ort|zip|tgz|tar(\.\w+)?)$/i, "");
  show("", false);
  byId("upload-cancel").onclick = () => dialog.close();
  dialog.onclose = () => transfer.abort();
  dialog.querySelector("form").onsubmit = async (event) => {
    event.preventDefault();
    onProgress({ loaded: 0, total: file.size });
    try {
      const options = { body: file, onProgress, signal: transfer.signal };
      const served = await json("PUT", modelPath(name.value.trim()), options);
      dialog.close();
      onServed(served);
    } catch (error) {
      show(error.message, false);
    }
  };
  dialog.showModal();
}
