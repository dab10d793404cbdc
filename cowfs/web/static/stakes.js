// What a turn destroyed that git cannot bring back, and what it changed of git's own hooks and settings.

import { h } from "./dom.js";
import { number, plural, shownPath, visible } from "./format.js";
import { button, notice } from "./widgets.js";

const FILES_NAMED = 10;

const pathsOf = ({ only_copies: copies = [] }, kind) =>
  copies.filter((copy) => copy.kind === kind).map(({ path }) => path);

// The files whose cards come first, even from inside a folded tree.
export const pathsAtStake = (shown) =>
  [pathsOf(shown, "deleted"), shown.git_settings ?? [], pathsOf(shown, "overwritten")].flatMap((paths) =>
    paths.slice(0, FILES_NAMED),
  );

function sentence(text, paths, total) {
  const named = paths.slice(0, FILES_NAMED);
  return h(
    "p.scope",
    {},
    `${text}: `,
    named.map((path) => [h("code", {}, shownPath(path)), " "]),
    total > named.length && `and ${number(total - named.length)} more`,
  );
}

export function stakesNotice(shown, bringBack) {
  if (shown.undone) return null;
  const {
    only_copies_counts: totals = {},
    dropped_commits: dropped = [],
    git_settings: settings = [],
  } = shown;
  const files = (kind, verb, one, many) =>
    totals[kind] > 0 &&
    sentence(`${verb} ${plural(totals[kind], one, many)} not in git`, pathsOf(shown, kind), totals[kind]);
  const lines = [
    files("deleted", "Deleted", "file that is", "files that are"),
    files("overwritten", "Overwrote", "file whose contents were", "files whose contents were"),
    ...dropped.map(({ text }) => h("p", {}, `Dropped from git: ${visible(text)}`)),
    settings.length > 0 && sentence("Changed git's hooks or settings", settings, settings.length),
  ].filter(Boolean);
  const action =
    totals.deleted > 0 && button("Bring back what was deleted…", bringBack);
  return lines.length > 0 && notice("warn.stakes", "At stake", lines, action);
}
