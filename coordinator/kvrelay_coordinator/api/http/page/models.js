// The models and the hosts that load them. A cluster of one model and no host needs neither.

import { $, count, el, placed, plural, shortener, show, size } from "./dom.js";

const ORDER = ["loading", "loaded", "failed", "unloaded"];
const TONES = { loaded: "good", ready: "good", loading: "warn", draining: "warn", unloaded: "muted" };

let shown;

const pill = (state) => el(`span.pill.${TONES[state] ?? "bad"}`, state);
const stateOf = (model) => (model.failure && model.status === "unloaded" ? "failed" : model.status);

function gauge(model) {
  const meter = (bar, share, words) => [el("span.meter", placed(el(bar), 0, share)), el("span.amount", words)];
  if (model.status === "loading") return meter("i.transfer", model.load_progress, `${count(100 * model.load_progress)}% loaded`);
  if (!model.cells) return [];
  const share = model.cells_used / model.cells;
  return meter("i.decode", share, `${count(100 * share)}% of pool`);
}

function modelRow(model) {
  const work = [
    model.workers && plural(model.workers, "worker"),
    model.running && `${count(model.running)} running`,
    model.queued && `${count(model.queued)} queued`,
  ];
  const about = [model.size_bytes && size(model.size_bytes), model.aliases.join(", ")];
  return el(
    "div.model",
    el("span", el("strong", model.name), " ", el("small.muted", about.filter(Boolean).join(" · "))),
    el("span", pill(stateOf(model))),
    el("span.muted", work.filter(Boolean).join(", ")),
    el("span.gauge", gauge(model)),
    model.failure && el("small.bad", model.failure),
  );
}

function hostRow(host) {
  const names = host.models.map(({ name, state }) => (state === "loaded" ? name : `${name} (${state})`));
  const holds = host.detail || `${names.join(", ") || "empty"} · holds up to ${count(host.models_max)}`;
  return el("div.link", el("strong", host.id), pill(host.state), el("small.muted", holds));
}

const fewModels = shortener($("more-models"), 8, () => drawModels(shown));

export function drawModels(state) {
  shown = state;
  const { model_list: models, hosts } = state;
  $("hosts-card").hidden = !hosts.length;
  $("models-card").hidden = !hosts.length && models.length < 2;
  $("models-card").classList.toggle("wide", !hosts.length);
  const sorted = models.toSorted((a, b) => ORDER.indexOf(stateOf(a)) - ORDER.indexOf(stateOf(b)));
  show($("models"), fewModels(sorted).map(modelRow));
  show($("hosts"), hosts.map(hostRow));
}
