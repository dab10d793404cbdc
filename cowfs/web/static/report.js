// The parts of a restore's report, both as a plan and as what was done.

import { layoutButton } from "./diff.js";
import { h } from "./dom.js";
import { gitEvents, meanwhile, units } from "./effects.js";
import { diffBody, fileCard } from "./file.js";
import { number, plural, refKind, shownPath, title, visible, writers } from "./format.js";
import { secretCover } from "./secrets.js";
import { badge, button, counts, gapsNotice, load, notice, pager, problems } from "./widgets.js";

export const PATHS_PER_PAGE = 25;
const FEW = 5;
const EFFECTS = {
  added: "comes back",
  modified: "goes back",
  deleted: "removed",
  renamed: "moved",
  metadata: "metadata",
};
const HEADINGS = { done: "Done", partial: "Done in part" };

// Adopting a fork brings nothing back, so its changes keep their plain names.
const effect = ({ action }, kind) => (action === "adopt" ? kind : EFFECTS[kind]);

function tally({ action, counts: { added, modified, deleted } }) {
  const goingBack = { "changed back": modified, "brought back": added, removed: deleted };
  const words = Object.entries(action === "adopt" ? { modified, added, deleted } : goingBack)
    .filter(([, count]) => count)
    .map(([verb, count]) => `${number(count)} ${verb}`);
  return words.join(", ") || "no paths changed";
}

function listed(targets, describe) {
  const item = (target) =>
    h("li", {}, h("strong.kind", {}, `${refKind(target.ref)} ${target.ref}`), " ", describe(target));
  const all = h("ul.targets", {}, targets.slice(FEW).map(item));
  const rest = h("details.listed", {}, h("summary", {}, `and ${number(targets.length - FEW)} more`), all);
  return [h("ul.targets", {}, targets.slice(0, FEW).map(item)), targets.length > FEW && rest];
}

// Changes that no agent made are listed first, because the person may not expect the restore to undo them.
export function targetList({ action, targets }) {
  const restores = targets.filter(({ ref }) => refKind(ref) === "restore");
  const isAgents = (target) => target.marked || target.started_by;
  const unmarked = targets.filter((target) => !isAgents(target) && !restores.includes(target));
  const turns = targets.filter((target) => isAgents(target) && !restores.includes(target));
  const files = (target) => [
    `${writers(target)} `,
    (target.paths ?? []).map((path) => [h("code", {}, shownPath(path)), " "]),
    target.paths_total > target.paths?.length &&
      `and ${number(target.paths_total - target.paths.length)} more`,
  ];
  const heading = `This ${action === "restore" ? "also " : ""}takes back changes made outside any turn`;
  return [
    unmarked.length > 0 && notice("warn", heading, listed(unmarked, files)),
    turns.length + restores.length > 0 &&
      h(
        "div",
        {},
        listed([...turns, ...restores], (target) => title({ id: target.ref, ...target })),
      ),
  ];
}

export function caveats(report) {
  const failed = `${plural(report.failures.length, "path")} ${report.dry_run ? "cannot" : "could not"} be restored`;
  return [
    gapsNotice(report),
    report.failures.length > 0 && notice("bad", failed, problems(report.failures)),
    report.left.length > 0 &&
      notice("warn", report.dry_run ? "This will stay changed" : "This stays changed", problems(report.left)),
    meanwhile(report.meanwhile),
    report.passed_over.length > 0 &&
      notice(
        "info",
        "Newer changes that stay",
        listed(report.passed_over, ({ reason }) => visible(reason)),
      ),
    gitEvents(report.git),
    units(report.units),
    report.notes.length > 0 && notice("info", "Notes", problems(report.notes)),
  ];
}

function quarantined({ quarantined: paths, quarantined_total: total }) {
  const summary = h("summary", {}, `${plural(total, "file")} will be kept in quarantine`);
  const entries = paths.map((path) => ({ path }));
  return total > 0 && h("details.kept", { open: total <= FEW }, summary, problems(entries, total));
}

const pathLine = (label, path, ...rest) => h("p.scope", {}, label, h("code", {}, path), rest);

const foldedLine = (tree) => pathLine(badge("folded"), `${shownPath(tree.path)}/`, counts(tree.counts));

// Lists every path of the plan. The diff alone would leave out directories.
function pathList(plan, pageAt) {
  const list = h("div.paths");
  const changeLine = ({ kind, type, path, from }) =>
    pathLine(
      badge(effect(plan, kind), kind),
      `${from ? `${shownPath(from)} → ` : ""}${shownPath(path)}${type === "directory" ? "/" : ""}`,
    );
  const turnTo = (page) =>
    load(list, async () => {
      const { changes } = page ? await pageAt(page * PATHS_PER_PAGE) : plan;
      return [pager(page, Math.ceil(plan.total / PATHS_PER_PAGE), turnTo), changes.map(changeLine)];
    });
  turnTo(0);
  return h(
    "details.listed",
    { open: !plan.files.length },
    h("summary", {}, `List the ${plural(plan.total, "path")}`),
    list,
  );
}

function diffs(page, offset, pageAt) {
  const card = (file, index) => {
    const reveal = async () =>
      diffBody(file, (await pageAt(offset + index, { secrets: true, limit: 1 })).files[0]);
    const body = h("div.file-body", {}, file.secret ? secretCover(reveal) : diffBody(file, file));
    return fileCard(file, effect(page, file.kind), { body });
  };
  const showMore = () => load(rest, async () => diffs(await pageAt(page.next), page.next, pageAt));
  const rest = h("div.cards", {}, button("Show more diffs", showMore));
  return [page.files.map(card), page.next ? rest : null];
}

export const planDetails = (plan, pageAt) => [
  h("div.actions", {}, h("strong", {}, `The plan: ${tally(plan)}`), h("span.grow"), layoutButton()),
  quarantined(plan),
  plan.total > 0 && pathList(plan, pageAt),
  plan.folded.map(foldedLine),
  diffs(plan, 0, pageAt),
];

export function outcome(report) {
  const kept = report.quarantined_total;
  return [
    notice(
      report.outcome === "done" ? "good" : "warn",
      report.ref ? `${HEADINGS[report.outcome]}: ${tally(report)}` : "Nothing was changed",
      kept > 0 && h("p", {}, `${plural(kept, "file")} kept in quarantine.`),
    ),
    report.conflicts.length > 0 && notice("info", "Skipped", problems(report.conflicts)),
    caveats(report),
  ];
}
