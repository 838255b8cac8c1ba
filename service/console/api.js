// Calls the server by relative URLs, and asks for a key when it wants one.

import { byId, confirmed } from "./dom.js";
import { sentence } from "./format.js";

// Servers behind one host name share the browser's storage, so each path prefix stores its own key.
const KEY_ITEM = `opserve-key:${location.pathname}`;
const storedKey = () => sessionStorage.getItem(KEY_ITEM) ?? "";
// This call needs the admin key and changes nothing, since no model can have this name.
const KEY_CHECK = "v2/models/%20/export";
const SLOW_MS = 3000;

let question = null;
let wasDeclined = false;

export const modelPath = (name, version, api = "v2") =>
  `${api}/models/${encodeURIComponent(name)}${version ? `/versions/${version}` : ""}`;

/** Tells the page that earlier errors about the connection or the key no longer hold. */
export const announceAccepted = () => dispatchEvent(new Event("accepted"));

/**
 * Resolves to `{body, header}` with the body as a Blob, or throws the server's error.
 * A `background` call does not ask again for a key once the user has declined.
 */
export async function call(method, path, options = {}) {
  let typed = null;
  for (;;) {
    const key = typed ?? storedKey();
    const reply = await exchange(method, path, key, options);
    const { status } = reply;
    // A mistyped admin key must not displace an API key that works.
    if (typed && status !== 401) keep(typed);
    if (status === 200) return { body: reply.response, header: (name) => reply.getResponseHeader(name) };
    const error = Object.assign(new Error(await reasonOf(reply)), { status, needsKey: [401, 403].includes(status) });
    if (!error.needsKey || (options.background && wasDeclined)) throw error;
    if (typed === null && key !== storedKey()) continue;
    typed = await askForKey(error.message);
    if (typed === null) throw error;
  }
}

export async function json(method, path, options) {
  return JSON.parse(await (await call(method, path, options)).body.text());
}

export const patch = (path, changes) => json("PATCH", path, { body: JSON.stringify(changes) });

/** Asks for a key, and keeps the current one until the server has accepted another. */
export async function changeKey() {
  let reason = "The admin key also opens what the API key opens. An empty key forgets this tab's";
  for (let key; (key = await askForKey(reason)) !== null; ) {
    try {
      const reply = key && (await exchange("GET", KEY_CHECK, key, { timeoutMs: 10_000 }));
      if (reply.status !== 401) return keep(key);
      reason = await reasonOf(reply);
    } catch (error) {
      reason = error.message;
    }
  }
}

function keep(key) {
  sessionStorage.setItem(KEY_ITEM, key);
  announceAccepted();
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
function exchange(method, path, key, { body, headers = {}, onProgress, onSlow, signal, timeoutMs = 0 }) {
  return new Promise((resolve, reject) => {
    const request = new XMLHttpRequest();
    request.open(method, path);
    request.responseType = "blob";
    request.timeout = timeoutMs;
    const slowTimer = onSlow && setTimeout(onSlow, SLOW_MS);
    request.onloadend = () => clearTimeout(slowTimer);
    if (key) request.setRequestHeader("Authorization", `Bearer ${key}`);
    for (const [name, value] of Object.entries(headers)) request.setRequestHeader(name, value);
    if (onProgress) request.upload.onprogress = onProgress;
    signal?.addEventListener("abort", () => request.abort());
    request.onload = () => resolve(request);
    request.onabort = () => reject(new Error("Cancelled"));
    const fail = (message) => () => reject(Object.assign(new Error(message), { isOffline: true }));
    request.onerror = fail("The server cannot be reached");
    request.ontimeout = fail("The server does not answer");
    request.send(body);
  });
}

async function reasonOf(reply) {
  try {
    return sentence(withoutApiWording(JSON.parse(await reply.response.text()).error));
  } catch {
    return `The server answered ${reply.status} ${reply.statusText}`;
  }
}

/** Drops the advice on headers and queries, and the notation for JSON paths, that errors have for programs. */
const withoutApiWording = (message) =>
  message
    .replace(/; send 'Authorization.*|, or force the deletion .*/, "")
    .replace(/(?: - at)? `\$\.([^`]*)`/g, " in $1")
    .replaceAll("`", "");
