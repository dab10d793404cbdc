// The card of one changed path, in a review or in a plan.

import { diffTable } from "./diff.js";
import { h } from "./dom.js";
import { shownPath, size, visible } from "./format.js";
import { badge } from "./widgets.js";

function sizes({ old_size: before, new_size: after }) {
  return [before, after]
    .filter((bytes) => bytes !== undefined)
    .map(size)
    .join(" → ");
}

export const placeholder = (...content) => h("p.placeholder", {}, content);

export function fileCard(change, kindLabel, { lead, actions, body }) {
  const name = `${shownPath(change.path)}${change.type === "directory" ? "/" : ""}`;
  return h(
    "article.file",
    { tabIndex: -1, ariaLabel: name, "data-place": name },
    h(
      "header",
      {},
      lead,
      h("span.path", {}, change.from && h("span.muted", {}, `${shownPath(change.from)} → `), name),
      badge(kindLabel, change.kind),
      change.replaced && badge("replaced a file", "warn"),
      change.type === "symlink" && badge("symbolic link"),
      change.type === "special" && badge("special file"),
      change.undone && badge("undone"),
      h("span.file-actions", {}, actions),
    ),
    body,
  );
}

export function focusCard(card) {
  card.focus({ preventScroll: true });
  card.scrollIntoView({ block: "start" });
}

const TYPES = {
  file: "a file",
  directory: "a directory",
  symlink: "a symbolic link",
  special: "a special file",
};

// The modes of two types of file cannot be compared: a symbolic link's is always 777.
export function typeOrModeChange({
  old_type: was,
  new_type: newType,
  type,
  old_mode: before,
  new_mode: after,
}) {
  const now = newType ?? type;
  if (was && now && was !== now) return placeholder(`Replaced ${TYPES[was]} with ${TYPES[now]}`);
  return before && after && before !== after && placeholder(`Mode ${before} → ${after}`);
}

// `options` are those of `diffTable`.
export function diffBody(change, file, options) {
  const modes = typeOrModeChange(change);
  const shared = file?.shared && placeholder(badge("shared", "warn"), visible(file.shared));
  if (file?.hunks.length) return [modes, shared, diffTable(file.hunks, options)];
  if (file?.binary) return [modes, placeholder(`Binary file, ${sizes(change)}`)];
  if (file?.omitted) return [modes, placeholder(`${sizes(change)}, not compared: ${visible(file.omitted)}`)];
  if (change.kind === "metadata") return modes || placeholder("Its owner, times or attributes differ.");
  return modes || (sizes(change) && change.kind !== "renamed" && placeholder(sizes(change)));
}
