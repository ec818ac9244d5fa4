// The latest requests and the latest failures of all replicas, newest first.

import { byId, html, table, update } from "./elements.js";
import { count, duration } from "./wording.js";

const MAX_ROWS = 10;

// With several models, `front` has the requests that reached none of them.
export function showRequests(replicas, front) {
  const figure = (value, format) => (value == null ? null : format(value));
  show("requests", replicas, front, ["Prompt", "Cached", "Output", "First token", "Total"], (each) => [
    ...[each.prompt_tokens, each.cached_tokens, each.output_tokens].map((value) => figure(value, count)),
    ...[each.first_token_s, each.duration_s].map((value) => figure(value, duration)),
  ]);
  show("errors", replicas, front, ["Cause"], (each) => [html("span", { class: "cause" }, each.error)]);
}

function show(kind, replicas, front, headings, cells) {
  const recordsOf = (source, where) => (source?.[kind] ?? []).map((each) => ({ ...each, where }));
  const records = [...replicas.flatMap((each, index) => recordsOf(each, each.label ?? index)), ...recordsOf(front)];
  const newest = records.sort((one, other) => Date.parse(one.time) - Date.parse(other.time)).reverse();
  const hasSeveral = Boolean(front) || replicas.length > 1;
  const row = (each) => [
    html("time", { title: each.time }, new Date(each.time).toLocaleTimeString()),
    ...(hasSeveral ? [each.where] : []),
    html("span", { class: `badge ${each.status < 400 ? "good" : each.status < 500 ? "warn" : "bad"}` }, each.status),
    each.route,
    ...cells(each),
    html("span", { class: "id quiet", title: each.id }, each.id),
  ];
  const all = ["Ended", ...(hasSeveral ? [front ? "Model" : "Replica"] : []), "Status", "Route", ...headings, "Id"];
  const rows = newest.slice(0, MAX_ROWS).map(row);
  update(byId(kind), [rows.length ? table(`Recent ${kind}`, all, rows) : html("p", { class: "quiet" }, `No ${kind}.`)]);
}
