// Asks the coordinator for its state once a second, and for a key when it is refused.

import { call, hasKey, setKey } from "./api.js";
import { drawCluster, setHealth } from "./cluster.js";
import { $, say } from "./dom.js";
import { drawModels } from "./models.js";
import { offerModels } from "./prompt.js";
import { drawRequests } from "./requests.js";

const EVERY_MS = 1000;
const PATIENCE_MS = 5000;

const main = document.querySelector("main");
let paused = false;

function setLocked(locked) {
  $("login").hidden = !locked;
  main.hidden = $("pause").hidden = $("about").hidden = locked;
  $("forget").hidden = locked || !hasKey();
}

function askForKey() {
  say($("login-note"), hasKey() ? "That key is wrong." : "This coordinator needs one. It is kept until this tab closes.");
  setKey("");
  setHealth("locked", "plain");
  setLocked(true);
  $("key").focus();
}

async function follow() {
  let state;
  try {
    if (!paused && !document.hidden) state = await (await call("live/state", AbortSignal.timeout(PATIENCE_MS))).json();
  } catch (error) {
    if (error.status === 401) return askForKey();
    main.classList.add("stale");
    setHealth("the coordinator does not answer", "bad");
  }
  setTimeout(follow, EVERY_MS);
  if (!state || paused) return;
  setLocked(false);
  main.classList.remove("stale");
  drawCluster(state);
  drawModels(state);
  drawRequests(state);
  offerModels(state.models);
}

$("login").addEventListener("submit", (event) => {
  event.preventDefault();
  setKey($("key").value.trim());
  $("key").value = "";
  $("login").hidden = true;
  follow();
});

$("forget").addEventListener("click", () => {
  setKey("");
  $("try").reset();
  location.reload();
});

$("pause").addEventListener("click", () => {
  paused = !paused;
  $("pause").setAttribute("aria-pressed", paused);
  if (paused) setHealth("paused", "plain");
});

follow();
