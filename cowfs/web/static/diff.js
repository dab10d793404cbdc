// A file's hunks as a table, unified or side by side.

import { fill, h } from "./dom.js";
import { number, visibleText } from "./format.js";
import { followLayout, sideBySide, toggleLayout } from "./preferences.js";
import { badge, button } from "./widgets.js";

const FIRST_ROWS = 200;
const MORE_ROWS = 1000;
const TONES = { "+": "plus", "-": "minus", " ": "same", "\\": "remark" };

const token = ([text, style, changed]) =>
  style || changed ? h(`${changed ? "mark" : "span"}.${style}`, {}, visibleText(text)) : visibleText(text);

export const tokens = (parts) => parts.map(token);

const tone = (line) => (line ? TONES[line.sign] : "absent");
const numberCell = (line, side) => h(`td.line-number.${tone(line)}`, {}, line?.[side]);
const codeCell = (line) =>
  h(`td.code.${tone(line)}.${line?.isFound ? "found" : ""}`, {}, line && tokens(line.tokens));

function paired(lines) {
  const rows = [];
  let unpaired = 0;
  let previous = " ";
  for (const line of lines) {
    const sign = line.sign === "\\" ? previous : line.sign;
    if (sign === "-" && previous !== "-") unpaired = rows.length;
    if (sign === "-") rows.push([line, null]);
    else if (sign === "+" && unpaired < rows.length) rows[unpaired++][1] = line;
    else unpaired = rows.push([sign === "+" ? null : line, line]);
    previous = sign;
  }
  return rows;
}

// Each row is built only once it is shown.
function rowBuilders({ header, lines }, action) {
  const heading = () => [h("td.hunk", { colSpan: sideBySide() ? 4 : 3 }, h("div", {}, header, action()))];
  const split =
    ([old, now]) =>
    () => [numberCell(old, "old"), codeCell(old), numberCell(now, "new"), codeCell(now)];
  const unified = (line) => () => [numberCell(line, "old"), numberCell(line, "new"), codeCell(line)];
  return [heading, ...(sideBySide() ? paired(lines).map(split) : lines.map(unified))];
}

// Gives the `found` style to each occurrence of `search`, which may span several tokens.
function markFound(line, search) {
  const text = line.tokens.map(([part]) => part).join("");
  line.isFound = line.sign !== " " && text.includes(search);
  if (!line.isFound) return;
  const edges = [0];
  for (const between of text.split(search)) {
    edges.push(edges.at(-1) + between.length);
    edges.push(edges.at(-1) + search.length);
  }
  let start = 0;
  line.tokens = line.tokens.flatMap(([part, style, changed]) => {
    const cut = (edge) => Math.max(edge - start, 0);
    const pieces = edges.slice(1).map((end, index) => {
      const piece = part.slice(cut(edges[index]), cut(end));
      return index % 2 ? [piece, "match", true] : [piece, style, changed];
    });
    start += part.length;
    return pieces.filter(([piece]) => piece);
  });
}

export function fitLineNumbers(table, largest) {
  table.style.setProperty("--digits", `${largest}`.length);
  return table;
}

// `hunkAction` makes the control in a hunk's heading, given the hunk's number.
export function diffTable(hunks, { search, hunkAction } = {}) {
  const lines = hunks.flatMap((hunk) => hunk.lines);
  if (search) for (const line of lines) markFound(line, search);
  const largest = lines.reduce((most, line) => Math.max(most, line.old, line.new), 0);
  const firstFound = lines.findIndex((line) => line.isFound);
  const firstRows = FIRST_ROWS + (firstFound < 0 ? 0 : firstFound + hunks.length);
  const element = h("div");
  return followLayout(element, () => {
    const waiting = hunks.flatMap((hunk, index) =>
      rowBuilders(hunk, () => (hunk.undone ? badge("undone") : hunkAction?.(index + 1))),
    );
    const body = h("tbody");
    const more = button("", () => show(MORE_ROWS), { style: "more" });
    function show(count) {
      body.append(...waiting.splice(0, count).map((cells) => h("tr", {}, cells())));
      more.textContent = `Show more (${number(waiting.length)} lines left)`;
      more.hidden = !waiting.length;
    }
    const columns = sideBySide() ? ["narrow", "", "narrow", ""] : ["narrow", "narrow", ""];
    const group = h(
      "colgroup",
      {},
      columns.map((width) => h(`col.${width}`)),
    );
    const table = h(`table.diff.${sideBySide() ? "split" : "unified"}`, {}, group, body);
    fill(element, fitLineNumbers(table, largest), more);
    show(firstRows);
  });
}

export function layoutButton() {
  const element = button("", toggleLayout, { key: "s" });
  return followLayout(element, () => fill(element, sideBySide() ? "Unified" : "Side by side"));
}
