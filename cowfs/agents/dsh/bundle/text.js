// Text for the person and for the model.
import { homedir } from "node:os";
import { resolve } from "node:path";

/** An expected failure, with the command to try next. */
export class Refusal extends Error {
  constructor(message, hint = "", code = "") {
    super(message);
    Object.assign(this, { hint, code });
  }
}

export const printable = (text) =>
  text.replace(
    /[\p{Cc}\p{Cs}\p{Bidi_Control}]/gu,
    (letter) => `\\u${letter.charCodeAt(0).toString(16).padStart(4, "0")}`,
  );

const PATH_FIELDS = new Set(["path", "from", "paths", "quarantined"]);

/** A result in which a further root's `../.bashrc` is spelled `~/.bashrc`. It is only to be shown. */
export const forPeople = (result, workspace) =>
  JSON.parse(JSON.stringify(result), (name, value) => {
    const spell = (path) => {
      if (typeof path !== "string" || path.split("/")[0] !== "..") return path;
      const absolute = resolve(workspace, path);
      return `${absolute}/`.startsWith(`${homedir()}/`) ? `~${absolute.slice(homedir().length)}` : absolute;
    };
    return !PATH_FIELDS.has(name) ? value : Array.isArray(value) ? value.map(spell) : spell(value);
  });

export const plural = (count, noun) => `${count.toLocaleString("en")} ${noun}${count === 1 ? "" : "s"}`;

export const describe = (error) =>
  [`error: ${error.message}`, ...(error.hint ? [`hint: ${error.hint}`] : [])].map(printable).join("\n");

export function excerpt(text, length) {
  const line = text.trim().replace(/\s+/g, " ");
  return (line.length > length ? `${line.slice(0, length - 1)}…` : line).toWellFormed();
}

export const textOf = (message) =>
  message.content.flatMap((block) => (block.type === "text" ? [block.text] : [])).join("");

/** Whether a restore is incomplete only because of conflicts that the person chose to skip. */
export const leftOnlyByChoice = (report) =>
  report?.outcome === "partial" &&
  report.conflicts.length > 0 &&
  report.failures.length + report.left.length === 0;

export const STALE = "Files were restored";

const warned = new Set();

/** Runs `work`, and turns its failure into one line on standard error, once. */
export async function contained(what, work) {
  try {
    return await work();
  } catch (error) {
    const line = printable(`cowfs: ${what}: ${error.message}${error.hint ? `; ${error.hint}` : ""}`);
    if (!warned.has(line)) console.error(line);
    warned.add(line);
  }
}
