// Running and recent requests, as a waterfall.

import { $, count, duration, el, facts, placed, plural, show, shortener, size, titled } from "./dom.js";

const TICKS = 5;
// The room that a stretch with no request gets, as a share of the time with some.
const IDLE_SHARE = 0.1;

let requests = [];
// Kept between updates, so that an open row stays open.
let rows = new Map();

const keyOf = (request) => `${request.started} ${request.id}`;
const isOpen = (request) => rows.get(keyOf(request))?.open;

// Where each request starts on one clock, in ms. A long idle stretch is cut short, and its place is in `cuts`.
function onOneClock(chosen) {
  const bursts = [];
  for (const request of chosen.toReversed()) {
    const start = 1000 * request.started;
    if (!(start <= bursts.at(-1)?.end)) bursts.push({ start, end: start, members: [] });
    const burst = bursts.at(-1);
    burst.end = Math.max(burst.end, start + request.total_ms);
    burst.members.push(request);
  }
  const busy = bursts.reduce((sum, burst) => sum + burst.end - burst.start, 0);
  const longestIdle = (IDLE_SHARE * busy) / Math.max(bursts.length, 4);
  const starts = new Map();
  const cuts = [];
  let at = 0;
  bursts.forEach((burst, index) => {
    const idle = index ? burst.start - bursts[index - 1].end : 0;
    if (idle > longestIdle) cuts.push({ at, length: longestIdle, idle });
    at += Math.min(idle, longestIdle);
    for (const request of burst.members) starts.set(request, at + 1000 * request.started - burst.start);
    at += burst.end - burst.start;
  });
  return { starts, cuts, length: at };
}

const fromEachStart = (chosen) => ({
  starts: new Map(),
  cuts: [],
  length: Math.max(0, ...chosen.map((request) => request.total_ms)),
});

function ticks({ length }) {
  if (!length) return [];
  const decade = 10 ** Math.floor(Math.log10(length / TICKS));
  const step = decade * [1, 2, 5, 10].find((factor) => decade * factor >= length / TICKS);
  return Array.from({ length: Math.ceil((0.92 * length) / step) }, (_, index) =>
    placed(el("span.tick", index ? duration(index * step) : "0"), (index * step) / length, step / length / 2),
  );
}

function track(request, { starts, cuts, length }) {
  const start = starts.get(request) ?? 0;
  const bar = ([phase, worker, from, to]) =>
    titled(
      `${phase}${worker && ` on ${worker}`}: ${duration(to - from)}`,
      placed(el(`i.${phase}`), (start + from) / length, (to - from) / length),
    );
  return el(
    "span.track",
    cuts.map((cut) => titled(`idle for ${duration(cut.idle)}`, placed(el("i.cut"), cut.at / length, cut.length / length))),
    request.lanes.map((lane) => el("span.lane", lane.map(bar))),
  );
}

export function routeOf({ route, prefill_worker, decode_worker }) {
  return route === "remote" ? `${prefill_worker} → ${decode_worker}` : decode_worker;
}

function summary(request, axis) {
  const { outcome, fallbacks, route } = request;
  const tone = { "": "live", ok: fallbacks ? "warn" : "good", cancelled: "plain" }[outcome] ?? "bad";
  const notes = [
    outcome && outcome !== "ok" && el(`span.${tone}`, outcome),
    fallbacks && el("span.warn", fallbacks.replaceAll(",", ", ")),
    route ? routeOf(request) : !outcome && el("span.muted", "waiting"),
  ];
  return [
    el("span.who", titled(outcome || "running", el(`i.dot.${tone}`)), el("code", request.id.slice(0, 8))),
    el("span.route", notes),
    track(request, axis),
    el("span.number.tokens", request.choices && `${count(request.prompt_tokens)} / ${count(request.generated_tokens)}`),
    el("span.number", request.first_token_ms && duration(request.first_token_ms)),
    el("span.number", duration(request.total_ms)),
  ];
}

