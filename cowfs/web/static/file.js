// The card of one changed path, in a review or in a plan.

import { diffTable } from "./diff.js";
import { h } from "./dom.js";
import { size, visible } from "./format.js";
import { badge } from "./widgets.js";

export function sizes({ old_size: before, new_size: after }) {
  return [before, after]
    .filter((bytes) => bytes !== undefined)
    .map(size)
    .join(" → ");
}

export const placeholder = (...content) => h("p.placeholder", {}, content);

export function fileCard(change, kindLabel, { lead, actions, body }) {
  const name = `${visible(change.path)}${change.type === "directory" ? "/" : ""}`;
  return h(
    "article.file",
    { tabIndex: -1, ariaLabel: name },
    h(
      "header",
      {},
      lead,
      h("span.path", {}, change.from && h("span.muted", {}, `${visible(change.from)} → `), name),
      badge(kindLabel, change.kind),
      change.type === "symlink" && badge("symbolic link"),
      change.type === "special" && badge("special file"),
      h("span.grow"),
      actions,
    ),
    body,
  );
}

export function diffBody(change, file) {
  const modes = file?.modes && placeholder(`Mode ${file.modes.join(" → ")}`);
  if (file?.hunks.length) return [modes, diffTable(file.hunks)];
  if (file?.binary) return [modes, placeholder(`Binary file, ${sizes(change)}`)];
  if (file?.omitted) return [modes, placeholder(`${sizes(change)}, not compared: ${visible(file.omitted)}`)];
  if (change.kind === "metadata") return modes || placeholder("Its mode, owner, times or attributes differ.");
  return modes || (sizes(change) && change.kind !== "renamed" && placeholder(sizes(change)));
}
