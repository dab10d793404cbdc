// The dialog that shows a restore's real plan, and then applies that plan and no other.

import { call } from "./api.js";
import { layoutButton } from "./diff.js";
import { fill, h } from "./dom.js";
import { diffBody, fileCard } from "./file.js";
import { number, plural, refKind, visible } from "./format.js";
import { announceChange } from "./route.js";
import { secretCover } from "./viewer.js";
import {
  button,
  counts,
  empty,
  failure,
  gapsNotice,
  loading,
  notice,
  openDialog,
  pager,
  problems,
} from "./widgets.js";

const FILES_PER_PAGE = 25;
const PROGRESS_MILLISECONDS = 200;
const EFFECTS = {
  added: "comes back",
  modified: "goes back",
  deleted: "removed",
  renamed: "moved",
  metadata: "metadata",
};
const CONFLICT_CHOICES = [
  ["stop", "Change nothing", ""],
  ["skip", "Skip", "Leave these as they are, and take back the rest."],
  ["force", "Overwrite", "What they hold now goes to quarantine."],
];

function tally({ counts: { added, modified, deleted } }) {
  const parts = [
    [modified, "changed back"],
    [added, "brought back"],
    [deleted, "removed"],
  ];
  const words = parts.filter(([count]) => count).map(([count, effect]) => `${number(count)} ${effect}`);
  return words.join(", ") || "no paths changed";
}

function targetList(targets) {
  const first = targets.slice(0, 5);
  return h(
    "ul.targets",
    {},
    first.map(({ ref, label }) =>
      h("li", {}, h("strong.kind", {}, `${refKind(ref)} ${visible(ref)}`), " ", visible(label)),
    ),
    targets.length > first.length && h("li", {}, `and ${number(targets.length - first.length)} more`),
  );
}

function caveats(report, failed) {
  return [
    gapsNotice(report),
    report.failures.length > 0 &&
      notice("bad", `${plural(report.failures.length, "path")} ${failed}`, problems(report.failures)),
    report.notes.length > 0 && notice("info", "Notes", problems(report.notes)),
  ];
}

function quarantined({ quarantined: paths, quarantined_total: total }) {
  if (!total) return null;
  const summary = h("summary", {}, `${plural(total, "file")} will be kept in quarantine`);
  return h(
    "details.kept",
    { open: total <= 5 },
    summary,
    problems(
      paths.map((path) => ({ path })),
      total,
    ),
  );
}

class PlanDialog {
  choice = { merge: false, otherwise: "stop" };
  secrets = false;
  page = 0;
  hadConflicts = false;
  newestPreview = 0;

  constructor(heading, method, params) {
    Object.assign(this, { method, params, dialog: openDialog(heading, "wide") });
    fill(this.dialog.body, loading("Working out the plan…"));
  }

  request() {
    const { merge, otherwise } = this.choice;
    const resolution = { merge, skip_conflicts: otherwise === "skip", force: otherwise === "force" };
    return { ...this.params, ...resolution, fold: true, limit: FILES_PER_PAGE };
  }

  offer(text, ...buttons) {
    fill(this.dialog.footer, h("span.grow.muted", {}, text), buttons);
  }

  async preview(warning = null) {
    const mine = ++this.newestPreview;
    const cancel = button("Cancel", this.dialog.close);
    this.offer("Working out the plan…", cancel);
    const request = this.request();
    try {
      const view = { secrets: this.secrets, offset: this.page * FILES_PER_PAGE };
      const plan = await call(`plan/${this.method}`, { ...request, ...view });
      if (mine !== this.newestPreview) return;
      const blocked = plan.conflicts.length > 0 && this.choice.otherwise === "stop";
      const ready = !blocked && plan.outcome !== "nothing";
      const properties = { style: "primary", key: "A", disabled: !ready };
      fill(this.dialog.body, warning, this.describe(plan));
      this.offer(
        blocked
          ? "Choose what to do about the conflicts."
          : "Nothing has changed yet. Redo can take this back.",
        cancel,
        button("Apply", () => this.apply(request, plan.plan), properties),
      );
    } catch (error) {
      if (mine !== this.newestPreview) return;
      fill(this.dialog.body, failure(error));
      this.offer(
        "Nothing was changed.",
        cancel,
        button("Try again", () => this.preview()),
      );
    }
  }

