// Polls the server, and turns its counters into rates.

import { json } from "./api.js";

const HISTORY_LENGTH = 60;
// Rates are taken over this many polls, which steadies them.
const SPAN = 3;
const TIMEOUT_MS = 10_000;

const histories = new Map();

/**
 * Resolves to `{models, devices}`. Each model has a `traffic` and each device a `busy` share, once they are known.
 * `onSlow` is called if the server takes seconds to answer.
 */
export async function poll(onSlow) {
  const get = (path) => json("GET", path, { background: true, timeoutMs: TIMEOUT_MS, onSlow });
  // One call goes before the others, so that the user is asked for a key only once.
  const { models } = await get("v2/models");
  const [{ devices }, { model_stats }] = await Promise.all([get("v2/devices"), get("v2/models/stats")]);
  const seen = new Set();
  const record = (key, counters) => {
    const history = [...(histories.get(key) ?? []), { ...counters, seconds: performance.now() / 1000 }];
    seen.add(key);
    histories.set(key, history.slice(-HISTORY_LENGTH));
    return changes(histories.get(key));
  };
  const statistics = new Map(model_stats.map((each) => [`${each.name}/${each.version}`, each]));
  for (const model of models) {
    const key = `${model.name}/${model.version}`;
    if (statistics.has(key)) model.traffic = traffic(statistics.get(key), (counters) => record(key, counters));
  }
  for (const device of devices) {
    const last = record(device.name, { busy: device.busy_seconds }).at(-1);
    device.busy = last ? Math.min(1, last.busy / last.seconds) : 0;
  }
  for (const key of histories.keys()) if (!seen.has(key)) histories.delete(key);
  return { models, devices };
}

/** By how much each counter grew, for each poll but the first. A restart makes counters fall. */
function changes(history) {
  return history.slice(1).map((now, index) => {
    const before = history[Math.max(0, index + 1 - SPAN)];
    return Object.fromEntries(Object.keys(now).map((name) => [name, Math.max(0, now[name] - before[name])]));
  });
}

function traffic(statistics, record) {
  const { success, fail, queue } = statistics.inference_stats;
  const totals = {
    requests: success.count,
    nanoseconds: success.ns,
    queued: queue.ns,
    rows: statistics.inference_count,
    runs: statistics.execution_count,
  };
  const steps = record(totals);
  const rates = steps.map((step) => step.requests / step.seconds);
  // An idle model keeps the means of its latest traffic.
  const recent = steps.findLast((step) => step.requests) ?? totals;
  return {
    rates,
    rate: rates.at(-1) ?? 0,
    requests: success.count,
    failures: fail.count,
    latency: recent.requests ? recent.nanoseconds / recent.requests / 1e9 : null,
    queued: recent.requests ? recent.queued / recent.requests / 1e9 : null,
    rowsPerRun: recent.runs ? recent.rows / recent.runs : null,
  };
}
