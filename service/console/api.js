// Calls the server by relative URLs, and asks for a key when it wants one.

import { byId, confirmed } from "./dom.js";
import { sentence } from "./format.js";

// Servers behind one host name share the browser's storage, so each path prefix stores its own key.
const KEY_ITEM = `opserve-key:${location.pathname}`;
const storedKey = () => sessionStorage.getItem(KEY_ITEM) ?? "";

let question = null;
let wasDeclined = false;

export const modelPath = (name, version) =>
  `v2/models/${encodeURIComponent(name)}${version ? `/versions/${version}` : ""}`;

/**
 * Resolves to `{body, header}` with the body as a Blob, or throws the server's error.
 * A `background` call does not ask again for a key once the user has declined.
 */
export async function call(method, path, options = {}) {
  let typed = null;
  for (;;) {
    const key = typed ?? storedKey();
    const reply = await exchange(method, path, key, options);
    // A mistyped admin key must not displace an API key that works.
    if (typed && reply.status !== 401) sessionStorage.setItem(KEY_ITEM, typed);
    if (reply.status === 200) return { body: reply.response, header: (name) => reply.getResponseHeader(name) };
    const error = Object.assign(new Error(await reasonOf(reply)), { needsKey: [401, 403].includes(reply.status) });
    if (!error.needsKey || (options.background && wasDeclined)) throw error;
    if (typed === null && key !== storedKey()) continue;
    typed = await askForKey(error.message.replace(/; send .*/, ""));
    if (typed === null) throw error;
  }
}

export async function json(method, path, options) {
  return JSON.parse(await (await call(method, path, options)).body.text());
}

export async function changeKey() {
  const key = await askForKey("The admin key also opens what the API key opens. An empty key forgets this tab's");
  if (key !== null) sessionStorage.setItem(KEY_ITEM, key);
}

/** Asks for a key, in one dialog that all callers share. Resolves to null if it is dismissed. */
function askForKey(reason) {
  if (question) return question;
  const [dialog, input] = [byId("key-dialog"), byId("key")];
  byId("key-reason").textContent = `${reason}.`;
  byId("key-cancel").onclick = () => dialog.close();
  question = confirmed(dialog).then((isGiven) => {
    const key = isGiven ? input.value.trim() : null;
    [question, wasDeclined, input.value] = [null, !isGiven, ""];
    return key;
  });
  return question;
}

// XMLHttpRequest, because fetch cannot report an upload's progress.
function exchange(method, path, key, { body, headers = {}, onProgress, signal, background }) {
  return new Promise((resolve, reject) => {
    const request = new XMLHttpRequest();
    request.open(method, path);
    request.responseType = "blob";
    if (background) request.timeout = 60_000;
    if (key) request.setRequestHeader("Authorization", `Bearer ${key}`);
    for (const [name, value] of Object.entries(headers)) request.setRequestHeader(name, value);
    if (onProgress) request.upload.onprogress = onProgress;
    signal?.addEventListener("abort", () => request.abort());
    request.onload = () => resolve(request);
    request.onabort = () => reject(new Error("Cancelled"));
    request.onerror = request.ontimeout = () => reject(new Error("The server cannot be reached"));
    request.send(body);
  });
}

async function reasonOf(reply) {
  try {
    return sentence(JSON.parse(await reply.response.text()).error);
  } catch {
    return `The server answered ${reply.status} ${reply.statusText}`;
  }
}