function fallbackLine({ reason, worker, detail, choice, at_ms }, request) {
  const where = [worker && ` on ${worker}`, request.choices > 1 && ` in choice ${choice}`, ` after ${duration(at_ms)}`];
  return el("li", el("span.warn", reason), where, detail && `: ${detail}`);
}

function details(request) {
  const time = (ms) => ms && duration(ms);
  const fallbacks = request.fallback_details.map((fallback) => fallbackLine(fallback, request));
  return facts([
    ["Id", el("code", request.id)],
    ["Client's id", request.client_request_id && el("code", request.client_request_id)],
    ["Key", request.key],
    ["Trace", request.trace_id && el("code", request.trace_id)],
    ["Started", new Date(1000 * request.started).toLocaleString()],
    ["Outcome", request.outcome || "running"],
    ["API", request.api],
    ["Model", request.model],
    ["Route", request.route && `${routeOf(request)} (${request.route_reason})`],
    ["Workers", request.workers.join(", ")],
    ["Choices", request.choices > 1 && count(request.choices)],
    ["Attempts", request.attempts > request.choices && count(request.attempts)],
    ["Prompt", request.choices && `${count(request.prompt_tokens)} tokens, ${count(request.cached_tokens)} cached`],
    ["Answer", request.choices && plural(request.generated_tokens, "token")],
    ["State moved", request.state_bytes && size(request.state_bytes)],
    ["Drafts", request.drafted && `${count(request.accepted)} of ${count(request.drafted)} accepted`],
    ["First token", time(request.first_token_ms)],
    ["Tokenize", time(request.tokenize_ms)],
    ["Queue", time(request.queue_ms)],
    ["Prefill", time(request.prefill_ms)],
    ["Transfer", time(request.transfer_ms)],
    ["Decode", time(request.decode_ms)],
    ["Fallbacks", fallbacks.length && el("ul", fallbacks)],
  ]);
}

function matches(request, wanted) {
  const { id, trace_id, client_request_id, key, outcome, api, model, workers, fallbacks } = request;
  // The words in which the totals count it.
  const ending = { "": "running", ok: "done", cancelled: "cancelled" }[outcome] ?? "failed";
  const words = [trace_id, id, client_request_id, key, outcome, ending, api, model, ...workers, fallbacks];
  // An answer's id, such as chatcmpl-…, has the request's in it.
  return words.join(" ").toLowerCase().includes(wanted) || wanted.includes(id);
}

const few = shortener($("more-requests"), 12, draw);

function draw() {
  const wanted = $("filter").value.trim().toLowerCase();
  const matching = requests.filter((request) => matches(request, wanted));
  const first = new Set(few(matching));
  const chosen = matching.filter((request) => first.has(request) || isOpen(request));
  const axis = ($("axis").value === "clock" ? onOneClock : fromEachStart)(chosen);
  const earlier = rows;
  rows = new Map();
  for (const request of chosen) {
    const key = keyOf(request);
    const row = earlier.get(key) ?? el("details.request", el("summary.row"), el("div.about"));
    show(row.firstChild, summary(request, axis));
    show(row.lastChild, [details(request)]);
    rows.set(key, row);
  }
  $("requests").dataset.empty = wanted ? "No recent request matches." : "No request yet. Try a prompt below.";
  show($("ticks"), ticks(axis));
  arrange($("requests"), [...rows.values()]);
}

function arrange(parent, wanted) {
  for (const old of [...parent.children]) if (!wanted.includes(old)) old.remove();
  wanted.forEach((row, index) => parent.children[index] === row || parent.insertBefore(row, parent.children[index] ?? null));
}

$("filter").addEventListener("input", draw);
$("axis").addEventListener("change", draw);

export function drawRequests(state) {
  const listed = new Set(state.requests.map(keyOf));
  // An open row stays until it is closed, also once the coordinator has forgotten its request.
  const held = requests.filter((request) => isOpen(request) && !listed.has(keyOf(request)));
  requests = [...state.requests, ...held].toSorted((a, b) => b.started - a.started);
  draw();
}
