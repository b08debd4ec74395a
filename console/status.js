// GET /status, which docs/console.md describes, and the ways in which it can fail.
import { call, ServerError } from "./server.js";

/**
 * @typedef {object} Model
 * @property {string} name
 * @property {string} architecture
 * @property {string} task
 * @property {number} context_tokens
 * @property {boolean} generates
 * @property {boolean} keeps_kv
 * @property {boolean} reasons
 * @property {string[]} adapters
 */

/** @typedef {{ count: number, seconds: number }} Timing */
/** @typedef {{ rank: number, host: string, pid: number, device_name: string, gpu: number | null }} Rank */
/** @typedef {{ name: string, state: string, reason: string | null }} Peer */

/**
 * @typedef {object} Replica
 * @property {number} dp_rank
 * @property {number} running_requests
 * @property {number} waiting_requests
 * @property {number} kv_tokens
 * @property {number} kv_tokens_held
 * @property {number} kv_tokens_cached
 * @property {number} prompt_tokens_computed
 * @property {number} prompt_tokens_cached
 * @property {number} prompt_tokens_fetched
 * @property {Rank[]} ranks
 */

/**
 * @typedef {object} Instance
 * @property {string} state
 * @property {number} restarts
 * @property {string | null} last_fault
 * @property {Replica[]} replicas
 * @property {Peer[]} peers
 */

/**
 * @typedef {object} Status
 * @property {string} state
 * @property {string} version
 * @property {string} role
 * @property {number} started
 * @property {number} clock_seconds
 * @property {Model} model
 * @property {{ generated_tokens: number, requests: Timing, first_tokens: Timing, later_tokens: Timing }} totals
 * @property {Instance[]} instances
 */

const PATIENCE_MS = 10_000;

/** @type {Record<string, { label: string, tone: string, notice?: string }>} */
const STATES = {
  serving: { label: "Serving", tone: "good" },
  degraded: { label: "Degraded", tone: "warning", notice: "An instance is restarting. The others take its requests." },
  restarting: {
    label: "Restarting",
    tone: "warning",
    notice: "The server is restarting after a fault. Requests wait for it.",
  },
  stalled: { label: "Stalled", tone: "bad", notice: "An instance has work, and is finishing no steps." },
  paused: { label: "Paused", tone: "warning", notice: "The server is paused, or is being updated. Requests wait." },
  released: { label: "Released", tone: "warning", notice: "The server has released its memory, and cannot generate." },
  draining: {
    label: "Stopping",
    tone: "warning",
    notice: "The server is finishing its open requests, and then stops.",
  },

  starting: { label: "Starting", tone: "warning", notice: "The server is starting." },
  locked: { label: "Locked", tone: "warning", notice: "This server needs its API key." },
  gone: { label: "Unreachable", tone: "bad", notice: "The server does not answer. The console keeps trying." },

  up: { label: "Connected", tone: "good" },
  connecting: { label: "Connecting", tone: "warning" },
  down: { label: "Down", tone: "bad" },
};

/** @param {string} state of the server, an instance or a peer */
export function describeState(state) {
  return STATES[state] ?? { label: "Unknown", tone: "unknown" };
}

/** @returns {Promise<{ state: string, status?: Status }>} */
export async function readStatus() {
  try {
    const status = /** @type {Status} */ (await call("status", undefined, AbortSignal.timeout(PATIENCE_MS)));
    return { state: status.state, status };
  } catch (failure) {
    if (!(failure instanceof ServerError)) return { state: "gone" };
    // A proxy's 503 has other words.
    return { state: failure.status === 401 ? "locked" : failure.message.includes("starting") ? "starting" : "gone" };
  }
}
