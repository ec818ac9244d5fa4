// The box that sends a prompt and streams its reply.

import { clearImages, hasImages, imageParts, setUpImages } from "./attachments.js";
import { byId, html } from "./elements.js";
import { isServing } from "./figures.js";
import { Refusal, stream } from "./server.js";
import { duration, plural } from "./wording.js";

const SILENCE_S = 120; // the server sends keep-alives through queues, long prompts and recoveries
const STOPPED = new Error("Stopped.");

let running = null;

export function setUpPrompt() {
  setUpImages((message) => report(message, "error"));
  byId("try").addEventListener("submit", (event) => {
    event.preventDefault();
    if (!running) ask();
  });
  byId("send").addEventListener("click", (event) => {
    if (!running) return;
    event.preventDefault();
    running.abort(STOPPED);
  });
  byId("prompt").addEventListener("keydown", (event) => {
    if (event.key === "Enter" && (event.ctrlKey || event.metaKey)) byId("try").requestSubmit();
  });
}

// Of several models, those that generate. The first choice is one that serves, so that a try displaces nothing.
export function offerModels(status) {
  const select = byId("target");
  const pools = ({ task, replicas }) =>
    task ? task !== "generate" : replicas.some((each) => each.capacity?.pooled_size > 0);
  const offered = (status?.models ?? []).filter((body) => !pools(body));
  const names = offered.map((body) => body.model);
  select.hidden = !names.length;
  byId("try").hidden = Boolean(status) && (status.models ?? [status]).every(pools);
  if (JSON.stringify(names) === JSON.stringify([...select.options].map((option) => option.value))) return;
  select.replaceChildren(...names.map((name) => html("option", { value: name }, name)));
  select.selectedIndex = Math.max(0, offered.findIndex((body) => body.replicas.some(isServing)));
}

export function clearPrompt() {
  running?.abort(STOPPED);
  for (const id of ["asked", "reasoning", "reply", "outcome"]) byId(id).textContent = "";
  byId("prompt").value = "";
  clearImages();
  byId("exchange").hidden = true;
}

async function request(prompt) {
  const body = { stream: true, stream_options: { include_usage: true }, max_tokens: byId("max-tokens").valueAsNumber };
  if (byId("target").value) body.model = byId("target").value;
  if (byId("greedy").checked) body.temperature = 0;
  if (byId("mode").value === "text") {
    if (hasImages()) throw new Error("Plain text cannot hold images. Choose Chat, or remove them.");
    return ["v1/completions", { ...body, prompt }];
  }
  const content = hasImages() ? [...(await imageParts()), { type: "text", text: prompt }] : prompt;
  return ["v1/chat/completions", { ...body, messages: [{ role: "user", content }] }];
}

async function ask() {
  const prompt = byId("prompt").value;
  running = new AbortController();
  byId("asked").textContent = prompt;
  byId("reasoning").textContent = byId("reply").textContent = "";
  byId("exchange").hidden = false;
  byId("send").textContent = "Stop";
  report("Waiting for the first token…", "quiet");
  try {
    report(await receive(...(await request(prompt)), running), "quiet");
  } catch (error) {
    const cause = running.signal.reason ?? error;
    const message = cause instanceof TypeError ? `The connection failed (${cause.message}).` : cause.message;
    report(message, cause === STOPPED ? "quiet" : "error");
  } finally {
    running.abort();
    running = null;
    byId("send").textContent = "Send";
  }
}

async function receive(path, body, controller) {
  const giveUp = () => controller.abort(new Error(`The server sent nothing for ${SILENCE_S} s.`));
  const startMs = performance.now();
  const elapsed = () => duration((performance.now() - startMs) / 1000);
  let timer = setTimeout(giveUp, SILENCE_S * 1000);
  let [first, ending, numTokens] = [null, null, 0];
  try {
    for await (const event of stream(path, body, controller.signal)) {
      clearTimeout(timer);
      timer = setTimeout(giveUp, SILENCE_S * 1000);
      if (event?.error) throw new Refusal(event.error.code, event.error.message);
      const choice = event?.choices[0];
      numTokens = event?.usage?.completion_tokens ?? numTokens;
      ending = choice?.finish_reason ?? ending;
      if (choice && extend(choice) && !first) {
        first = elapsed();
        report(`First token after ${first}…`, "quiet");
      }
    }
  } finally {
    clearTimeout(timer);
  }
  const notes = [`${plural(numTokens, "token")} in ${elapsed()}`, first && `the first after ${first}`];
  return `${[...notes, ending === "length" && "cut at the limit"].filter(Boolean).join(", ")}.`;
}

function extend({ text, delta }) {
  const [reasoning, reply] = [delta?.reasoning ?? delta?.reasoning_content, text ?? delta?.content];
  const box = byId("exchange");
  const isAtEnd = box.scrollHeight - box.scrollTop - box.clientHeight < 8;
  if (reasoning) byId("reasoning").append(reasoning);
  if (reply) byId("reply").append(reply);
  if (isAtEnd) box.scrollTop = box.scrollHeight;
  return Boolean(reasoning || reply);
}

function report(message, tone) {
  Object.assign(byId("outcome"), { textContent: message, className: tone });
}
