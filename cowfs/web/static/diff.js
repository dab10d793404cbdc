// A file's hunks as a table, unified or side by side.

import { fill, h } from "./dom.js";
import { number, visibleText } from "./format.js";
import { followLayout, sideBySide, toggleLayout } from "./preferences.js";
import { button } from "./widgets.js";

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
function rowBuilders({ header, lines }) {
  const heading = () => [h("td.hunk", { colSpan: sideBySide() ? 4 : 3 }, header)];
  const split =
    ([old, now]) =>
    () => [numberCell(old, "old"), codeCell(old), numberCell(now, "new"), codeCell(now)];
  const unified = (line) => () => [numberCell(line, "old"), numberCell(line, "new"), codeCell(line)];
  return [heading, ...(sideBySide() ? paired(lines).map(split) : lines.map(unified))];
}

export function diffTable(hunks, search) {
  for (const line of search ? hunks.flatMap(({ lines }) => lines) : [])
    line.isFound =
      line.sign !== " " &&
      line.tokens
        .map(([text]) => text)
        .join("")
        .includes(search);
  const element = h("div");
  return followLayout(element, () => {
    const waiting = hunks.flatMap(rowBuilders);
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
    fill(element, h(`table.diff.${sideBySide() ? "split" : "unified"}`, {}, group, body), more);
    show(FIRST_ROWS);
  });
}

export function layoutButton() {
  const element = button("", toggleLayout, { key: "s" });
  return followLayout(element, () => fill(element, sideBySide() ? "Unified" : "Side by side"));
}
