// The dialog that shows a restore's real plan, and then applies that plan and no other.

import { call } from "./api.js";
import { fill, h } from "./dom.js";
import { number, plural } from "./format.js";
import { caveats, outcome, PATHS_PER_PAGE, planDetails, targetList } from "./report.js";
import { announceChange, route } from "./route.js";
import { labels } from "./secrets.js";
import { button, empty, failure, loading, notice, openDialog, problems, prose } from "./widgets.js";

const PROGRESS_MILLISECONDS = 200;
// The errors that a restore gives before it has changed anything.
const REFUSALS = ["busy", "forbidden", "usage", "bad_request", "unknown_ref", "no_such_path", "dead_mount"];
const CONFLICT_CHOICES = [
  ["stop", "Change nothing", ""],
  ["skip_conflicts", "Skip", "Leave these as they are, and do the rest."],
  ["force", "Overwrite", "What they hold now goes to quarantine."],
];

// If only other processes changed files during the turn, it has nothing to undo, and no choice about
// conflicts helps.
const changedOnlyByOthers = (plan) =>
  plan.outcome === "conflict" && plan.meanwhile?.length > 0 && plan.ways_out?.length === 0 && !plan.total;

const refsOf = ({ targets }) => targets.map(({ ref }) => ref);

async function areAllUndone(refs) {
  for (const ref of refs)
    if (!(await call("show", { ref, limit: 0, only_copies: false })).undone) return false;
  return refs.length > 0;
}

// The header's Redo keeps to the session in the filter.
function howToRedo({ ref, action, session }) {
  if (!ref || action === "redo") return null;
  if (action === "adopt") return `Undoing turn ${ref} takes this back.`;
  const isFilteredOut = route().session && route().session !== session;
  return isFilteredOut
    ? "To take this back, clear the session filter and press Redo."
    : "Redo takes this back.";
}

class PlanDialog {
  merge = false;
  otherwise = "stop";
  evenIfBusy = false;
  // The plan that was applied without an answer, if there is one.
  mayHaveRun = null;
  hadConflicts = false;
  newestPreview = 0;

  constructor(heading, method, params, onApplied) {
    Object.assign(this, { method, params, onApplied, dialog: openDialog(heading, "wide") });
    fill(this.dialog.body, loading("Working out the plan…"));
  }

  offer(text, ...buttons) {
    fill(this.dialog.footer, h("span.grow.muted", {}, text), buttons);
  }

  choose(choices, warning) {
    return Object.assign(this, choices).preview(warning);
  }

  async preview(warning) {
    const mine = ++this.newestPreview;
    const cancel = button("Cancel", this.dialog.close);
    this.offer("Working out the plan…", cancel);
    const { params, merge, otherwise } = this;
    const resolution = {
      merge,
      skip_conflicts: otherwise === "skip_conflicts",
      force: otherwise === "force",
      even_if_busy: this.evenIfBusy,
    };
    const request = { ...params, ...resolution, ...labels(), fold: true, limit: PATHS_PER_PAGE };
    try {
      const plan = await this.remainingPlan(request);
      if (mine !== this.newestPreview) return;
      if (!plan) return this.finish(notice("good", "It is done", h("p", {}, "Nothing of it is left to do.")));
      const blocked = plan.outcome === "conflict" && !changedOnlyByOthers(plan);
      const properties = { style: "primary", key: "A", disabled: plan.outcome !== "planned" };
      fill(this.dialog.body, this.doubt(), warning, this.describe(plan, request));
      const apply = button("Apply", () => this.apply(request, plan), properties);
      this.offer(blocked ? "Choose what to do about the conflicts." : this.standing(plan), cancel, apply);
    } catch (error) {
      if (mine !== this.newestPreview) return;
      fill(this.dialog.body, this.doubt(), failure(error));
      this.offer(
        !this.mayHaveRun && "Nothing was changed.",
        cancel,
        button("Try again", () => this.preview()),
      );
    }
  }

  // Returns null if an Apply whose answer was lost has left nothing to do.
  async remainingPlan(request) {
    const lost = this.mayHaveRun;
    if (lost && lost.action !== "restore" && (await areAllUndone(refsOf(lost)))) return null;
    const plan = await call(`plan/${this.method}`, request);
    return lost && plan.outcome === "nothing" ? null : plan;
  }

  standing(plan) {
    if (!this.mayHaveRun) return "Nothing has changed yet.";
    const isAnother = this.method === "redo" && `${refsOf(plan)}` !== `${refsOf(this.mayHaveRun)}`;
    return isAnother ? "This redoes something other than what you applied." : "This is what is left to do.";
  }

  finish(content, remark) {
    const { element, body, footer, close } = this.dialog;
    element.classList.remove("wide");
    fill(body, content);
    this.offer(remark, button("Close", close, { style: "primary" }));
    footer.lastChild.focus();
    this.onApplied?.();
  }

