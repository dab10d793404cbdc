// /rewind: takes the conversation back to before a message, and the files with it.
import { recordOf } from "./history.js";
import { Refusal, STALE, excerpt, plural, printable } from "./text.js";
import { cut, eventsSince, notice, promptsOf } from "./transcript.js";
import { Workspace } from "./workspace.js";

const FLAGS = ["--merge", "--skip-conflicts", "--force", "--even-if-busy", "--keep-times"];
const USAGE = [
  ["", "list your messages"],
  ["N", "go back to before message N: the conversation and the files"],
  ["plan N", "show what that would do"],
  ["conversation N", "go back, but leave the files as they are"],
];
const NOTES = {
  restored: "The files that the removed messages changed were restored.",
  partly:
    "The files that the removed messages changed were restored only in part, so some differ from what is shown above.",
  kept: "The files were left as the removed messages changed them, so they may differ from what is shown above.",
};
const MAX_NAMED = 20;

const quoted = (prompt) => `"${printable(excerpt(prompt.text, 80))}"`;

function parse(line, name) {
  const request = { flags: [] };
  const words = line.split(/\s+/).filter(Boolean);
  for (let word; (word = words.shift()?.toLowerCase());) {
    if (["plan", "preview", "--dry-run"].includes(word)) request.plan = true;
    else if (word === "conversation") request.keepFiles = true;
    else if (["help", "--help"].includes(word)) request.help = true;
    else if (FLAGS.includes(word)) request.flags.push(word);
    else if (word === "--expect" && /^\w+$/.test(words[0] ?? "")) request.flags.push(word, words.shift());
    else if (/^#?\d+\.?$/.test(word) && request.number === undefined)
      request.number = Number(word.replace("#", ""));
    else if (word !== "list")
      throw new Refusal(`"${excerpt(word, 80)}" is no option of ${name}`, `\`${name} help\` lists them`);
  }
  return request;
}

function list(session, name) {
  const prompts = promptsOf(session);
  if (prompts.length === 0) return "There is no message to rewind to.";
  const reachable = prompts.filter((prompt) => !prompt.compacted);
  const compacted = prompts.length - reachable.length;
  return [
    ...(compacted
      ? [
          `Rewinding stops at the last compaction, which has summarised ${plural(compacted, "earlier message")}.`,
        ]
      : []),
    ...reachable.map(
      (prompt) => `${String(prompt.number).padStart(3)}  ${printable(excerpt(prompt.text, 100))}`,
    ),
    ...(reachable.length
      ? [`\`${name} N\` goes back to before message N; \`${name} plan N\` previews that.`]
      : []),
  ].join("\n");
}

/** Refuses a subagent's session, which has a log of its own but no turns to rewind. */
export function requireOwnConversation({ session }) {
  if (session.header.origin !== "subagent") return;
  throw new Refusal(
    "a subagent's work belongs to the turn that started it",
    "undo or rewind in that conversation",
  );
}

/** The message to go back to, if the conversation can be cut there now. */
export function targetOf({ agent, name, isWorking }, matches) {
  requireOwnConversation(agent);
  if (isWorking)
    throw new Refusal(
      "cannot rewind while the agent or one of its subagents is running",
      "stop it, or wait for it",
    );
  const prompts = promptsOf(agent.session);
  const prompt = prompts.find(matches);
  if (!prompt)
    throw new Refusal(
      `this conversation has no such message; it has ${prompts.length}`,
      `\`${name}\` lists them`,
    );
  if (prompt.compacted) {
    throw new Refusal(
      `rewinding stops at the last compaction, and message ${prompt.number} is before it`,
      `\`${name}\` lists the messages after it; \`cowfs undo\` still takes back the files`,
    );
  }
  return { ...prompt, removed: prompts.length - prompt.number + 1 };
}

/** Takes back, or with `--dry-run` previews, the turns and restores of a `recordOf` as one restore. */
export async function takeBack(workspace, { session, undoName }, record, flags) {
  const { turns, restores, unrecorded, underneath } = record;
  // A turn that one of these restores undid is named too, or taking back the restore would apply it again.
  const hasRestores = restores.some((restore) => !restore.undone);
  const refs = [
    ...(hasRestores ? restores.map((restore) => restore.ref) : []),
    ...turns.filter((turn) => hasRestores || !turn.undone).map((turn) => turn.id),
  ];
  const line = ["undo", ...refs, ...flags].join(" ");
  const reply = refs.length
    ? await workspace.call("command", { line, session, name: undoName })
    : { text: "No files to restore." };
  const gaps = [
    unrecorded &&
      `${plural(unrecorded, "tool call")} ran with no record in this conversation's turns (not mounted then, expired, or before a fork). Their changes stay.`,
    underneath &&
      `${plural(underneath, "command")} ran while DSH had a shell underneath the mount. What that shell changed was not recorded, and stays.`,
  ].filter(Boolean);
  const recorded = gaps.length === 0 ? "full" : turns.length === 0 ? "none" : "partial";
  const saved = reply.report?.coverage ?? "full";
  const coverage = saved === "full" ? recorded : saved;
  return { ...reply, refs, coverage, gap: gaps.join(" ") || undefined };
}

export async function restoreFiles(invocation, target, flags) {
  const { agent, cwd, session, name } = invocation;
  try {
    const workspace = await Workspace.holding(cwd);
    const record = await recordOf(workspace, agent.session, eventsSince(agent.session, target.seq));
    if (flags.includes("--dry-run")) return await takeBack(workspace, invocation, record, flags);
    // cowfs reports all restores in one notice. Fetch it before the rewind: the model needs to hear of
    // earlier restores, but not of this one.
    const { text: stale } = await workspace.call("notices", { session });
    if (stale) agent.inject(notice(agent.session, STALE, stale));
    return { ...(await takeBack(workspace, invocation, record, flags)), workspace };
  } catch (error) {
    if (error instanceof Refusal)
      error.hint += `, and \`${name} conversation ${target.number}\` rewinds without the files`;
    throw error;
  }
}

const summaryOf = (files) =>
  [
    files.text.replace(/reverses this\.$/, "brings back the files, but not the conversation."),
    `Coverage: ${files.coverage}.`,
    ...(files.gap ? [files.gap] : []),
  ].join("\n");

/**
 * Lists for the model the files that a restore left alone. Names are escaped, so that none can close a tag
 * around the note.
 */
function namesLeft(report) {
  const paths = [...(report?.conflicts ?? []), ...(report?.failures ?? []), ...(report?.left ?? [])].map(
    ({ path }) => path,
  );
  const names = paths
    .slice(0, MAX_NAMED)
    .map((path) => printable(JSON.stringify(path)).replaceAll("<", "\\u003c"));
  const more = paths.length > names.length ? `, and ${paths.length - names.length} more` : "";
  return names.length ? ` Not restored: ${names.join(", ")}${more}.` : "";
}

async function apply(invocation, request, target) {
  const { agent, session, name, services } = invocation;
  const files = request.keepFiles ? undefined : await restoreFiles(invocation, target, request.flags);
  const { report } = files ?? {};
  // A partial outcome with no failure is the person's own choice of --skip-conflicts.
  if (files?.is_error && (report?.outcome !== "partial" || report.failures.length > 0)) {
    const kept = `The conversation was not rewound; \`${name} conversation ${target.number}\` does that alone.`;
    return { kind: "error", text: `${kept}\n${files.text}` };
  }
  const state = !files ? "kept" : files.is_error || files.coverage !== "full" ? "partly" : "restored";
  const summary = files ? summaryOf(files) : "The files were left as they are.";
  try {
    await cut(
      services,
      agent.session,
      target.seq,
      `cowfs: the user rewound the conversation to this point. ${NOTES[state]}${namesLeft(report)}`,
    );
  } catch (error) {
    return { kind: "error", text: `${summary}\nBut DSH did not record the cut: ${printable(error.message)}` };
  }
  // Discard the notice of this restore. If that fails, the model is merely told of files that it no longer
  // remembers.
  if (state === "restored") await files.workspace.call("stale", { session }).catch(() => {});
  const text = `Rewound to before message ${target.number}, ${quoted(target)}.\n${summary}`;
  return { kind: "success", text, sourceEventSeq: target.seq };
}

export async function rewind(invocation) {
  const { agent, line, name } = invocation;
  const request = parse(line, name);
  if (request.help) {
    const forms = USAGE.map(([form, meaning]) => `${name} ${form.padEnd(16)}${meaning}`);
    return {
      kind: "success",
      text: [...forms, "After a conflict, add --merge, --skip-conflicts or --force."].join("\n"),
    };
  }
  if (request.number === undefined) return { kind: "success", text: list(agent.session, name) };
  const target = targetOf(invocation, (prompt) => prompt.number === request.number);
  // A prompt that arrives during maintenance waits for it, so none can fall between the restore and the cut.
  if (!request.plan) return agent.runMaintenance(() => apply(invocation, request, target));
  const heading = `Would rewind to before message ${target.number}, ${quoted(target)}, removing ${target.removed} of your messages.`;
  if (request.keepFiles) return { kind: "success", text: `${heading}\nThe files would be left as they are.` };
  const files = await restoreFiles(invocation, target, [...request.flags, "--dry-run"]);
  return { kind: files.is_error ? "error" : "success", text: `${heading}\n${summaryOf(files)}` };
}
