// Reads /status and /metrics each second, and hands them to the page's parts.

import { Refusal, get } from "./api.js";
import { showDevices } from "./devices.js";
import { byId } from "./dom.js";
import { showFlows } from "./flows.js";
import { History } from "./history.js";
import { askForKey } from "./key.js";
import { showModels } from "./models.js";
import { showAnswering, showLocked, showPaused, showUnreachable } from "./state.js";
import { showTraffic } from "./traffic.js";
import { showTrial } from "./trial.js";

const INTERVAL_MS = 1000;

const history = new History();
let status = null;
let lastHeard = null;
let isPaused = false;

async function read() {
  const fresh = await (await get("status")).json();
  const metrics = await (await get("metrics")).text();
  history.add(metrics, performance.now() / 1000);
  [status, lastHeard] = [fresh, new Date()];
}

async function refresh() {
  try {
    await read();
  } catch (error) {
    history.interrupt();
    if (error.status === 401) {
      showLocked();
      await askForKey();
      return refresh();
    }
    const why = error instanceof Refusal ? `answers ${error.message}` : "does not answer";
    return showUnreachable(why, lastHeard);
  }
  if (isPaused) return;
  showAnswering(status);
  for (const part of [showTraffic, showDevices, showModels, showFlows, showTrial]) {
    part(status, history);
  }
}

async function keepRefreshing() {
  try {
    if (isPaused || document.hidden) history.interrupt();
    else await refresh();
  } finally {
    setTimeout(keepRefreshing, INTERVAL_MS);
  }
}

const redrawPlots = () => status && showTraffic(status, history);
byId("scope").onchange = redrawPlots;
window.onresize = redrawPlots;
byId("pause").onclick = ({ target }) => {
  isPaused = !isPaused;
  target.textContent = isPaused ? "Resume" : "Pause";
  if (isPaused) showPaused();
};
keepRefreshing();
