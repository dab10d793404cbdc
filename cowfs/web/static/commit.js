// The dialog that makes a git commit of just the changes that are displayed.

import { call, isAnswerLost } from "./api.js";
import { fill, h } from "./dom.js";
import { plural, visible } from "./format.js";
import { announceChange } from "./route.js";
import { button, failure, load, notice, openDialog, problems, prose } from "./widgets.js";

const SCOPE =
  "Ignored, secret and undone files are left out. Your hooks run. Later edits and what is staged stay as they are.";

function commitFailure(error) {
  const text = "The answer was lost. `git log` shows whether it was.";
  return [
    isAnswerLost(error) && notice("warn", "The commit may have been made", h("p", {}, prose(text))),
    failure(error),
  ];
}

export function openCommit(name, params, { label, masked }) {
  const { body, footer, close } = openDialog(`Commit ${name}`);
  const message = h("textarea", { rows: 4, value: masked ? "" : label, ariaLabel: "Commit message" });
  const files = h("div.notices");
  const trouble = h("div.notices");
  const confirm = button("Commit", commit, { style: "primary", disabled: true });
  let listed = null;

  // Returns whether the list is the one that was already displayed.
  async function listFiles() {
    const plan = await call("commit", { ...params, message: null, dry_run: true });
    fill(files, outcome(plan, true));
    return listed === (listed = JSON.stringify(plan.paths));
  }

  async function commit() {
    confirm.disabled = true;
    try {
      if (await listFiles()) await send();
      else fill(trouble, notice("warn", "The list of files has changed. Check it, and press Commit again."));
    } catch (error) {
      trouble.querySelector("[role=alert]")?.remove();
      trouble.append(failure(error));
    }
    confirm.disabled = false;
  }

  async function send() {
    try {
      const made = await call("commit", { ...params, message: message.value.trim() || null });
      fill(body, outcome(made, false));
      fill(footer, button("Close", close, { style: "primary" })).firstChild.focus();
    } catch (error) {
      fill(trouble, commitFailure(error));
    }
    announceChange();
  }

  fill(body, files, h("p.muted", {}, SCOPE), message, trouble);
  fill(footer, button("Cancel", close), confirm);
  message.focus();
  load(files, async () => {
    await listFiles();
    confirm.disabled = false;
    return [...files.children];
  });
}

const WHY_NOT = {
  head: "this does not apply to HEAD",
  index: "this conflicts with what is staged",
  programs: "an agent changed what git runs. Undo that, or use cowfs commit --trust-hooks",
};

function outcome({ commit, branch, paths, conflicts, cause, left_out, passed_over }, isPlan) {
  const leftOut = [...left_out, ...passed_over];
  const heading = commit && `Committed ${commit.slice(0, 7)}${branch ? ` on ${visible(branch)}` : ""}`;
  const nothing = h("p", {}, "These changes are in git already, or are ignored, undone or left out.");
  const list = problems(paths.map((path) => ({ path })));
  const refusal = isPlan ? "This cannot be committed" : "Nothing was committed";
  return [
    commit && notice("good", heading, list),
    isPlan && paths.length > 0 && notice("info", `This commits ${plural(paths.length, "file")}`, list),
    conflicts.length > 0 && notice("bad", `${refusal}: ${WHY_NOT[cause]}`, problems(conflicts)),
    !commit && !paths.length && !conflicts.length && notice("info", "Nothing to commit", nothing),
    leftOut.length > 0 && notice("info", "Left out", problems(leftOut)),
  ];
}
