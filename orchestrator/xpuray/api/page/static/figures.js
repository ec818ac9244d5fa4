// From the text of /metrics to the points of the plots. cli/status/plots.py does the same for the terminal.

const WINDOW_S = 3;
export const HISTORY_S = 300;

const COUNTERS = {
  "vllm:generation_tokens_total": "outputTokens",
  "vllm:prompt_tokens_total": "promptTokens",
  "vllm:time_to_first_token_seconds_sum": "firstTokenS",
  "vllm:time_to_first_token_seconds_count": "firstTokens",
  "vllm:inter_token_latency_seconds_sum": "betweenTokensS",
  "vllm:inter_token_latency_seconds_count": "laterTokens",
};

export const isServing = (replica) => replica.state === "ready" || replica.state === "degraded";

// An on-demand model is not expected to serve while it is unloaded, or on its way in or out.
export const isWell = (replica) =>
  isServing(replica) || (replica.on_demand && ["unloaded", "starting", "draining"].includes(replica.state));

export function loadOf({ load }) {
  const open = load.num_open ?? 0;
  const running = Math.min(load.num_running ?? 0, open); // the engine's figure is a step old
  return { running, waiting: open - running };
}

// Summed over the models and replicas. A label may hold spaces and braces, so a line is read from its two ends.
export function readTotals(text) {
  const totals = Object.fromEntries(Object.values(COUNTERS).map((field) => [field, 0]));
  for (const line of text.split("\n")) {
    const field = COUNTERS[line.split(/[{ ]/, 1)[0]];
    if (field) totals[field] += Number(line.slice(line.lastIndexOf(" ")));
  }
  return totals;
}

// `totals` is null when the server did not answer. Rates never reach back over that, or over a restart of the server.
export function withReading(points, timeS, totals, replicas) {
  const point = { timeS, totals, isImpaired: !replicas.length || !replicas.every(isWell) };
  let base = null;
  for (let index = points.length - 1, later = totals; later && index >= 0; index--) {
    const earlier = points[index].totals;
    if (!earlier || Object.keys(earlier).some((field) => earlier[field] > later[field])) break;
    [base, later] = [points[index], earlier];
    if (timeS - base.timeS >= WINDOW_S) break;
  }
  if (base) Object.assign(point, rates(base, point));
  if (replicas.length) {
    const sum = (field) => replicas.reduce((total, replica) => total + loadOf(replica)[field], 0);
    Object.assign(point, { running: sum("running"), waiting: sum("waiting") });
  }
  return [...points.filter((each) => timeS - each.timeS <= HISTORY_S), point];
}

function rates(base, point) {
  const rise = (field) => point.totals[field] - base.totals[field];
  const mean = (sum, number) => (rise(number) ? rise(sum) / rise(number) : null);
  const spanS = point.timeS - base.timeS;
  return {
    outputRate: rise("outputTokens") / spanS,
    promptRate: rise("promptTokens") / spanS,
    firstTokenS: mean("firstTokenS", "firstTokens"),
    betweenTokensS: mean("betweenTokensS", "laterTokens"),
  };
}
