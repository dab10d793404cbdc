// The dialog that makes a git commit of just what is on show.

import { call } from "./api.js";
import { fill, h } from "./dom.js";
import { plural, visible } from "./format.js";
import { announceChange } from "./route.js";
import { button, failure, notice, openDialog, problems } from "./widgets.js";

export function openCommit(name, params, { label, masked }) {
  const { body, footer, close } = openDialog(`Commit ${name}`);
  const message = h("textarea", { rows: 4, value: masked ? "" : label, ariaLabel: "Commit message" });
  const what = params.paths.length ? `the ${plural(params.paths.length, "ticked path")}` : "these changes";
  const text = `Commits only ${what}, without ignored files. Later edits and what is staged stay as they are.`;
  const trouble = h("div");
  const confirm = button("Commit", commit, { style: "primary" });

  async function commit() {
    confirm.disabled = true;
    try {
      const made = await call("commit", { ...params, message: message.value.trim() || null });
      fill(body, outcome(made));
      fill(footer, button("Close", close, { style: "primary" })).firstChild.focus();
    } catch (error) {
      fill(trouble, failure(error));
      confirm.disabled = false;
    }
    announceChange();
  }

  fill(body, h("p.muted", {}, text), message, trouble);
  fill(footer, button("Cancel", close), confirm);
  message.focus();
}

function outcome({ commit, branch, paths, conflicts, left_out: leftOut }) {
  const heading = commit && `Committed ${commit.slice(0, 7)}${branch ? ` on ${visible(branch)}` : ""}`;
  const nothing = h("p", {}, "Git has these changes already, or ignores them.");
  return [
    commit && notice("good", heading, problems(paths.map((path) => ({ path })))),
    conflicts.length > 0 &&
      notice("bad", "Nothing was committed: this does not apply to HEAD", problems(conflicts)),
    !commit && !conflicts.length && notice("info", "Nothing to commit", nothing),
    leftOut.length > 0 && notice("info", "Left out", problems(leftOut)),
  ];
}
