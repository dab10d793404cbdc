// /undo. The daemon parses and words all of it, but for mounting and the quarantine.
import { Refusal, plural, printable } from "./text.js";
import { Workspace } from "./workspace.js";

const MAX_ENTRIES = 50;
const MORE_USAGE = [
  ["quarantine", "what undos have displaced, by session"],
  ["purge [SESSION|all]", "erase that for good, by default this conversation's"],
  ["mount", "start recording in this directory"],
];

/** A session's name as one word of a command. */
const wordFor = (session) => encodeURIComponent(session.toWellFormed()) || "unmarked";

/** The quarantine by session, each with its first entries. */
export async function quarantineOf(workspace) {
  const { sessions } = await workspace.call("quarantine.list", { limit: 1 });
  const groups = [];
  for (const session of Object.keys(sessions)) {
    const { entries, total } = await workspace.call("quarantine.list", { session, limit: MAX_ENTRIES });
    groups.push({ session, word: wordFor(session), total, entries });
  }
  return groups;
}

async function listQuarantine({ cwd, session, name }) {
  const groups = await quarantineOf(await Workspace.holding(cwd));
  const lines = groups.flatMap(({ word, total, entries, ...group }) => [
    `${word}${group.session === session ? " (this conversation)" : ""}: ${plural(total, "path")}`,
    ...entries.map(({ id, path }) => `  ${id}  ${printable(path)}`),
    ...(total > entries.length ? [`  and ${total - entries.length} more`] : []),
  ]);
  const next = `\`cowfs quarantine restore ID\` brings one back; \`${name} purge\` erases them.`;
  return groups.length ? [...lines, next].join("\n") : "The quarantine is empty.";
}

async function purge({ cwd, session, name }, words) {
  const [word, ...extra] = words.filter((each) => each.toLowerCase() !== "--yes");
  if (extra.length > 0)
    throw new Refusal("purge takes one session, or `all`", `\`${name} quarantine\` lists them`);
  const workspace = await Workspace.holding(cwd);
  const isAll = word?.toLowerCase() === "all";
  const { sessions } = await workspace.call("quarantine.list", { limit: 1 });
  const owner = word ? (Object.keys(sessions).find((each) => wordFor(each) === word) ?? word) : session;
  const chosen = isAll ? {} : { session: owner };
  const { total } = await workspace.call("quarantine.list", { ...chosen, limit: 1 });
  if (total === 0)
    return `Nothing of ${isAll ? "anyone" : printable(word ?? "this conversation")} is in quarantine.`;
  if (!words.some((each) => each.toLowerCase() === "--yes")) {
    const confirm = [name, "purge", ...words, "--yes"].join(" ");
    return `This would erase ${plural(total, "path")} for good, and redo could not bring them back.\n\`${confirm}\` does it.`;
  }
  const { purged, still_held: held } = await workspace.call("quarantine.purge", chosen);
  const remark = `A named checkpoint, or a turn that is not undone, still holds: ${printable(held.slice(0, MAX_ENTRIES).join(", "))}`;
  return [`Erased ${plural(purged, "path")} from quarantine.`, ...(held.length ? [remark] : [])].join("\n");
}

async function mount({ cwd }) {
  const workspace = await Workspace.mount(cwd);
  await workspace.enter();
  const { bypassers, warnings } = await workspace.call("status");
  return [
    `cowfs is recording changes in ${workspace.root}.`,
    ...bypassers.map(
      ({ pid, command }) =>
        `Process ${pid} (${command}) was here first, so its changes may go unrecorded until it is restarted.`,
    ),
    ...warnings,
  ]
    .map(printable)
    .join("\n");
}

const OWN_VERBS = new Map(Object.entries({ quarantine: listQuarantine, purge, mount }));

export async function undo(invocation) {
  const { cwd, session, line, name } = invocation;
  const [verb, ...words] = line.trim().split(/\s+/);
  const own = OWN_VERBS.get(verb.toLowerCase());
  if (own && own !== purge && words.length > 0)
    throw new Refusal(`${verb} takes nothing after it`, `\`${name} help\` lists what you can type`);
  if (own) return { kind: "success", text: await own(invocation, words) };
  const workspace = await Workspace.holding(cwd);
  const { text, is_error } = await workspace.call("command", { line, session, name, default: "undo" });
  if (verb.toLowerCase() !== "help") return { kind: is_error ? "error" : "success", text };
  // The shared help spells out the verb `undo`, which is implied here.
  const lines = text.replace(/^(\S+) undo (.{15})/gm, "$1 $2     ").split("\n");
  return {
    kind: "success",
    text: [...lines, ...MORE_USAGE.map(([form, meaning]) => `${name} ${form.padEnd(20)}${meaning}`)].join(
      "\n",
    ),
  };
}
