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

const places = { workspace: "/", home: null };

export const knowPlaces = (workspace, home) => Object.assign(places, { workspace, home });

export const shortened = (absolute) =>
  visible(`${absolute}/`.startsWith(`${places.home}/`) ? `~${absolute.slice(places.home.length)}` : absolute);

// The service names a file of a further root "../lib/f". People know it as "~/lib/f".
export function shownPath(path) {
  const names = path.split("/");
  const ups = names.lastIndexOf("..") + 1;
  if (!ups) return visible(path);
  return shortened([...places.workspace.split("/").slice(0, -ups), ...names.slice(ups)].join("/") || "/");
}

export const typedPath = (text) => text.replace(/^~(?=\/|$)/, () => places.home);

export const shellWord = (text) =>
  visible(/^[\w.-]+$/.test(text) ? text : `'${text.replaceAll("'", "'\\''")}'`);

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

// This prefix and a session's name form a ref to all of the session's turns.
export const SESSION = "session:";

export function refKind(ref) {
  if (`${ref}`.startsWith(SESSION)) return "session";
  if (`${ref}`.includes("..")) return "range";
  return /^r\d/.test(ref) ? "restore" : `${ref}`.includes(".") ? "step" : "turn";
}

// The first and the last turn of "3..7".
export const rangeOf = (ref) =>
  refKind(ref) === "range" ? ref.split("..").map((end) => parseInt(end)) : null;

// Who made an unmarked turn.
export function writers({ programs = [], started_by: origin }) {
  const by = `by ${programs.map(visible).join(", ") || "an unknown program"}`;
  return origin ? `background work of turn ${origin}, ${by}` : by;
}

export function title(entry) {
  if (entry.label) return visibleText(entry.label);
  if (entry.marked === false) return "Edits outside any turn";
  return refKind(entry.id) === "step" ? "Changes with no command" : "Turn with no label";
}
