// Puts the views together and keeps them live.

import { call } from "./api.js";
import { byId, fill, h } from "./dom.js";
import { size, visible } from "./format.js";
import { onKey, showHelp } from "./keys.js";
import { openPlan } from "./plan.js";
import { toggleTheme } from "./preferences.js";
import { quarantineView } from "./quarantine.js";
import { checkpointView, reviewView } from "./review.js";
import { go, link, route } from "./route.js";
import { Timeline } from "./timeline.js";
import { badge, empty, failure, notice, prose } from "./widgets.js";

const RETRY_MILLISECONDS = 2000;
// The daemon also serves the agent's files, so a refresh is followed by a rest several times as long.
const REST_FACTOR = 4;
const LONGEST_REST_MILLISECONDS = 5000;
const STATES = {
  mounted: ["recording", "good"],
  unmounted: ["not mounted", ""],
  dead: ["daemon died", "bad"],
};

const timeline = new Timeline(show);
let view = null;
let statusDrawn = "";

function drawStatus(status) {
  const { workspace, state, store_size: used, max_store_size: quota, warnings, bypassers } = status;
  if (statusDrawn === (statusDrawn = JSON.stringify([workspace, state, used, quota, warnings, bypassers])))
    return;
  document.title = `${visible(workspace.split("/").at(-1))} · cowfs`;
  fill(
    byId("workspace"),
    h("span.path", { title: visible(workspace) }, visible(workspace)),
    badge(...STATES[state]),
  );
  const meter = h("meter", {
    max: quota,
    value: used,
    high: quota * 0.9,
    ariaLabel: "Store size against its quota",
  });
  fill(byId("store"), quota > 0 && meter, `Store ${size(used)}`, quota > 0 && ` of ${size(quota)}`);
  const bypassing = bypassers.map(({ pid, command }) => `${visible(command)} (${pid})`).join(", ");
  const messages = [
    ...warnings,
    state === "dead" &&
      "The cowfs daemon has died. Your files and history are kept; `cowfs mount` starts it again.",
    bypassing &&
      `Changes by these processes are not recorded, as they entered before the mount: ${bypassing}`,
  ];
  fill(
    byId("alerts"),
    messages.filter(Boolean).map((message) => notice("warn", prose(message))),
  );
}

function showNewest({ turns }) {
  const changedFiles = ({ counts }) => counts.added + counts.modified + counts.deleted > 0;
  const newest = turns.find((turn) => turn.marked && changedFiles(turn)) ?? turns[0];
  if (newest) return location.replace(link({ ref: newest.id }));
  const howToStart =
    "Run an agent with `cowfs run -- COMMAND`, or connect one with `cowfs install`. Its turns appear here.";
  fill(byId("main"), !timeline.filtered && empty("No turns yet", howToStart));
}

async function refreshView() {
  if (view?.refresh) return view.refresh();
  const history = await timeline.refresh();
  if (history && !view) showNewest(history.log);
  else if (history) view.compare?.(history.chosen);
}

function show() {
  const { ref, checkpoint, session, view: name } = route();
  const inQuarantine = name === "quarantine";
  if (inQuarantine) view = quarantineView(session);
  else if (checkpoint) view = checkpointView(checkpoint);
  else view = ref ? reviewView(ref, timeline.filter.path) : null;
  byId("to-history").ariaCurrent = inQuarantine ? null : "page";
  byId("to-quarantine").ariaCurrent = inQuarantine ? "page" : null;
  const side = view?.side ?? timeline.element;
  if (!side.isConnected) fill(byId("side"), side);
  fill(byId("main"), view?.element).scrollTop = 0;
  refreshView();
}

const pause = (milliseconds) => new Promise((resolve) => setTimeout(resolve, milliseconds));

async function stayLive() {
  for (let seen = 0, first = true; ; first = false) {
    while (document.hidden)
      await new Promise((resolve) => document.addEventListener("visibilitychange", resolve, { once: true }));
    try {
      const started = performance.now();
      drawStatus(await call("status"));
      if (!first) await refreshView();
      await pause(Math.min(REST_FACTOR * (performance.now() - started), LONGEST_REST_MILLISECONDS));
      ({ seen } = await call(`wait/${seen}`));
    } catch (error) {
      if (statusDrawn !== (statusDrawn = error.message)) fill(byId("alerts"), failure(error));
      await pause(RETRY_MILLISECONDS);
    }
  }
}

byId("to-history").onclick = () => go({});
byId("to-quarantine").onclick = () => go({ view: "quarantine" });
byId("undo-last").onclick = () =>
  openPlan("Undo the last turn", "undo", { session: timeline.filter.session || null });
byId("redo").onclick = () => openPlan("Redo", "redo", { session: timeline.filter.session || null });
byId("theme").onclick = toggleTheme;
byId("help").onclick = showHelp;
addEventListener("keydown", onKey);
addEventListener("hashchange", show);
addEventListener("workspacechange", show);
show();
stayLive();
