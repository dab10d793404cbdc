// Names, numbers and times, as people read them.

// Controls, bytes that are not UTF-8, and the marks that hide or reorder text.
const UNSEEN = /[\p{Cc}\p{Cs}\u061c\u200b\u200e\u200f\u2028-\u202e\u2066-\u2069\ufeff]/gu;
const NAMED = { "\n": "\\n", "\r": "\\r", "\t": "\\t" };

function escaped(character) {
  const code = character.codePointAt(0);
  if (code >= 0xdc80 && code <= 0xdcff) return `\\x${(code - 0xdc00).toString(16)}`;
  return NAMED[character] ?? `\\u${code.toString(16).padStart(4, "0")}`;
}

export const visible = (name) => name.replace(UNSEEN, escaped);

export const visibleText = (text) =>
  text.replace(UNSEEN, (found) => (found === "\r" ? "^M" : "\n\t".includes(found) ? found : escaped(found)));

export const number = (count) => count.toLocaleString("en");

export const plural = (count, one, many = `${one}s`) => `${number(count)} ${count === 1 ? one : many}`;

export function size(bytes) {
  const power = Math.min(4, Math.floor(Math.log2(bytes || 1) / 10));
  if (!power) return plural(bytes, "byte");
  return `${Number((bytes / 1024 ** power).toFixed(1))} ${" KMGT"[power]}iB`;
}

export function when(seconds) {
  const date = new Date(seconds * 1000);
  const today = date.toDateString() === new Date().toDateString();
  return date.toLocaleString([], { dateStyle: today ? undefined : "medium", timeStyle: "short" });
}

export const refKind = (ref) => (/^r\d/.test(ref) ? "restore" : `${ref}`.includes(".") ? "step" : "turn");

export function title(entry) {
  if (entry.label) return visibleText(entry.label);
  if (entry.marked === false) return "Edits outside any turn";
  return refKind(entry.id) === "step" ? "Changes with no command" : "Turn with no label";
}
