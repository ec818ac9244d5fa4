// The state of the service, and a panel for each replica with its ranks and cards.

import { byId, html, table, update } from "./elements.js";
import { isServing, isWell, loadOf } from "./figures.js";
import { age, count, gibibytes, plural } from "./wording.js";

const TONES = { ready: "good", degraded: "warn", starting: "warn", recovering: "warn", draining: "warn" };

const toneOf = (state) => (state === "unloaded" ? "" : (TONES[state] ?? "bad"));

export function overallState(replicas) {
  const states = [...new Set(replicas.map((replica) => replica.state))];
  if (states.length === 1) return { text: states[0], tone: toneOf(states[0]) };
  const serving = replicas.filter(isServing).length;
  const isCalm = replicas.every((replica) => isWell(replica) && replica.state !== "degraded");
  if (isCalm) return { text: `${serving} of ${replicas.length} loaded`, tone: "good" };
  return { text: `${serving} of ${replicas.length} serving`, tone: serving ? "warn" : "bad" };
}

export function showReplicas(replicas) {
  update(byId("replicas"), replicas.map(panel));
}

function panel(replica, index) {
  const { running, waiting } = loadOf(replica);
  const uptime = replica.uptime_s == null ? "" : ` · up ${age(replica.uptime_s)}`;
  const figures = `${running} running · ${waiting} waiting · ${plural(replica.restarts, "restart")}${uptime}`;
  const title = html(
    "div",
    { class: "title" },
    html("h2", {}, replica.label ?? `Replica ${index}`),
    html("span", { class: `badge ${toneOf(replica.state)}` }, replica.state),
    html("span", { class: "quiet" }, figures),
  );
  // Each part keeps its place when it is empty, so that updates do not shift an opened list.
  return html(
    "article",
    { class: "panel" },
    title,
    html("div", {}, replica.cause && html("p", { class: `remark ${toneOf(replica.state)}` }, replica.cause)),
    html("div", {}, replica.loading && loading(replica.loading)),
    html("div", {}, replica.capacity?.num_pages > 0 && cache(replica.load, replica.capacity, replica.prefix_hit_rate)),
    html("div", {}, replica.capacity?.pooled_size > 0 && pooling(replica.capacity)),
    html("div", {}, replica.state === "unloaded" && html("p", { class: "quiet" }, "Its next request loads it.")),
    html("div", {}, replica.host_cache && hostCache(replica.host_cache)),
    html("div", {}, replica.speculation && speculation(replica.speculation)),
    html("div", {}, replica.link && link(replica.link)),
    html("div", {}, replica.link?.overlap && overlap(replica.link.overlap)),
    html("div", {}, replica.handoff && handoff(replica.handoff)),
    html("div", {}, (replica.prefills ?? []).map(prefill)),
    html("div", {}, replica.workers.length > 0 && ranks(replica.workers, replica.stages ?? [])),
    html("div", {}, replica.fallbacks.map((line) => html("p", { class: "remark warn" }, line))),
    html("div", {}, replica.checks?.length > 0 && checks(replica.checks)),
  );
}

const gauge = (label, attributes, text) =>
  html("div", { class: "gauge" }, label, html("progress", { "aria-label": label, ...attributes }), text);

function loading({ phase, done, total }) {
  if (!total) return gauge("Loading", {}, phase);
  return gauge("Loading", { value: done, max: total }, `${phase}, ${Math.floor((100 * done) / total)}%`);
}

function prefill({ done, total }) {
  const text = `${Math.floor((100 * done) / total)}%, ${count(done)} of ${count(total)} tokens`;
  return gauge("Prefill", { value: done, max: total }, text);
}

function cache(load, { num_pages: pages, cache_tokens: tokens, max_model_len: context }, hitRate) {
  const used = load.num_used_pages ?? 0;
  const share = Math.round((100 * used) / (pages || 1));
  const hits = hitRate == null ? "" : ` · prefix hits ${Math.round(100 * hitRate)}%`;
  const text = `${share}% of ${count(tokens)} tokens · context ${count(context)}${hits}`;
  return gauge("Cache", { value: used, max: pages }, text);
}

function pooling({ pooled_size: size, max_model_len: context }) {
  return html("p", { class: "quiet" }, `Gives ${plural(size, "number")} for an input of up to ${count(context)} tokens`);
}

function hostCache({ total_bytes: bytes, usage, restored_tokens: restored, damaged_entries: damaged }) {
  const damage = damaged ? ` · damaged entries ${count(damaged)}` : "";
  const text = `${Math.round(100 * usage)}% of ${gibibytes(bytes)} GiB · ${count(restored)} tokens restored${damage}`;
  return gauge("Host cache", { value: usage, max: 1 }, text);
}

function speculation({ method, drafter, matches_text: matchesText, acceptance_length: length }) {
  const drafters = [drafter, matchesText && "text matches"].filter(Boolean).join(" and ");
  const acceptance = length == null ? "no drafts yet" : `acceptance length ${length.toFixed(2)}`;
  return html("p", { class: "quiet" }, `Speculation: ${method} · drafts from ${drafters} · ${acceptance}`);
}

const rates = ({ latency_s: latency, bytes_per_s: bandwidth }) =>
  `${count(Math.round(1e6 * latency))} µs · ${(bandwidth / 1e9).toFixed(2)} GB/s`;

const handoff = (measured) => html("p", { class: "quiet" }, `Hand-off between stages: ${rates(measured)}`);

function link(measured) {
  const shares = Object.entries(measured.estimated_share)
    .filter(([, share]) => share != null)
    .map(([kind, share]) => `${Math.round(100 * share)}% of ${kind}`);
  const estimate = shares.length ? ` · collectives take an estimated ${shares.join(" and ")}` : "";
  return html("p", { class: "quiet" }, `Link: ${rates(measured)}${estimate}`);
}

function overlap({ min_tokens: tokens, off_reason: reason }) {
  const text = tokens
    ? `from ${count(tokens)} tokens, prefill computes during its collectives`
    : `off, because ${reason}`;
  return html("p", { class: "quiet" }, `Overlap: ${text}`);
}

const layers = ({ first_layer: first, num_layers: size }) =>
  size === 1 ? `layer ${first}` : `layers ${first}-${first + size - 1}`;

function ranks(workers, stages) {
  const row = (worker) => [
    worker.rank,
    ...(stages.length ? [`${worker.stage}: ${layers(stages[worker.stage])}`] : []),
    [worker.device, " ", html("span", { class: "quiet" }, worker.device_name !== worker.device && worker.device_name)],
    worker.node,
    worker.pid,
    [worker.dtype, worker.quantization].filter(Boolean).join(", ") || null,
    [...new Set(Object.values(worker.kernels ?? {}))].join(", ") || null,
    worker.collective,
    worker.memory && `${gibibytes(worker.memory.used_bytes)} of ${gibibytes(worker.memory.total_bytes)} GiB`,
  ];
  const headings = ["Rank", "Card", "Host", "Pid", "Weights", "Kernels", "Collective", "Card memory"];
  if (stages.length) headings.splice(1, 0, "Stage");
  return table("Ranks", headings, workers.map(row));
}

function checks(lines) {
  const list = html("ul", {}, lines.map((line) => html("li", {}, line)));
  return html("details", {}, html("summary", {}, `${plural(lines.length, "start-up check")} passed`), list);
}
