// The effects of a turn or a plan beyond single files: git's refs, units such as databases, and refused
// changes.

import { h } from "./dom.js";
import { number, plural, shownPath, visible, writers } from "./format.js";
import { badge, notice, problems } from "./widgets.js";

const SHORT_ID = 7;

function gitEvent({ repository, kind, text, commits, added, dropped, command }) {
  const commit = ({ id, subject, dropped: isDropped }) =>
    h(
      "li",
      {},
      h(`span.letter.${isDropped ? "deleted" : "added"}`, {}, isDropped ? "−" : "+"),
      h("code", {}, id.slice(0, SHORT_ID)),
      visible(subject),
    );
  const unlisted = (added ?? 0) + (dropped ?? 0) - commits.length;
  return h(
    "div",
    {},
    h(
      "p.scope",
      {},
      repository !== ".git" && h("code", {}, shownPath(repository)),
      visible(text),
      ["stays", "rescued"].includes(kind) && badge(kind, "warn"),
    ),
    commits.length > 0 &&
      h("ul.commits", {}, commits.map(commit), unlisted > 0 && h("li.muted", {}, `and ${unlisted} more`)),
    command && h("code", {}, visible(command)),
  );
}

export const gitEvents = (events = []) =>
  events.length > 0 && h("section.effects", { ariaLabel: "Git" }, h("h2", {}, "Git"), events.map(gitEvent));

function unit({ title, path, paths, goes_back: goesBack, holders }) {
  const users = holders.map(({ pid, command }) => `${visible(command)} (${pid})`).join(", ");
  return h(
    "p.scope",
    { title: paths.map(shownPath).join("\n") },
    title,
    h("code", {}, shownPath(path)),
    goesBack ? badge("goes back whole", "good") : badge("stays whole", "warn"),
    users && `open in ${users}`,
  );
}

export const units = (found = []) =>
  found.length > 0 && h("section.effects", { ariaLabel: "Units" }, h("h2", {}, "Units"), found.map(unit));

export function meanwhile(entries = []) {
  const entry = ({ program, paths, total, command }) =>
    h(
      "div",
      {},
      h(
        "p.scope",
        {},
        `${writers({ programs: program ? [program] : [] })}:`,
        paths.map((path) => h("code", {}, shownPath(path))),
        total > paths.length && `and ${number(total - paths.length)} more`,
      ),
      h("p.scope", {}, "To take this back:", h("code", {}, visible(command))),
    );
  const heading = "Other processes changed files while this ran. Undoing it leaves them.";
  return entries.length > 0 && notice("warn", heading, entries.map(entry));
}

export function refusals(refused = []) {
  const line = ({ path, operation, count }) => ({
    path,
    reason: count > 1 ? `${operation}, ${plural(count, "time")}` : operation,
  });
  return (
    refused.length > 0 && notice("info", "Refused, as these paths are protected", problems(refused.map(line)))
  );
}
