// Written by `cowfs install`. Marks opencode's turns and steps in cowfs, and adds its tools and /cowfs.
// The default export serves both lines of opencode: version 1 calls `server`, and version 2 calls `setup`.
import { execFile } from "node:child_process";
import { randomBytes } from "node:crypto";
import { readFileSync } from "node:fs";
import { createConnection } from "node:net";
import { resolve } from "node:path";

const COWFS = ["cowfs"];
const SESSION_VARIABLE = "OPENCODE_COWFS_SESSION";
const TIMEOUT_MS = 10_000;
const MAX_LABEL = 1000;
const NOT_MOUNTED =
  "cowfs is not mounted here, so nothing is being recorded. Start opencode with `cowfs run -- opencode`. " +
  "For earlier work, `cowfs log` and `cowfs undo` work in a terminal.";

const isWithin = (path, directory) => `${path}/`.startsWith(`${directory}/`);

// The source of a cowfs mount is its socket's path, percent-encoded.
function findMount(directory) {
  let found;
  for (const line of readFileSync("/proc/self/mountinfo", "utf8").split("\n")) {
    const [before, after] = line.split(/ - fuse\.cowfs | - overlay (?=cowfs-fork:)/);
    if (after === undefined) continue;
    const [, , , root, point] = before.split(" ");
    const workspace = point.replace(/\\([0-7]{3})/g, (_, octal) => String.fromCharCode(parseInt(octal, 8)));
    // A fork covers the workspace's mount, and nothing is recorded in it.
    if (after.startsWith("cowfs-fork:") && isWithin(directory, workspace)) return undefined;
    if (root === "/" && isWithin(directory, workspace) && workspace.length >= (found?.workspace.length ?? 0)) {
      found = { workspace, socket: decodeURIComponent(after.split(" ")[0]) };
    }
  }
  return found;
}

function call(mount, method, params, timeout = TIMEOUT_MS) {
  return new Promise((succeed, fail) => {
    const socket = createConnection(mount.socket).setEncoding("utf8");
    const lost = () => {
      socket.destroy();
      fail(new Error("its daemon does not answer. `cowfs mount` clears a dead mount and starts it again."));
    };
    let received = "";
    socket.setTimeout(timeout, lost).on("error", lost).on("close", lost);
    socket.on("data", (data) => {
      received += data;
      if (!received.endsWith("\n")) return;
      const { result, error } = JSON.parse(received);
      if (error) fail(new Error(error.message));
      else succeed(result);
      socket.destroy();
    });
    socket.write(`${JSON.stringify({ jsonrpc: "2.0", id: 1, method, params })}\n`);
  });
}

function filesNamed(args) {
  const file = args.filePath ?? (args.pattern === undefined ? args.path : undefined);
  if (typeof file === "string") return [file];
  const headers = String(args.patchText ?? "").matchAll(/^\*\*\* (?:\w+ File|Move to): (.+)$/gm);
  return [...headers].slice(0, 100).map((header) => header[1]);
}

const MCP_SERVER = { type: "local", command: [...COWFS, "mcp"] };
const COMMAND_DESCRIPTION = "list, preview, undo or redo file changes";

// Resolves to the JSON object that a cowfs command prints, or to an empty one.
const askCowfs = (words, input = "") =>
  new Promise((done) => {
    const child = execFile(COWFS[0], [...COWFS.slice(1), ...words], { cwd: "/" }, (error, output) =>
      done(error ? "" : output),
    );
    child.stdin.on("error", () => {}).end(input);
  }).then((output) => JSON.parse(output || "{}"));

