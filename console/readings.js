// What the charts show: rates and means over the time between two statuses, and the levels at the second.

/** @typedef {import("./status.js").Status} Status */
/** @typedef {import("./status.js").Timing} Timing */
/** @typedef {ReturnType<typeof readBetween>} Readings */

/**
 * @param {number} part
 * @param {number} whole
 */
function ratio(part, whole) {
  return whole > 0 ? part / whole : null;
}

/**
 * @param {Timing} before
 * @param {Timing} now
 */
function meanSeconds(before, now) {
  return ratio(now.seconds - before.seconds, now.count - before.count);
}

/** @typedef {Exclude<keyof import("./status.js").Replica, "ranks">} Field */

/**
 * @param {import("./status.js").Instance[]} instances
 * @param {Field} field
 */
function sum(instances, field) {
  return instances.flatMap((instance) => instance.replicas).reduce((total, replica) => total + replica[field], 0);
}

/**
 * Both are of one run of the server. A reading is null where nothing happened that could be measured.
 * @param {Status} before
 * @param {Status} now
 */
export function readBetween(before, now) {
  const seconds = now.clock_seconds - before.clock_seconds;
  // A replica's totals begin again with each restart.
  const unbroken = before.instances.filter((instance, i) => instance.restarts === now.instances[i].restarts);
  const growth = (/** @type {Field} */ field) => sum(now.instances, field) - sum(unbroken, field);
  const cached = growth("prompt_tokens_cached");
  const prompt = cached + growth("prompt_tokens_computed") + growth("prompt_tokens_fetched");
  const pool = sum(now.instances, "kv_tokens");
  return {
    generatedRate: ratio(now.totals.generated_tokens - before.totals.generated_tokens, seconds),
    promptRate: ratio(prompt, seconds),
    requestRate: ratio(now.totals.requests.count - before.totals.requests.count, seconds),
    requestSeconds: meanSeconds(before.totals.requests, now.totals.requests),
    firstTokenSeconds: meanSeconds(before.totals.first_tokens, now.totals.first_tokens),
    laterTokenSeconds: meanSeconds(before.totals.later_tokens, now.totals.later_tokens),
    running: sum(now.instances, "running_requests"),
    waiting: sum(now.instances, "waiting_requests"),
    kvHeld: ratio(sum(now.instances, "kv_tokens_held"), pool),
    kvCached: ratio(sum(now.instances, "kv_tokens_cached"), pool),
    hitRate: ratio(cached, prompt),
  };
}
