// The header and the alerts: which workspace this is, whether it is recorded, and what is wrong.

import { call } from "./api.js";
import { byId, fill, h } from "./dom.js";
import { knowPlaces, plural, shortened, size, visible } from "./format.js";
import { badge, button, failure, notice, openDialog, prose } from "./widgets.js";

const STATES = {
  mounted: ["recording", "good"],
  unmounted: ["not mounted", ""],
  dead: ["daemon died", "bad"],
};
const DEAD = "The cowfs daemon has died. Your files and history are kept; `cowfs mount` starts it again.";

let drawn = "";

async function chooseWorkspace(current) {
  const { body, footer, close } = openDialog("Workspaces");
  fill(footer, button("Close", close));
  const item = ({ path, state, store_size: used }) => {
    const query = new URLSearchParams(location.search);
    query.set("workspace", JSON.stringify(path));
    return h(
      "a.entry.session",
      { href: `?${query}`, ariaCurrent: path === current ? "true" : null },
      h("span.path", {}, shortened(path)),
      h("span.facts", {}, used > 0 && size(used), badge(...(STATES[state] ?? [state]))),
    );
  };
  const list = ({ workspaces }) => h("nav", {}, workspaces.map(item));
  fill(body, await call("workspaces").then(list, failure));
}

function explainBypassers(bypassers) {
  const { body, footer, close } = openDialog("Processes outside the mount");
  const line = ({ pid, command }) => h("li", {}, h("code", {}, visible(command)), ` process ${pid}`);
  const text =
    'These entered the directory before it was mounted, so whatever they change is not recorded. In a shell, `cd "$PWD"` enters the mount; restart any other program.';
  fill(body, h("p", {}, prose(text)), h("ul.problems", {}, bypassers.map(line)));
  fill(footer, button("Close", close));
}

export function drawStatus(status) {
  const { workspace, state, store_size: used, max_store_size: quota, warnings, bypassers } = status;
  knowPlaces(workspace, status.home);
  if (drawn === (drawn = JSON.stringify([workspace, state, used, quota, warnings, bypassers]))) return;
  document.title = `${visible(workspace.split("/").at(-1))} · cowfs`;
  const outside = `${plural(bypassers.length, "process", "processes")} outside`;
  fill(
    byId("workspace"),
    button(h("span.path", {}, shortened(workspace)), () => chooseWorkspace(workspace), {
      style: "quiet.switch",
      key: "w",
      title: "Switch workspace",
      "data-id": "switch",
    }),
    badge(...STATES[state]),
    bypassers.length > 0 && button(outside, () => explainBypassers(bypassers), { style: "badge.warn" }),
  );
  const meter = { max: quota, value: used, high: quota * 0.9, ariaLabel: "Store size against its quota" };
  fill(
    byId("store"),
    quota > 0 && h("meter", meter),
    `Store ${size(used)}`,
    quota > 0 && ` of ${size(quota)}`,
  );
  fill(
    byId("alerts"),
    [...warnings, ...(state === "dead" ? [DEAD] : [])].map((message) => notice("warn", prose(message))),
  );
}

export function drawFailure(error) {
  if (drawn !== (drawn = error.message)) fill(byId("alerts"), failure(error));
}
