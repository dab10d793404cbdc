// The dialog that makes a git commit of just the changes that are displayed.

import { call } from "./api.js";
import { fill, h } from "./dom.js";
import { plural, visible } from "./format.js";
import { announceChange } from "./route.js";
import { button, failure, notice, openDialog, problems } from "./widgets.js";

export function openCommit(name, params, { label, masked }) {
  const { body, footer, close } = openDialog(`Commit ${name}`);
  const message = h("textarea", { rows: 4, value: masked ? "" : label, ariaLabel: "Commit message" });
  const what = params.paths.length ? `the ${plural(params.paths.length, "ticked path")}` : "these changes";
  const text = `Commits only ${what}, without ignored, secret or undone files. Your hooks run. Later edits and what is staged stay as they are.`;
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

const WHY_NOT = {
  head: "this does not apply to HEAD",
  index: "this conflicts with what is staged",
  programs: "an agent changed what git runs. Undo that, or use cowfs commit --trust-hooks",
};

function outcome({ commit, branch, paths, conflicts, cause, left_out, passed_over }) {
  const leftOut = [...left_out, ...passed_over];
  const heading = commit && `Committed ${commit.slice(0, 7)}${branch ? ` on ${visible(branch)}` : ""}`;
  const nothing = h("p", {}, "These changes are in git already, or are ignored, undone or left out.");
  return [
    commit && notice("good", heading, problems(paths.map((path) => ({ path })))),
    conflicts.length > 0 && notice("bad", `Nothing was committed: ${WHY_NOT[cause]}`, problems(conflicts)),
    !commit && !conflicts.length && notice("info", "Nothing to commit", nothing),
    leftOut.length > 0 && notice("info", "Left out", problems(leftOut)),
  ];
}
