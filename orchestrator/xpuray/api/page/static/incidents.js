// The incidents, newest first, each with its evidence.

import { byId, html, table, update } from "./elements.js";
import { plural } from "./wording.js";

let shown = new Map();

// An incident keeps its element as newer ones arrive, so what a reader has opened stays open.
export function showIncidents(incidents, numReplicas) {
  const list = byId("incidents");
  const next = new Map();
  for (const incident of incidents.toReversed()) {
    let key = JSON.stringify([incident.label, incident.replica, incident.time, incident.kind]);
    while (next.has(key)) key += "+";
    const content = JSON.stringify(incident); // the doctor's findings are added later
    const entry = shown.get(key) ?? { item: html("li") };
    if (entry.content !== content) update(entry.item, parts(incident, numReplicas));
    next.set(key, { item: entry.item, content });
  }
  for (const [key, { item }] of shown) if (!next.has(key)) item.remove();
  [...next.values()].forEach(({ item }, index) => {
    if (list.children[index] !== item) list.insertBefore(item, list.children[index] ?? null);
  });
  shown = next;
  byId("no-incidents").hidden = next.size > 0;
}

function parts(incident, numReplicas) {
  const when = new Date(incident.time);
  const where = incident.label ?? (numReplicas > 1 && `replica ${incident.replica}`);
  const title = html(
    "div",
    { class: "title" },
    html("span", { class: `badge ${incident.kind === "degraded" ? "warn" : "bad"}` }, incident.kind),
    html("b", {}, where && `${where}, `, incident.verdict),
    html("time", { class: "quiet", title: incident.time }, isNaN(when) ? incident.time : when.toLocaleString()),
  );
  const more = html(
    "details",
    {},
    html("summary", {}, "Ranks, requests and stacks"),
    incident.ranks.length > 0 && progress(incident.ranks),
    html("p", {}, inFlight(incident)),
    incident.kernel_log.length > 0 && listing("Kernel log", incident.kernel_log.join("\n")),
    incident.ranks.map((each) => each.stack && listing(`Stack of rank ${each.rank}`, each.stack)),
  );
  return [title, html("p", { class: "evidence" }, `${incident.evidence} ${incident.action}`), more];
}

// The record has zeros for a rank whose host did not answer.
const counters = (rank, ...values) => (rank.state === "unreachable" ? "unknown" : values.join(" / "));

function progress(ranks) {
  const row = (each) => [
    each.stage === undefined ? each.rank : `${each.rank} (stage ${each.stage})`,
    `${each.device} on ${each.node}`,
    each.pid,
    `${each.state}, ${each.phase}`,
    counters(each, each.step_planned, each.step_launched, each.step_completed),
    counters(each, each.collectives_entered, each.collectives_left),
  ];
  const headings = ["Rank", "Card", "Pid", "State", "Planned / launched / completed", "Collectives entered / left"];
  return table("Progress of the ranks", headings, ranks.map(row));
}

function inFlight({ num_requests: total, requests }) {
  if (!total) return "No request was in flight.";
  if (!requests.length) return `${plural(total, "request")} in flight.`;
  const lengths = requests.map((each) => `${each.prompt_tokens}+${each.output_tokens}`).join(", ");
  const more = total > requests.length ? ", …" : "";
  return `${plural(total, "request")} in flight, of prompt+output tokens: ${lengths}${more}`;
}

const listing = (title, text) => html("div", {}, html("h3", {}, title), html("pre", { tabindex: 0 }, text));
