// The keyboard. Most keys press the visible control that names them in `data-key`.

import { fill, h } from "./dom.js";
import { focusCard } from "./file.js";
import { button, openDialog } from "./widgets.js";

const HELP = [
  ["j k", "Older or newer entry"],
  ["J K", "Older or newer page of the timeline"],
  ["n p", "Next or previous file"],
  ["] [", "Next or previous page, or version"],
  ["x", "Tick the file"],
  ["v", "Mark the file as reviewed"],
  ["g , .", "In a file's history: go to a line, or to the previous or next change"],
  ["u f", "Undo this turn or step, or the ticked files"],
  ["r", "Restore to here"],
  ["c", "Commit this turn or step"],
  ["U y", "Undo the last turn, or redo"],
  ["A", "Apply the displayed plan"],
  ["s", "Unified or side by side"],
  ["h q F", "History, quarantine or forks"],
  ["/ S", "Filter by path, or search the changed text"],
  ["w", "Switch workspace"],
  ["t", "Light or dark"],
  ["Esc", "Close a dialog, or leave a field"],
];

export function showHelp() {
  const { body, footer, close } = openDialog("Keys");
  const line = ([keys, effect]) => [
    h(
      "dt",
      {},
      keys.split(" ").map((key) => h("kbd", {}, key)),
    ),
    h("dd", {}, effect),
  ];
  fill(body, h("dl.keys", {}, HELP.map(line)));
  fill(footer, button("Close", close));
}

function neighbour(elements, current, step) {
  const all = [...elements];
  return all[current ? all.indexOf(current) + step : 0];
}

function moveEntry(scope, step) {
  const entry = neighbour(
    scope.querySelectorAll(".entry"),
    scope.querySelector(".entry[aria-current]"),
    step,
  );
  if (!entry) return;
  // The timeline is redrawn only after a request, and a held key must not wait for that.
  scope.querySelector(".entry[aria-current]")?.removeAttribute("aria-current");
  entry.ariaCurrent = "true";
  entry.focus();
  entry.click();
}

function moveFile(scope, step) {
  const card = neighbour(
    scope.querySelectorAll("article.file"),
    document.activeElement.closest(".file"),
    step,
  );
  if (card) focusCard(card);
}

const MOVES = {
  j: (scope) => moveEntry(scope, 1),
  k: (scope) => moveEntry(scope, -1),
  n: (scope) => moveFile(scope, 1),
  p: (scope) => moveFile(scope, -1),
  x: () => document.activeElement.closest(".file")?.querySelector("input")?.click(),
  v: () => document.activeElement.closest(".file")?.querySelector(".reviewed input")?.click(),
};

export function onKey(event) {
  if (event.ctrlKey || event.metaKey || event.altKey) return;
  if (event.target.matches("input[type=search], input[type=number], textarea")) {
    if (event.key !== "Escape" || event.target.closest("dialog")) return;
    // A browser would also empty a search field.
    event.preventDefault();
    return event.target.blur();
  }
  const scope = document.querySelector("dialog[open]") ?? document;
  const control = scope.querySelector(`[data-key="${CSS.escape(event.key)}"]`);
  if (Object.hasOwn(MOVES, event.key)) MOVES[event.key](scope);
  else if (control?.matches("input")) control.focus();
  // A held key must not apply the new plan that replaces a stale one.
  else if (control && !event.repeat) control.click();
  else return;
  event.preventDefault();
}
