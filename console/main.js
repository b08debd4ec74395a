// Asks for the server's status once a second, and hands it to each part of the page.
import { showCharts } from "./charts.js";
import { offerChat } from "./chat.js";
import { byId } from "./dom.js";
import { showMap } from "./map.js";
import { listenForKey, showModel, showState } from "./masthead.js";
import { readStatus } from "./status.js";
import { offerTrial } from "./trials.js";

const PERIOD_MS = 1000;

/** @type {import("./status.js").Status | undefined} */
let latest;
let endPause = () => {};

async function refresh() {
  const { state, status } = await readStatus();
  showState(state);
  byId("monitor", HTMLElement).classList.toggle("stale", !status);
  if (status) {
    byId("main", HTMLElement).hidden = false;
    showModel(status.model);
    offerChat(status.model);
    offerTrial(status.model);
    showCharts(status);
  }
  latest = status ?? latest;
  if (latest) showMap(latest, state);
}

async function poll() {
  for (;;) {
    await refresh().catch(reportError);
    await new Promise((resolve) => {
      endPause = () => resolve(null);
      setTimeout(resolve, PERIOD_MS);
    });
  }
}

listenForKey(() => endPause());
poll();
