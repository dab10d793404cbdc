// /undo quarantine, /undo bring and /undo purge.
import { Refusal, plural, printable } from "./text.js";
import { Workspace } from "./workspace.js";

const MAX_ENTRIES = 50;
const IDS_PER_REQUEST = 10_000;
const BRING_FLAGS = ["--merge", "--skip-conflicts", "--force"];

/** For each conversation, the newest restore that its question "This would erase…" covered. */
const asked = new Map();

/** A session's name as one word of a command. */
const wordFor = (session) => encodeURIComponent(session.toWellFormed()) || "unmarked";
const numberOf = (restore) => Number(restore.slice(1));
const newestRestore = (entries) =>
  `r${entries.reduce((most, { restore }) => Math.max(most, numberOf(restore)), 0)}`;

/** Takes `--name VALUE` out of `words`. */
function takeOption(words, name, form) {
  const at = words.indexOf(name);
  if (at < 0) return undefined;
  const [, value = ""] = words.splice(at, 2);
  if (!form.test(value)) throw new Refusal(`${name} cannot take "${value}"`, "leave it out");
  return value;
}

/** The quarantine by session, each with its first entries. The newest come first. */
export async function quarantineOf(workspace, limit = MAX_ENTRIES) {
  const { sessions } = await workspace.call("quarantine.list", { limit: 1 });
  const groups = [];
  for (const session of Object.keys(sessions)) {
    const { entries, total } = await workspace.call("quarantine.list", { session, limit });
    groups.push({ session, word: wordFor(session), total, entries, through: newestRestore(entries) });
  }
  return groups;
}

export async function list({ cwd, session, name }) {
  const groups = await quarantineOf(await Workspace.holding(cwd));
  const lines = groups.flatMap(({ word, total, entries, ...group }) => [
    `${word}${group.session === session ? " (this conversation)" : ""}: ${plural(total, "path")}`,
    ...entries.map(({ id, path }) => `  ${id}  ${printable(path)}`),
    ...(total > entries.length ? [`  and ${total - entries.length} more`] : []),
  ]);
  const next = `\`${name} bring ID\` brings one back; \`${name} purge\` erases them.`;
  return groups.length ? [...lines, next].join("\n") : "The quarantine is empty.";
}

/** Flags such as `--skip-conflicts`, as the parameters of a method. */
export const paramsOf = (flags) =>
  Object.fromEntries(flags.map((flag) => [flag.slice(2).replaceAll("-", "_"), true]));

export async function bring({ cwd, name }, words) {
  const expect = takeOption(words, "--expect", /^\w+$/);
  const flags = words.filter((word) => BRING_FLAGS.includes(word));
  const [id, ...extra] = words.filter((word) => !flags.includes(word));
  if (!id || extra.length > 0)
    throw new Refusal("bring takes the id of one entry", `\`${name} quarantine\` lists them`);
  const workspace = await Workspace.holding(cwd);
  const report = await workspace.call("quarantine.restore", { id, expect, ...paramsOf(flags) });
  const [problem] = [...report.conflicts, ...report.failures];
  if (problem) {
    const hint = report.conflicts.length ? "add --force to overwrite it, into quarantine" : "";
    throw new Refusal(`${problem.path} was not brought back: ${problem.reason}`, hint);
  }
  if (!report.ref) return "It is already as it was; nothing was changed.";
  const paths = report.changes.map(({ path }) => printable(path)).join(", ");
  return `Brought back ${paths}.\n\`${name} ${report.ref}\` reverses this.`;
}

async function erase(workspace, entries) {
  const replies = [];
  for (let start = 0; start < entries.length; start += IDS_PER_REQUEST) {
    const ids = entries.slice(start, start + IDS_PER_REQUEST).map(({ id }) => id);
    replies.push(await workspace.call("quarantine.purge", { ids }));
  }
  const erased = replies.reduce((sum, { purged }) => sum + purged, 0);
  const kept = replies.flatMap((reply) => reply.kept);
  const release = "`cowfs checkpoint --delete NAME` releases a checkpoint, and `cowfs discard NAME` a fork.";
  const owner = ({ checkpoint, fork }) => (fork ? `fork "${fork}"` : `checkpoint "${checkpoint}"`);
  const remarks = [
    ...kept.map((entry) => `Not erased: ${entry.path}, which the ${owner(entry)} needs.`),
    ...replies.flatMap(({ holders }) =>
      holders.map(({ path, reason }) => `The bytes of ${path} stay: ${reason}.`),
    ),
  ];
  return [
    erased ? `Erased ${plural(erased, "path")} from quarantine.` : "Nothing was erased.",
    ...remarks.slice(0, MAX_ENTRIES).map(printable),
    ...(remarks.length > MAX_ENTRIES ? [`and ${remarks.length - MAX_ENTRIES} more`] : []),
    ...(kept.length ? [release] : []),
  ];
}

/** Erases only what the person was shown: `--through` names the newest restore of that. */
export async function purge({ cwd, session, name }, words) {
  const given = takeOption(words, "--through", /^r\d+$/);
  const [word, ...extra] = words.filter((each) => each.toLowerCase() !== "--yes");
  if (extra.length > 0)
    throw new Refusal("purge takes one session, or `all`", `\`${name} quarantine\` lists them`);
  const workspace = await Workspace.holding(cwd);
  const isAll = word?.toLowerCase() === "all";
  const { sessions } = await workspace.call("quarantine.list", { limit: 1 });
  const owner = word ? (Object.keys(sessions).find((each) => wordFor(each) === word) ?? word) : session;
  const { entries } = await workspace.call("quarantine.list", isAll ? {} : { session: owner });
  if (entries.length === 0)
    return `Nothing of ${isAll ? "anyone" : printable(word ?? "this conversation")} is in quarantine.`;
  const question = JSON.stringify([session, isAll || owner]);
  if (!words.some((each) => each.toLowerCase() === "--yes")) {
    asked.set(question, newestRestore(entries));
    const confirm = [name, "purge", ...words, "--yes"].join(" ");
    return `This would erase ${plural(entries.length, "path")} for good, and redo could not bring them back.\n\`${confirm}\` does it.`;
  }
  const through = numberOf(given ?? asked.get(question) ?? newestRestore(entries));
  asked.delete(question);
  const seen = entries.filter(({ restore }) => numberOf(restore) <= through);
  const later = entries.length - seen.length;
  const kept = later ? [`Kept ${plural(later, "path")} that arrived after you looked.`] : [];
  return [...(await erase(workspace, seen)), ...kept].join("\n");
}
