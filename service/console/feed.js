// Keeps a view in step with one route of the server.

import { json } from "./api.js";
import { h, problem, refill } from "./dom.js";

const TIMEOUT_MS = 60_000;

/**
 * Passes the route's replies to `show`, never an older one after a newer. `path` may be a function.
 * A failure shows in `outlet` until a later fetch succeeds.
 */
export function feed(path, show, { everyMs = 0, read = json } = {}) {
  const outlet = h("div.feed");
  let [latest, dueAt, isFetching] = [0, 0, false];

  /** Shows a reply that came another way, such as that of a change. Fetches under way are then ignored. */
  function accept(reply) {
    [latest, dueAt, isFetching] = [latest + 1, Date.now() + everyMs, false];
    refill(outlet);
    show(reply);
  }

  /** Fetches the route if that is due, or if `isForced`. */
  async function update(isForced) {
    if (!isForced && (isFetching || Date.now() < dueAt)) return;
    const turn = ++latest;
    isFetching = true;
    let reply;
    try {
      reply = await read("GET", path.call?.() ?? path, { background: true, timeoutMs: TIMEOUT_MS });
    } catch (error) {
      if (turn !== latest) return;
      // The server would repeat its own refusal, and finding it may be costly, so that retry waits.
      const isRefusal = error.status < 500 && !error.needsKey;
      [dueAt, isFetching] = [Date.now() + (isRefusal ? Math.min(everyMs, 10_000) : 0), false];
      return refill(outlet, problem({ message: error.message }));
    }
    if (turn === latest) accept(reply);
  }

  return { outlet, accept, update };
}
