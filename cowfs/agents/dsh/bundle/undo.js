// The /undo command. The daemon parses it and writes the reply, except for mounting and the quarantine.
import { bring, list, purge } from "./quarantine.js";
import { Refusal, leftOnlyByChoice, printable } from "./text.js";
import { Workspace } from "./workspace.js";

const MORE_USAGE = [
  ["quarantine", "what undos have displaced, by session"],
  ["bring ID", "bring one entry of that back"],
  ["purge [SESSION|all]", "erase that for good, by default this conversation's"],
  ["mount", "start recording in this directory"],
];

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

const OWN_VERBS = new Map(Object.entries({ quarantine: list, bring, purge, mount }));

export async function undo(invocation) {
  const { cwd, session, line, name } = invocation;
  const [verb, ...words] = line.trim().split(/\s+/);
  const own = OWN_VERBS.get(verb.toLowerCase());
  if ([list, mount].includes(own) && words.length > 0)
    throw new Refusal(`${verb} takes nothing after it`, `\`${name} help\` lists what you can type`);
  if (own) return { kind: "success", text: await own(invocation, words) };
  const workspace = await Workspace.holding(cwd);
  const { text, is_error, report } = await workspace.call("command", {
    line,
    session,
    name,
    default: "undo",
  });
  // An undo that restored some files has taken place, and its text names what it left.
  const tookPlace = report?.ref && Object.values(report.counts).some(Boolean);
  if (verb.toLowerCase() !== "help")
    return { kind: is_error && !tookPlace && !leftOnlyByChoice(report) ? "error" : "success", text };
  // The shared help spells out the verb `undo`, which is implied here.
  const lines = text.replace(/^(\S+) undo (.{15})/gm, "$1 $2     ").split("\n");
  return {
    kind: "success",
    text: [...lines, ...MORE_USAGE.map(([form, meaning]) => `${name} ${form.padEnd(20)}${meaning}`)].join(
      "\n",
    ),
  };
}