  describe(plan) {
    this.hadConflicts ||= plan.conflicts.length > 0;
    if (plan.outcome === "nothing" && !this.hadConflicts) {
      return [
        empty("Nothing to take back", "This would change no files."),
        caveats(plan, "cannot be restored"),
      ];
    }
    const files = new Map(plan.files.map((file) => [file.path, file]));
    const turnTo = (page) => Object.assign(this, { page }).preview();
    return [
      targetList(plan.targets),
      this.hadConflicts && this.conflicts(plan),
      caveats(plan, "cannot be restored"),
      h("div.actions", {}, h("strong", {}, `The plan: ${tally(plan)}`), h("span.grow"), layoutButton()),
      quarantined(plan),
      plan.folded.map((tree) =>
        h("p.scope", {}, h("code", {}, `${visible(tree.path)}/`), counts(tree.counts)),
      ),
      pager(this.page, Math.ceil(plan.total / FILES_PER_PAGE), turnTo, plural(plan.total, "path")),
      plan.changes.map((change) => this.card(change, files.get(change.path))),
    ];
  }

  card(change, file) {
    const reveal = () => Object.assign(this, { secrets: true }).preview();
    const body = change.secret && !this.secrets ? secretCover(reveal) : diffBody(change, file);
    return fileCard(change, EFFECTS[change.kind], { body: h("div.file-body", {}, body) });
  }

  conflicts(plan) {
    const choose = (choice) => {
      Object.assign(this.choice, choice);
      this.page = 0;
      this.preview();
    };
    const option = (input, label, effect) =>
      h("label", {}, h("input", input), h("b", {}, label), h("span.muted", {}, effect));
    const { merge, otherwise } = this.choice;
    const mergeBox = {
      type: "checkbox",
      "data-id": "merge",
      checked: merge,
      onchange: () => choose({ merge: !merge }),
    };
    const radio = (value) => ({
      type: "radio",
      name: "otherwise",
      "data-id": value,
      checked: otherwise === value,
      onchange: () => choose({ otherwise: value }),
    });
    const count = plan.conflicts.length;
    return notice(
      count ? "warn" : "info",
      count ? `${plural(count, "conflict")} with later changes` : "No conflicts are left",
      problems(plan.conflicts),
      h(
        "fieldset",
        { ariaLabel: "Conflicts" },
        option(mergeBox, "Merge", "Keep the later edits too, where they do not overlap."),
        merge && h("span.muted", {}, "Where that is not possible:"),
        CONFLICT_CHOICES.map(([value, label, effect]) => option(radio(value), label, effect)),
      ),
    );
  }

  async apply(request, plan) {
    const { element, body, close } = this.dialog;
    const bar = h("progress", { ariaLabel: "Restoring" });
    const caption = h("p.muted", { role: "status" }, "Restoring…");
    fill(body, h("div.empty", {}, bar, caption));
    this.offer("Closing this page does not stop the restore.");
    element.oncancel = (event) => event.preventDefault();
    const timer = setInterval(async () => {
      const { done, total } = await call(`progress/${plan}`).catch(() => ({}));
      if (!total) return;
      Object.assign(bar, { max: total, value: done });
      fill(caption, `Restoring… ${number(done)} of ${number(total)}`);
    }, PROGRESS_MILLISECONDS);
    try {
      const report = await call(`apply/${this.method}/${plan}`, request);
      if (report.outcome === "conflict") await this.replan();
      else this.report(report);
    } catch (error) {
      if (error.code === "plan_changed") return await this.replan();
      fill(body, failure(error));
      this.offer(
        "",
        button("Close", close),
        button("Show the plan again", () => this.preview()),
      );
    } finally {
      clearInterval(timer);
      element.oncancel = null;
      announceChange();
    }
  }

  replan() {
    this.page = 0;
    const text = h("p", {}, "Nothing was applied. This is the new plan.");
    return this.preview(notice("warn", "The workspace changed since the preview", text));
  }

  report(report) {
    const { body, footer, close } = this.dialog;
    const kept = report.quarantined_total;
    const heading = { done: "Done", partial: "Done in part", nothing: "Nothing was changed" }[report.outcome];
    const left = this.choice.otherwise === "skip" ? "left as is" : "overwritten";
    this.dialog.element.classList.remove("wide");
    fill(
      body,
      notice(
        report.outcome === "done" ? "good" : "warn",
        report.outcome === "nothing" ? heading : `${heading}: ${tally(report)}`,
        kept > 0 && h("p", {}, `${plural(kept, "file")} kept in quarantine.`),
      ),
      report.conflicts.length > 0 && notice("info", `Conflicts ${left}`, problems(report.conflicts)),
      caveats(report, "could not be restored"),
    );
    this.offer(report.ref && "Redo takes this back.", button("Close", close, { style: "primary" }));
    footer.lastChild.focus();
  }
}

export const openPlan = (heading, method, params) => new PlanDialog(heading, method, params).preview();
