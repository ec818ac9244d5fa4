// Polls the server, and asks for the key when it wants one.

import { byId, setText } from "./elements.js";
import { readTotals, withReading } from "./figures.js";
import { showIncidents } from "./incidents.js";
import { showPlots } from "./plots.js";
import { clearPrompt, offerModels, setUpPrompt } from "./prompt.js";
import { overallState, showReplicas } from "./replicas.js";
import { showRequests } from "./requests.js";
import { getMetrics, getStatus, hasKey, setKey } from "./server.js";

const INTERVAL_MS = 1000;

let points = [];
let lastHeard = null;
let turn = 0; // a poll that was under way when the key changed is dropped
let timer = null;

async function poll() {
  clearTimeout(timer);
  const ownTurn = ++turn;
  const timedTotals = getMetrics().then((text) => [performance.now() / 1000, readTotals(text)]);
  const [status, metrics] = await Promise.allSettled([getStatus(), timedTotals]);
  if (ownTurn !== turn) return;
  if (status.reason?.status === 401) return lock(hasKey() ? "The server refused that key." : "");
  timer = setTimeout(poll, INTERVAL_MS);
  const [timeS, totals] = metrics.value ?? [performance.now() / 1000, null];
  points = withReading(points, timeS, totals, status.value?.replicas ?? []);
  showPlots(points);
  if (status.value) show(status.value, metrics.reason);
  else showSilence(status.reason);
}

function show(status, metricsError) {
  lastHeard = new Date();
  byId("unlock").hidden = true;
  byId("dashboard").hidden = false;
  byId("dashboard").classList.remove("stale");
  byId("forget").hidden = !hasKey();
  setText(byId("model"), status.model);
  showState(overallState(status.replicas));
  const gap = metricsError ? `/metrics does not answer (${metricsError.message}), so the plots have a gap.` : "";
  showNotice(status.cause ?? gap);
  showReplicas(status.replicas);
  showRequests(status.replicas, status.models && status);
  showIncidents(status.incidents, status.replicas.length);
  offerModels(status);
}

function showSilence(error) {
  const since = lastHeard ? ` What is shown is from ${lastHeard.toLocaleTimeString()}.` : "";
  byId("dashboard").classList.add("stale");
  showState({ text: "no answer", tone: "bad" });
  showNotice(`The server does not answer (${error.message}). Trying again.${since}`);
}

function showState({ text, tone }) {
  setText(byId("state"), text);
  byId("state").className = `badge ${tone}`;
  document.title = `${text} · xpuray`;
}

function showNotice(text) {
  setText(byId("notice"), text);
  byId("notice").hidden = !text;
}

function lock(complaint) {
  clearTimeout(timer);
  turn++;
  setKey(null);
  [points, lastHeard] = [[], null];
  showReplicas([]);
  showRequests([]);
  showIncidents([], 0);
  offerModels(null);
  showState({ text: "locked", tone: "" });
  showNotice("");
  byId("model").textContent = "";
  byId("key-error").textContent = complaint;
  byId("dashboard").hidden = byId("forget").hidden = true;
  byId("unlock").hidden = false;
  byId("key").focus();
}

byId("unlock").addEventListener("submit", (event) => {
  event.preventDefault();
  setKey(byId("key").value.trim());
  byId("key").value = byId("key-error").textContent = "";
  poll();
});
byId("forget").addEventListener("click", () => {
  clearPrompt();
  lock("");
});
setUpPrompt();
poll();
