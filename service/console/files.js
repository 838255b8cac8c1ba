// Turns picked or dropped files into one upload. Several files travel as a tar archive.

const BLOCK_BYTES = 512;
const MODEL_SUFFIX = /\.(onnx|ort|zip|tgz|tar(\.\w+)?)$/i;
const HUB_MODELS = ["model.onnx", "onnx/model.onnx"];
const OTHER_WEIGHTS = /(\.(safetensors|h5|msgpack|ot|gguf)|(pytorch|openvino)_model[^/]*\.bin)$/;

/** The files of a file picker, as `[path, file]`. */
export const pickedFiles = (picker) => [...picker.files].map((file) => [file.webkitRelativePath || file.name, file]);

/** The files of a drop, as `[path, file]`, with those in its folders. */
export async function droppedFiles({ items }) {
  // A drop's items can be read only during its event, so nothing is awaited before this.
  const found = [...items]
    .filter(({ kind }) => kind === "file")
    .map((item) => {
      const [entry, file] = [item.webkitGetAsEntry(), item.getAsFile()];
      return entry?.isDirectory ? filesUnder(entry) : [[file.name, file]];
    });
  return (await Promise.all(found)).flat();
}

async function filesUnder(entry) {
  if (entry.isFile) return [[entry.fullPath.slice(1), await new Promise(entry.file.bind(entry))]];
  const [reader, found] = [entry.createReader(), []];
  // A folder is read in portions, until an empty one.
  for (let portion; (portion = await new Promise(reader.readEntries.bind(reader))).length; ) {
    found.push(...portion.filter(({ name }) => !name.startsWith(".")).map(filesUnder));
  }
  return (await Promise.all(found)).flat();
}

/** Returns the `body` to upload, a `label` for it, and a `name` to suggest for the model. */
export function bundle(files) {
  const [first] = files[0];
  const folder = first.slice(0, first.indexOf("/") + 1);
  const stem = (path) => path.split("/").at(-1).replace(MODEL_SUFFIX, "");
  if (files.length === 1 && !folder) return { body: files[0][1], label: first, name: stem(first) };

  const root = files.every(([path]) => path.startsWith(folder)) ? folder : "";
  let members = files.map(([path, file]) => [path.slice(root.length), file]).filter(([path]) => !/(^|\/)\./.test(path));
  const isNeeded = neededOf(members.map(([path]) => path));
  members = members.filter(([path]) => isNeeded(path));
  const [model] = members.find(([path]) => MODEL_SUFFIX.test(path)) ?? [first];
  const label = `${root || model} (${members.length} files)`;
  return { body: tar(members), label, name: root.slice(0, -1) || stem(model) };
}

/** Returns a test for paths. A Hugging Face folder often holds its weights in other formats and precisions too. */
function neededOf(paths) {
  const model = paths.includes("config.json") && HUB_MODELS.find((path) => paths.includes(path));
  if (!model) return () => true;
  // The name of a model's data file begins with the model's.
  const others = paths.filter((path) => path.endsWith(".onnx") && path !== model);
  return (path) => !OTHER_WEIGHTS.test(path) && !others.some((other) => path.startsWith(other));
}

/** The archive refers to the files, so it takes no memory. Extended headers allow any path and any size. */
function tar(members) {
  const padded = (blob) => [blob, new Uint8Array(-blob.size & (BLOCK_BYTES - 1))];
  const parts = members.flatMap(([path, file]) => {
    const extended = new Blob([record("path", path), record("size", file.size)]);
    return [header("x", extended.size), ...padded(extended), header("0", 0), ...padded(file)];
  });
  return new Blob([...parts, new Uint8Array(2 * BLOCK_BYTES)]);
}

/** A line of an extended header. It begins with its own length in bytes. */
function record(key, value) {
  const rest = ` ${key}=${value}\n`;
  const restBytes = new Blob([rest]).size;
  return `${restBytes + String(restBytes + String(restBytes).length).length}${rest}`;
}

function header(type, size) {
  const block = new Uint8Array(BLOCK_BYTES);
  const put = (offset, text) => block.set(new TextEncoder().encode(text), offset);
  const fields = { 0: "file", 100: "0000644", 124: size.toString(8).padStart(11, "0"), 156: type, 257: "ustar\x0000" };
  for (const [offset, text] of Object.entries(fields)) put(Number(offset), text);
  // The checksum counts its own field as spaces.
  put(148, " ".repeat(8));
  put(148, `${block.reduce((sum, byte) => sum + byte).toString(8).padStart(6, "0")}\0`);
  return block;
}
