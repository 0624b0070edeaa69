// The box to try a prompt. It is an ordinary client of the OpenAI API.

import { call, events } from "./api.js";
import { $, count, duration, el, plural, say, show } from "./dom.js";
import { routeOf } from "./requests.js";

let asking = null;

function note(text, tone = "muted") {
  say($("answer-note"), text);
  $("answer-note").className = tone;
}

function take({ error, choices: [choice] = [], prompt_progress: progress, usage, kvrelay: trace }) {
  if (error) throw new Error(error.message);
  if (progress) {
    const share = progress.phase === "prefill" ? `: ${count(progress.processed)} of ${count(progress.total)} tokens` : "";
    note(progress.phase === "loading" ? `loading the model: ${count(100 * progress.load_progress)}%` : progress.phase + share);
  } else if (choice) {
    const output = $("output");
    const following = output.scrollHeight - output.scrollTop - output.clientHeight < 8;
    for (const [id, text] of [["reasoning", choice.delta?.reasoning_content], ["answer", choice.delta?.content ?? choice.text]]) {
      if (text) $(id).append(text);
    }
    if (following) output.scrollTop = output.scrollHeight;
    note("decoding");
  } else if (usage) {
    const tokens = usage.completion_tokens;
    const pace = tokens > 1 && trace.decode_ms && `${count((1000 * (tokens - 1)) / trace.decode_ms)} tokens/s`;
    const parts = [plural(tokens, "token"), `first after ${duration(trace.first_token_ms)}`, pace, routeOf(trace)];
    note(parts.filter(Boolean).join(" · "));
  }
}

// Send stays where it is, and can keep the focus: Stop in its place would take a double click's second half.
function setAsking(controller) {
  asking = controller;
  $("send").setAttribute("aria-disabled", Boolean(asking));
  if (!asking && document.activeElement === $("stop")) $("prompt").focus();
  $("stop").hidden = !asking;
}

function clearAnswer() {
  $("reasoning").textContent = $("answer").textContent = "";
  note("");
}

async function ask() {
  const text = $("prompt").value;
  const [path, input] = $("raw").checked
    ? ["v1/completions", { prompt: text }]
    : ["v1/chat/completions", { messages: [{ role: "user", content: text }] }];
  const streaming = { stream: true, stream_options: { include_usage: true }, return_progress: true };
  const body = { model: $("model").value, max_tokens: $("max-tokens").valueAsNumber, ...input, ...streaming };
  clearAnswer();
  note("sending");
  setAsking(new AbortController());
  try {
    for await (const chunk of events(await call(path, asking.signal, body))) take(chunk);
  } catch (error) {
    if (asking.signal.aborted) note("stopped");
    else note(error.message, "bad");
  } finally {
    setAsking(null);
  }
}

$("try").addEventListener("submit", (event) => {
  event.preventDefault();
  if (!asking) ask();
});
$("send").addEventListener("click", (event) => {
  if (event.detail > 1) event.preventDefault(); // a short answer may have ended between the two clicks
});
$("stop").addEventListener("click", () => asking?.abort());
$("prompt").addEventListener("keydown", (event) => {
  if (event.key === "Enter" && (event.ctrlKey || event.metaKey)) $("try").requestSubmit();
});

export function offerModels(models) {
  const chosen = $("model").value;
  show($("model"), models.map((model) => Object.assign(el("option", model), { value: model })));
  if (models.includes(chosen)) $("model").value = chosen;
  $("model").hidden = models.length < 2;
}
