// The totals, the workers and their links.

import { $, count, duration, el, facts, placed, plural, say, show, shortener, size, speed, titled } from "./dom.js";

const HISTORY = 60;
const SMOOTHING_S = 3;
const TONES = { ready: "good", connecting: "warn", spare: "warn", loading: "warn", draining: "warn" };

// [uptime, tokens so far], once for each update.
let samples = [];
let shown;

function tokenRates({ uptime_s, totals }) {
  if (samples.at(-1)?.[0] > uptime_s) samples = []; // another coordinator, or a restart
  if (samples.at(-1)?.[0] !== uptime_s) samples = [...samples.slice(-HISTORY), [uptime_s, totals.generated_tokens]];
  return samples.slice(1).map(([now, tokens]) => {
    const [then, earlier] = samples.findLast(([time]) => time <= now - SMOOTHING_S) ?? samples[0];
    return Math.max(0, tokens - earlier) / (now - then);
  });
}

function sparkline(rates) {
  const top = Math.max(1, ...rates);
  const bars = rates.map((rate) => {
    const bar = el("i");
    bar.style.height = `${(100 * rate) / top}%`;
    return bar;
  });
  return titled(`The last minute, up to ${count(top)} tokens/s`, el("span.spark", bars));
}

function median(sorted) {
  const middle = (sorted.length - 1) / 2;
  return (sorted[Math.floor(middle)] + sorted[Math.ceil(middle)]) / 2;
}

const tile = (name, value, note, tone = "plain") =>
  el("div.card.tile", el("span.muted", name), el(`strong.${tone}`, value), el("small.muted", note));

function drawTiles(state) {
  const { ok = 0, failed = 0, cancelled = 0, prompt_tokens = 0, cached_tokens = 0, state_bytes = 0 } = state.totals;
  const rates = tokenRates(state);
  const firsts = state.requests.map((request) => request.first_token_ms).filter(Boolean).sort((a, b) => a - b);
  const reasons = Object.entries(state.fallbacks).sort((a, b) => b[1] - a[1]);
  const fallbacks = reasons.reduce((sum, [, times]) => sum + times, 0);
  const why = reasons.map(([reason, times]) => `${reason} ${count(times)}`).join(", ");
  const endings = [`${count(ok)} done`, failed && `${count(failed)} failed`, cancelled && `${count(cancelled)} cancelled`];
  show($("tiles"), [
    tile("Tokens/s", rates.length ? count(rates.at(-1)) : "–", sparkline(rates)),
    tile(
      "First token, median",
      firsts.length ? duration(median(firsts)) : "–",
      firsts.length ? `worst of the last ${firsts.length}: ${duration(firsts.at(-1))}` : "no request yet",
    ),
    tile("Running / queued", `${count(state.running)} / ${count(state.queued)}`, endings.filter(Boolean).join(", ")),
    tile(
      "From cache",
      prompt_tokens ? `${count((100 * cached_tokens) / prompt_tokens)}%` : "–",
      `of ${plural(prompt_tokens, "prompt token")}`,
    ),
    tile("Verified handoffs", count(state.totals.handoffs), `${size(state_bytes)} of state moved`),
    tile("Fallbacks", count(fallbacks), why || "nothing was done twice", fallbacks ? "warn" : "plain"),
  ]);
}

function lenderRow({ address, state, detail, devices, plain, round_trip_s }) {
  const note = detail || [devices.join(", "), round_trip_s && `${duration(1000 * round_trip_s)} round trip`, plain && "unprotected"].filter(Boolean).join(" · ");
  return el("div.lender", el("div.heading", el("span", `Lender ${address}`), el(`span.pill.${TONES[state] ?? "bad"}`, state)), el("small.muted", note));
}

function workerCard(worker) {
  const { slots_busy, slots_prefilling, slots_receiving } = worker;
  const use = (slot) => (slot < slots_prefilling ? "prefill" : slot < slots_prefilling + slots_receiving ? "transfer" : "decode");
  const slots = Array.from({ length: worker.slots }, (_, slot) => el(slot < slots_busy ? `i.${use(slot)}` : "i"));
  const pool = el("span.meter", placed(el("i"), 0, worker.cells_used / (worker.cells || 1)));
  const cached = size(worker.cache_bytes) + (worker.disk_cache_bytes ? `, ${size(worker.disk_cache_bytes)} on disk` : "");
  const pace = `${count(worker.prefill_tokens_per_s)} prefill, ${count(worker.decode_tokens_per_s)} decode`;
  return el(
    `article.worker${worker.state === "unreachable" ? ".gone" : ""}`,
    el("div.heading", el("h3", worker.id), el(`span.pill.${TONES[worker.state] ?? "bad"}`, worker.state)),
    el("p.muted", [worker.role, worker.backend, worker.address].filter(Boolean).join(" · ")),
    worker.slots &&
      facts([
        ["Slots", [el("span.slots", slots), el("span.amount", `${slots_busy} / ${worker.slots}`)]],
        ["Pool", [pool, el("span.amount", `${count(worker.cells_used)} / ${count(worker.cells)}`)]],
        ["Model", shown.models.length > 1 && worker.model],
        ["Tok/s", pace],
        ["Cache", cached],
        ["Resets", worker.resets && count(worker.resets)],
      ]),
    (worker.lenders ?? []).map(lenderRow),
  );
}

function linkRow({ sender, receiver, state, bytes_per_s, detail, address = "" }, fastest) {
  const row = (...parts) => el("div.link", titled(address, el("span", `${sender} → ${receiver}`)), parts);
  if (detail) return row(el("span.pill.bad", state), el("small.muted", detail));
  if (!bytes_per_s) return row(el("span.muted", state === "unknown" ? "not tried yet" : "idle"));
  return row(el("strong", speed(bytes_per_s)), el("span.meter", placed(el("i.transfer"), 0, bytes_per_s / fastest)));
}

const fewLinks = shortener($("more-links"), 6, drawLinks);

function drawLinks() {
  const apart = shown.mismatches.map((pair) => ({ ...pair, state: "mismatch", detail: pair.differences.join("; ") }));
  const links = [...apart, ...shown.links];
  const fastest = Math.max(1, ...shown.links.map((link) => link.bytes_per_s));
  links.sort((a, b) => Boolean(b.detail) - Boolean(a.detail) || Boolean(b.bytes_per_s) - Boolean(a.bytes_per_s));
  show($("links"), fewLinks(links).map((link) => linkRow(link, fastest)));
}

export function setHealth(text, tone) {
  say($("health"), text);
  $("health").className = `pill ${tone}`;
}

export function drawCluster(state) {
  shown = state;
  const ready = state.workers.filter((worker) => worker.state === "ready").length;
  const hosts = state.hosts.filter((host) => host.state === "ready").length;
  const tone = !(ready + hosts) ? "bad" : ready + hosts < state.workers.length + state.hosts.length ? "warn" : "good";
  const members = [
    (state.workers.length || !state.hosts.length) && `${ready} of ${plural(state.workers.length, "worker")}`,
    state.hosts.length && `${hosts} of ${plural(state.hosts.length, "host")}`,
  ];
  setHealth(`${members.filter(Boolean).join(", ")} ready`, tone);
  const models = state.models.length > 3 ? [plural(state.models.length, "model")] : state.models;
  say($("about"), [...models, `up ${duration(Math.round(state.uptime_s) * 1000)}`].join(" · "));
  drawTiles(state);
  show($("workers"), state.workers.map(workerCard));
  drawLinks();
}