// Marks turns and steps for one directory, in the same way for both lines of opencode. Only `openTurn` ever
// throws, and only to refuse a prompt. `usesItsCwd` says whether tools resolve paths from this process's own
// current directory, which may be underneath the mount.
function recorderFor(directory, { parentOf, warn, usesItsCwd }) {
  const { pid } = process;
  const roots = new Map();
  const openTurns = new Map();
  const announced = new Set();
  let toolVariables;

  // A subagent has a session of its own, but its work belongs to the turn that started it.
  async function rootOf(id) {
    if (!roots.has(id)) {
      const parent = await parentOf(id);
      roots.set(id, parent ? await rootOf(parent) : id);
    }
    return roots.get(id);
  }

  const warnOf = (error) => void warn(`cowfs: this workspace may not be protected: ${error.message}`);
  const whenMounted = (work) => async (...given) => {
    try {
      const mount = findMount(directory);
      return mount && (await work(mount, ...given));
    } catch (error) {
      return warnOf(error);
    }
  };

  // `cowfs hook` knows whether the directory is enabled or has a history, and notes the event for `doctor`.
  async function consultHook(name, session, key) {
    const event = { hook_event_name: name, session_id: session, prompt_id: key, cwd: directory };
    const reply = await askCowfs(["hook", "--harness", "opencode"], JSON.stringify(event));
    if (reply.systemMessage) warn(reply.systemMessage);
    if (reply.decision === "block") throw new Error(reply.reason);
  }

  async function isRecording() {
    const mount = findMount(directory);
    const who = mount && (await call(mount, "whoami", { pid }).catch(() => {}));
    return who && !(usesItsCwd && who.bypasses);
  }

  const begin = whenMounted(async (mount, session, key, prompt) => {
    const turn = { label: prompt.slice(0, MAX_LABEL), key, env: `${SESSION_VARIABLE}=${session}` };
    openTurns.set(session, (await call(mount, "begin", { session, pid, ...turn })).id);
    return (await call(mount, "notices", { session })).text;
  });

  return {
    // Resolves to the notice for the model, if there is one.
    async openTurn(session, key, prompt) {
      if ((await rootOf(session).catch(warnOf)) !== session) return;
      if (!(await isRecording())) await consultHook("UserPromptSubmit", session, key);
      else if (!announced.has(session)) await consultHook("SessionStart", session);
      announced.add(session);
      return begin(session, key, prompt);
    },

    closeTurn: whenMounted(async (mount, session) => {
      if (!openTurns.has(session)) return;
      // Events are not awaited, so by now the next turn may be the open one.
      const ref = openTurns.get(session);
      openTurns.delete(session);
      await call(mount, "end", { session, ref });
    }),

    openStep: whenMounted(async (mount, session, key, tool, args) => {
      const files = filesNamed(args).map((file) => resolve(directory, file));
      const about = files.map((file) => file.replace(`${directory}/`, "")).join(" ") || args.description;
      const label = ["bash", "shell"].includes(tool) ? `${args.command}` : `${tool} ${about ?? args.pattern ?? ""}`;
      await call(mount, "step", {
        session: await rootOf(session),
        pid,
        key,
        label: label.trim().slice(0, MAX_LABEL),
        paths: files.filter((file) => isWithin(file, mount.workspace)),
      });
    }),

    // Resolves to the notice for the model, if the tool has a result that can carry one.
    closeStep: whenMounted(async (mount, caller, key, hasResult) => {
      const session = await rootOf(caller);
      const { ref } = await call(mount, "end", { session, key });
      return hasResult && (await call(mount, "notices", { session, step: ref, stale: session === caller })).text;
    }),

    // Names the session, and adds what git, pnpm and uv need in order to work across the mount's boundary.
    addVariables: whenMounted(async (_, session, env) => {
      if (session) env[SESSION_VARIABLE] = await rootOf(session);
      Object.assign(env, (await (toolVariables ??= askCowfs(["-C", directory, "env", "--json"]))).variables);
    }),

    async answer(session, line) {
      const mount = findMount(directory);
      if (!mount) return NOT_MOUNTED;
      const reply = call(mount, "command", { line, session: await rootOf(session) }, 0);
      return reply.then(({ text }) => text, (error) => `cowfs: ${error.message}`);
    },
  };
}

