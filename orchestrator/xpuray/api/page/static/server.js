// Calls the server that sent the page. Paths are relative, so the page works below a route prefix.

const DEADLINE_MS = 10_000;
const KEY_ITEM = "xpuray-api-key";

export class Refusal extends Error {
  constructor(status, message) {
    super(message);
    this.status = status;
  }
}

// A browser that blocks site data throws at the mere mention of storage. The key then lasts until a reload.
function withStorage(use) {
  try {
    return use(sessionStorage);
  } catch {
    return null;
  }
}

let key = withStorage((storage) => storage.getItem(KEY_ITEM));

export const hasKey = () => Boolean(key);

export function setKey(given) {
  key = given;
  withStorage((storage) => (given ? storage.setItem(KEY_ITEM, given) : storage.removeItem(KEY_ITEM)));
}

async function call(path, options) {
  // As bytes, or fetch would throw at a mistyped key, where the server answers 401.
  const bearer = key && { Authorization: `Bearer ${String.fromCharCode(...new TextEncoder().encode(key))}` };
  const headers = { ...options.headers, ...bearer };
  const response = await fetch(path, { ...options, headers, cache: "no-store", redirect: "error" });
  if (response.ok) return response;
  const body = await response.json().catch(() => null);
  throw new Refusal(response.status, body?.error?.message ?? `HTTP ${response.status}`);
}

const get = (path) => call(path, { signal: AbortSignal.timeout(DEADLINE_MS) });

export async function getStatus() {
  const status = await (await get("status")).json();
  const isBody = (body) => Array.isArray(body?.replicas) && Array.isArray(body.incidents);
  if (isBody(status)) return status;
  if (Array.isArray(status?.models) && status.models.every(isBody)) return joined(status);
  throw new Error("this is not xpuray");
}

// Several models in the shape of one. Each replica and incident gets a label that says whose it is.
function joined(status) {
  const label = ({ model, replicas }, index) => (replicas.length > 1 ? `${model}, replica ${index}` : model);
  const replicasOf = (body) => body.replicas.map((each, index) => ({ ...each, label: label(body, index) }));
  const incidentsOf = (body) => body.incidents.map((each) => ({ ...each, label: label(body, each.replica) }));
  return {
    ...status,
    model: status.models.map((body) => body.model).join(", "),
    replicas: status.models.flatMap(replicasOf),
    incidents: status.models.flatMap(incidentsOf).sort((one, other) => Date.parse(one.time) - Date.parse(other.time)),
  };
}

export const getMetrics = async () => (await get("metrics")).text();

// Yields each event of a stream, and null for a keep-alive.
export async function* stream(path, body, signal) {
  const headers = { "Content-Type": "application/json" };
  const response = await call(path, { method: "POST", headers, body: JSON.stringify(body), signal });
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let unfinished = "";
  for (let part = await reader.read(); !part.done; part = await reader.read()) {
    const lines = (unfinished + part.value).split("\n");
    unfinished = lines.pop();
    for (const line of lines.filter(Boolean)) {
      if (line === "data: [DONE]") return;
      yield line.startsWith("data: ") ? JSON.parse(line.slice("data: ".length)) : null;
    }
  }
  throw new Error("The connection closed before the reply was complete.");
}
