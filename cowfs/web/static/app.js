// Puts the views together and keeps them live.

import { call } from "./api.js";
import { byId, fill } from "./dom.js";
import { forksView } from "./forks.js";
import { onKey, showHelp } from "./keys.js";
import { Place } from "./place.js";
import { openPlan } from "./plan.js";
import { toggleTheme } from "./preferences.js";
import { quarantineView } from "./quarantine.js";
import { checkpointView, Review } from "./review.js";
import { address, go, link, route, subject, unpacked } from "./route.js";
import { toggleLabels } from "./secrets.js";
import { drawFailure, drawStatus } from "./status.js";
import { Timeline } from "./timeline.js";
import { FileHistory } from "./versions.js";
import { empty } from "./widgets.js";

const RETRY_MILLISECONDS = 2000;
// The daemon also serves the agent's files, so after each refresh the page pauses several times as long as
// the refresh took.
const REST_FACTOR = 4;
const LONGEST_REST_MILLISECONDS = 5000;
const NOT_ALL_SEARCHED = "The text was not found, but some files could not be searched.";
const HOW_TO_START =
  "Run an agent with `cowfs run -- COMMAND`, or connect one with `cowfs install`. Its turns appear here.";

const timeline = new Timeline();
const place = new Place(byId("main"));
let view = null;
let viewAddress = null;
let lastInHistory = {};

function showNewest({ turns, restores, unsearched }) {
  const changedFiles = ({ counts }) => counts.added + counts.modified + counts.deleted > 0;
  const newest = turns.find((turn) => turn.marked && changedFiles(turn)) ?? turns[0];
  const ref = newest?.id ?? restores[0]?.ref;
  if (ref || view) return location.replace(link({ ref }));
  fill(
    byId("main"),
    timeline.filtered
      ? empty("Nothing to show", unsearched?.length ? NOT_ALL_SEARCHED : "No turn matches the filter.")
      : empty("No turns yet", HOW_TO_START),
  );
}

async function refresh(happened) {
  if (view?.side) return view.refresh();
  const history = await timeline.refresh(happened);
  if (!history) return;
  if (!view || history.excluded) showNewest(history.log);
  else await view.refresh?.(happened || history.changed);
}

function viewOf(shown) {
  if (shown.view === "quarantine") return quarantineView(shown);
  if (shown.view === "forks") return forksView(shown);
  if (shown.checkpoint) return checkpointView(shown.checkpoint);
  if (shown.file) return new FileHistory(unpacked(shown.file), shown);
  return shown.ref ? new Review(shown, place) : null;
}

function show() {
  const { path, search } = route();
  // A path or a search also narrows the displayed files, until the reader picks others.
  const shown = { ...subject(), ...(!route().file && { path }), search };
  const tab = ["quarantine", "forks"].includes(shown.view) ? shown.view : "history";
  if (tab === "history") lastInHistory = subject();
  if (viewAddress !== (viewAddress = address(shown))) {
    // The link that led here is about to be removed, which would send the focus to the top of the page.
    if (byId("main").contains(document.activeElement)) byId("main").focus({ preventScroll: true });
    view = viewOf(shown);
    fill(byId("main"), view?.element);
    // All versions of a file share one scroll position.
    place.follow(address({ ...shown, at: undefined }), view?.element);
  }
  for (const name of ["history", "quarantine", "forks"])
    byId(`to-${name}`).ariaCurrent = name === tab ? "page" : null;
  const side = view?.side ?? timeline.element;
  if (!side.isConnected) fill(byId("side"), side);
  refresh(false);
}

const pause = (milliseconds) => new Promise((resolve) => setTimeout(resolve, milliseconds));

async function stayLive() {
  for (let seen = 0, refreshed = 0, first = true; ; first = false) {
    while (document.hidden && !first)
      await new Promise((resolve) => document.addEventListener("visibilitychange", resolve, { once: true }));
    try {
      const started = performance.now();
      // Displaying a path needs the workspace's location from the status, so the first view waits for it.
      await call("status")
        .then(drawStatus)
        .finally(() => first && show());
      if (!first) await refresh(refreshed !== (refreshed = seen));
      await pause(Math.min(REST_FACTOR * (performance.now() - started), LONGEST_REST_MILLISECONDS));
      ({ seen } = await call(`wait/${seen}`));
    } catch (error) {
      drawFailure(error);
      await pause(RETRY_MILLISECONDS);
    }
  }
}

const ofSession = () => ({ session: route().session ?? null });
byId("to-history").onclick = () => go(lastInHistory);
byId("to-quarantine").onclick = () => go({ view: "quarantine" });
byId("to-forks").onclick = () => go({ view: "forks" });
byId("undo-last").onclick = () => openPlan("Undo the last turn", "undo", ofSession());
byId("redo").onclick = () => openPlan("Redo", "redo", ofSession());
byId("secrets").onclick = toggleLabels;
byId("theme").onclick = toggleTheme;
byId("help").onclick = showHelp;
addEventListener("keydown", onKey);
addEventListener("hashchange", show);
addEventListener("workspacechange", () => refresh(true));
stayLive();