  doubt() {
    const text =
      "The answer was lost after Apply. The restore may have gone on and finished; if the daemon stopped, it is taken back and must be repeated. The timeline, or `cowfs log`, says which.";
    return this.mayHaveRun && notice("warn", "Files may have changed", h("p", {}, prose(text)));
  }

  describe(plan, request) {
    if (changedOnlyByOthers(plan)) return caveats(plan);
    this.hadConflicts ||= plan.conflicts.length > 0;
    if (plan.outcome === "nothing" && !this.hadConflicts) {
      const heading = `Nothing to ${plan.action === "adopt" ? "adopt" : "take back"}`;
      return [empty(heading, "This would change no files."), caveats(plan)];
    }
    const pageAt = (offset, extra) =>
      call(`plan/${this.method}`, { ...request, ...extra, offset, expect: plan.plan }).catch((error) => {
        if (error.code === "plan_changed") this.replan();
        throw error;
      });
    return [
      targetList(plan),
      this.hadConflicts && this.conflicts(plan),
      caveats(plan),
      planDetails(plan, pageAt),
    ];
  }

  conflicts({ conflicts: left, ways_out: safe }) {
    const isOffered = (way) =>
      way === "stop" || way === this.otherwise || !left.length || !safe || safe.includes(way);
    const option = (input, label, effect) =>
      h("label", {}, h("input", input), h("b", {}, label), h("span.muted", {}, effect));
    const { merge, otherwise } = this;
    const mergeBox = {
      type: "checkbox",
      "data-id": "merge",
      checked: merge,
      onchange: ({ target }) => this.choose({ merge: target.checked }),
    };
    const radio = (value) => ({
      type: "radio",
      name: "otherwise",
      "data-id": value,
      checked: otherwise === value,
      onchange: () => this.choose({ otherwise: value }),
    });
    const keptIn = this.method === "adopt" ? "the history" : "quarantine";
    const settled =
      otherwise === "force"
        ? "Later changes will be overwritten, as the plan shows"
        : "No conflicts are left";
    return notice(
      left.length || otherwise === "force" ? "warn" : "info",
      left.length ? `${plural(left.length, "conflict")} with later changes` : settled,
      problems(left),
      h(
        "fieldset",
        { ariaLabel: "Conflicts" },
        (merge || isOffered("merge")) &&
          option(mergeBox, "Merge", "Keep the later edits too, where they do not overlap."),
        merge && h("span.muted", {}, "Where that is not possible:"),
        CONFLICT_CHOICES.filter(([way]) => isOffered(way)).map(([value, label, effect]) =>
          option(radio(value), label, effect.replace("quarantine", keptIn)),
        ),
      ),
    );
  }

  showProgress(plan) {
    const bar = h("progress", { ariaLabel: "Restoring" });
    const caption = h("p.muted", { role: "status" }, "Restoring…");
    fill(this.dialog.body, h("div.empty", {}, bar, caption));
    this.offer("Closing this page does not stop the restore.");
    return setInterval(async () => {
      const { done, total } = await call(`progress/${plan}`).catch(() => ({}));
      if (!total) return;
      Object.assign(bar, { max: total, value: done });
      fill(caption, `Restoring… ${number(done)} of ${number(total)}`);
    }, PROGRESS_MILLISECONDS);
  }

  async apply(request, plan) {
    const { element } = this.dialog;
    const timer = this.showProgress(plan.plan);
    element.oncancel = (event) => event.preventDefault();
    try {
      const report = await call(`apply/${this.method}/${plan.plan}`, request);
      this.finish(outcome(report), howToRedo(report));
    } catch (error) {
      if (error.code === "plan_changed") this.replan();
      else this.refused(error, plan);
    } finally {
      clearInterval(timer);
      element.oncancel = null;
      announceChange();
    }
  }

  refused(error, plan) {
    if (!REFUSALS.includes(error.code)) {
      this.mayHaveRun = plan;
      // Asked again, "the last turn" could be the one before.
      if (this.method === "undo" && !this.params.ref && !this.params.refs)
        this.params = { refs: refsOf(plan) };
    }
    const busy = error.code === "busy";
    const hint = busy ? "Stop the agent or wait for it, then show the plan again." : error.hint;
    const risk = h("p", {}, "It may write again afterwards.");
    const goAhead = () =>
      this.choose({ evenIfBusy: true }, notice("warn", "The agent is still at work", risk));
    fill(this.dialog.body, this.doubt(), failure({ message: error.message, hint }));
    this.offer(
      "",
      button("Close", this.dialog.close),
      busy && button("Go ahead anyway…", goAhead),
      button("Show the plan again", () => this.preview()),
    );
  }

  // A choice made for the old conflicts must not silently cover new ones.
  replan() {
    const text = h("p", {}, "Nothing was applied. This is the new plan.");
    const choices = { merge: false, otherwise: "stop", hadConflicts: false };
    this.choose(choices, notice("warn", "The workspace changed since the preview", text));
  }
}

export const openPlan = (heading, method, params, onApplied) =>
  new PlanDialog(heading, method, params, onApplied).preview();