async function server({ client, directory }) {
  // `opencode run` has no screen for a toast.
  const isHeadless = process.argv.includes("run");
  function warn(message) {
    if (isHeadless) console.error(message);
    else client.tui.showToast({ body: { message, variant: "warning", duration: 15_000 } }).catch(() => {});
  }
  const parentOf = async (id) => (await client.session.get({ path: { id } })).data?.parentID;
  const recorder = recorderFor(directory, { parentOf, warn, usesItsCwd: true });

  return {
    async config(config) {
      config.mcp = { cowfs: MCP_SERVER, ...config.mcp };
      config.command = { cowfs: { description: COMMAND_DESCRIPTION, template: "cowfs" }, ...config.command };
    },

    async "chat.message"({ sessionID }, { message, parts }) {
      const isAnswerToCommand = parts.every((part) => part.ignored);
      if (isAnswerToCommand) return;
      const prompt = parts.find((part) => part.type === "text" && !part.synthetic)?.text ?? "";
      const text = await recorder.openTurn(sessionID, message.id, prompt).catch((refusal) => {
        warn(refusal.message);
        throw refusal;
      });
      if (!text) return;
      // Parts are ordered by id, so the new part's id extends that of the last one.
      const id = `${parts.at(-1).id}${randomBytes(2).toString("hex")}`;
      parts.push({ id, sessionID, messageID: message.id, type: "text", text, synthetic: true });
    },

    "shell.env": ({ sessionID }, { env }) => recorder.addVariables(sessionID, env),

    "tool.execute.before": ({ tool, sessionID, callID }, { args }) =>
      recorder.openStep(sessionID, callID, tool, args ?? {}),

    async "tool.execute.after"({ sessionID, callID }, output) {
      const text = await recorder.closeStep(sessionID, callID, Boolean(output));
      // The result of an MCP tool is still in MCP's shape here.
      if (text && Array.isArray(output.content)) output.content.push({ type: "text", text });
      else if (text) output.output += `\n\n${text}`;
    },

    async event({ event: { type, properties } }) {
      if (type === "session.idle") await recorder.closeTurn(properties.sessionID);
      // "tool.execute.after" is skipped when the tool throws.
      if (type === "message.part.updated" && properties.part.state?.status === "error") {
        await recorder.closeStep(properties.part.sessionID, properties.part.callID, false);
      }
    },

    async "command.execute.before"({ command, sessionID, arguments: line }) {
      if (command !== "cowfs") return;
      const text = await recorder.answer(sessionID, line);
      if (isHeadless) console.log(text);
      const parts = [{ type: "text", text, ignored: true }];
      await client.session.prompt({ path: { id: sessionID }, body: { noReply: true, parts } });
      // opencode has no other way to keep a command from going on to the model.
      throw new Error("/cowfs was answered without the model");
    },
  };
}

// Version 2 runs its plugins and tools in a background service, which has no screen and outlives its clients.
async function setup(ctx) {
  const parentOf = async (sessionID) => (await ctx.session.get({ sessionID })).parentID;
  const recorder = recorderFor(ctx.location.directory, { parentOf, warn: console.error, usesItsCwd: false });
  // The hook for a shell's variables is told the command, but not the session.
  const shellCalls = new Map();

  await ctx.mcp.transform((editor) => {
    if (!editor.get("cowfs")) editor.set("cowfs", { ...MCP_SERVER, codemode: false });
  });

  // A plugin in the service can reach the person, and not the model, only with an error.
  async function answer(sessionID, line) {
    throw new Error(await recorder.answer(sessionID, line));
  }
  await ctx.command.transform((editor) => {
    const execute = ({ sessionID, prompt }) => answer(sessionID, prompt.text);
    editor.add({ name: "cowfs", description: COMMAND_DESCRIPTION, execute });
  });

  await ctx.session.hook("prompt", async ({ sessionID, messageID, prompt }) => {
    // `opencode run` sends a command as a plain prompt.
    const typed = /^\/cowfs(?:\s+(.*))?$/s.exec(prompt.text.trim());
    if (typed) await answer(sessionID, typed[1] ?? "");
    const text = await recorder.openTurn(sessionID, messageID, prompt.text);
    if (text) await ctx.session.synthetic({ sessionID, text, resume: false });
  });

  await ctx.tool.hook("execute.before", async ({ tool, sessionID, id, input }) => {
    if (tool === "shell") shellCalls.set(id, { sessionID, command: input?.command });
    await recorder.openStep(sessionID, id, tool, input ?? {});
  });

  await ctx.shell.hook("create.before", async ({ command, env }) => {
    const [id, started] = [...shellCalls].find(([, each]) => each.command === command) ?? [];
    shellCalls.delete(id);
    await recorder.addVariables(started?.sessionID, env);
  });

  await ctx.tool.hook("execute.after", async (event) => {
    shellCalls.delete(event.id);
    const content = event.status === "completed" ? event.result.content : undefined;
    const text = await recorder.closeStep(event.sessionID, event.id, content !== undefined);
    if (!text) return;
    const parts = typeof content === "string" ? [{ type: "text", text: content }] : content;
    event.result = { ...event.result, content: [...parts, { type: "text", text }] };
  });

  const unloading = new AbortController();
  (async () => {
    for await (const { type, data } of ctx.event.subscribe({ signal: unloading.signal })) {
      if (/^session\.execution\.(succeeded|failed|interrupted)$/.test(type)) await recorder.closeTurn(data.sessionID);
    }
  })().catch(() => {}); // The next prompt also closes a turn.
  return () => unloading.abort();
}

export default { id: "cowfs", server, setup };
