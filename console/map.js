// The deployment as a tree: the API, its instances with their replicas and ranks, and each instance's peers.
import { bar, byId, element } from "./dom.js";
import { amount, counted, joined } from "./format.js";
import { describeState } from "./status.js";

/** @typedef {import("./status.js").Status} Status */

/** @type {Record<string, { title: string, peer: string, alone: string }>} */
const SIDES = {
  prefill: { title: "Prefill server", peer: "Decode instance on", alone: "No decode server is connected." },
  decode: { title: "Decode server", peer: "Prefill instance at", alone: "No prefill server is known yet." },
};

/**
 * @param {string} title
 * @param {string} detail
 * @param {string} state
 */
function heading(title, detail, state) {
  const { label, tone } = describeState(state);
  return element(
    "div",
    { class: "heading" },
    element("h3", {}, title),
    element("span", { class: "quiet" }, detail),
    element("span", { class: "pill", "data-tone": tone }, label),
  );
}

/** @param {import("./status.js").Rank} rank */
function drawRank({ rank, gpu, device_name, host, pid }) {
  return element(
    "li",
    {},
    element("span", {}, element("b", {}, `Rank ${rank}`), ` on ${joined(host, `pid ${pid}`)}`),
    element("span", { class: "quiet" }, joined(gpu !== null && `GPU ${gpu}`, device_name)),
  );
}

/**
 * @param {import("./status.js").Replica} replica
 * @param {boolean} isShard
 * @param {boolean} keepsKv
 */
function drawReplica(replica, isShard, keepsKv) {
  const load = joined(
    isShard && `Shard ${replica.dp_rank}`,
    `${replica.running_requests} running`,
    `${replica.waiting_requests} waiting`,
    keepsKv && `KV ${amount(replica.kv_tokens_held)} of ${amount(replica.kv_tokens)}`,
  );
  return element(
    "div",
    { class: "replica" },
    element("p", { class: "load quiet" }, load),
    keepsKv ? bar(replica.kv_tokens_held / replica.kv_tokens) : "",
    element("ul", { class: "ranks" }, ...replica.ranks.map(drawRank)),
  );
}

/**
 * @param {import("./status.js").Peer[]} peers
 * @param {string} role
 * @param {boolean} isCurrent
 */
function drawPeers(peers, role, isCurrent) {
  const side = SIDES[role];
  if (!side) return "";
  const nodes = peers.map(({ name, state, reason }) => {
    const title = heading(`${side.peer} ${name}`, "", isCurrent ? state : "");
    return element("div", { class: "node peer" }, title, reason ? element("p", { class: "error" }, reason) : "");
  });
  if (!nodes.length) nodes.push(element("div", { class: "node quiet" }, side.alone));
  return element("ul", { class: "branches peers" }, ...nodes.map((node) => element("li", {}, node)));
}

/**
 * @param {Status} status
 * @param {number} number
 * @param {boolean} isCurrent
 */
function drawInstance({ instances, model, role }, number, isCurrent) {
  const { state, restarts, last_fault, replicas, peers } = instances[number];
  const shownState = isCurrent ? state : "";
  const node = element(
    "div",
    { class: "node instance", "data-tone": describeState(shownState).tone },
    heading(`Instance ${number}`, restarts ? counted(restarts, "restart") : "", shownState),
    last_fault ? element("p", { class: state === "serving" ? "quiet" : "error" }, `Last fault: ${last_fault}`) : "",
    ...replicas.map((replica) => drawReplica(replica, replicas.length > 1, model.keeps_kv)),
  );
  return element("li", {}, node, drawPeers(peers, role, isCurrent));
}

const map = byId("map", HTMLElement);

/**
 * @param {Status} status the latest
 * @param {string} state the server's, which differs from the status's own once that is out of date
 */
export function showMap(status, state) {
  const instances = status.instances.map((_, number) => drawInstance(status, number, state === status.state));
  const drawn = element(
    "div",
    {},
    heading(SIDES[status.role]?.title ?? "Server", joined(location.host, `version ${status.version}`), state),
    element("ul", { class: "branches" }, ...instances),
  );
  // So that a fault's text can be selected and copied.
  if (!drawn.isEqualNode(map.firstChild)) map.replaceChildren(drawn);
}
