// Written by `cowfs install`. Marks opencode's turns and steps in cowfs, and adds its tools and /cowfs.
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
  if (typeof args.filePath === "string") return [args.filePath];
  const headers = String(args.patchText ?? "").matchAll(/^\*\*\* (?:\w+ File|Move to): (.+)$/gm);
  return [...headers].slice(0, 100).map((header) => header[1]);
}

export const Cowfs = async ({ client, directory }) => {
  const roots = new Map();
  const openTurns = new Map();
  const underneath = new Set();

  // A subagent has a session of its own, but its work belongs to the turn that started it.
  async function rootOf(id) {
    if (!roots.has(id)) {
      const parent = (await client.session.get({ path: { id } })).data?.parentID;
      roots.set(id, parent ? await rootOf(parent) : id);
    }
    return roots.get(id);
  }

  function warn(message) {
    // `opencode run` has no screen for a toast.
    if (process.argv.includes("run")) console.error(message);
    else client.tui.showToast({ body: { message, variant: "warning", duration: 15_000 } }).catch(() => {});
  }

  // `cowfs hook` knows whether this directory has a history.
  const checked = new Set();
  async function warnOnceIfUnprotected(session) {
    if (checked.has(session)) return;
    checked.add(session);
    const event = { hook_event_name: "SessionStart", session_id: session, cwd: directory };
    const reply = await new Promise((done) => {
      const hook = execFile(COWFS[0], [...COWFS.slice(1), "hook", "--harness", "opencode"], (_, output) => done(output));
      hook.stdin.on("error", () => {}).end(JSON.stringify(event));
    });
    if (reply) warn(JSON.parse(reply).systemMessage);
  }

  // The variables that git, pnpm and uv need in order to work across the mount's boundary.
  let toolVariables;
  const askForToolVariables = () =>
    new Promise((done) => {
      execFile(COWFS[0], [...COWFS.slice(1), "-C", directory, "env", "--json"], (error, output) =>
        done(error ? {} : JSON.parse(output).variables),
      );
    });

  // A hook that throws fails the prompt or the tool call.
  const whenMounted = (hook, otherwise) => async (input, output) => {
    try {
      const mount = findMount(directory);
      await (mount ? hook(mount, input, output) : otherwise?.(input));
    } catch (error) {
      warn(`cowfs: this workspace may not be protected: ${error.message}`);
    }
  };

  const onEvent = whenMounted(async (mount, { type, properties: { sessionID, part } }) => {
    if (type !== "session.idle") {
      await call(mount, "end", { session: await rootOf(part.sessionID), key: part.callID });
    } else if (openTurns.has(sessionID)) {
      // Events are not awaited, so by now the next turn may be the open one.
      const ref = openTurns.get(sessionID);
      openTurns.delete(sessionID);
      await call(mount, "end", { session: sessionID, ref });
    }
  });

  return {
    async config(config) {
      config.mcp = { cowfs: { type: "local", command: [...COWFS, "mcp"] }, ...config.mcp };
      const cowfs = { description: "list, preview, undo or redo file changes", template: "cowfs" };
      config.command = { cowfs, ...config.command };
    },

    "chat.message": whenMounted(async (mount, { sessionID: session }, { message, parts }) => {
      const isAnswerToCommand = parts.every((part) => part.ignored);
      if (isAnswerToCommand || (await rootOf(session)) !== session) return;
      const { pid } = process;
      if (!underneath.has(session) && (await call(mount, "whoami", { pid })).bypasses) {
        underneath.add(session);
        warn(
          "cowfs: opencode started in this directory before it was mounted, so its changes may bypass " +
            "cowfs and cannot then be undone. Quit, and start it with `cowfs run -- opencode`.",
        );
      }
      const prompt = parts.find((part) => part.type === "text" && !part.synthetic)?.text ?? "";
      const turn = { label: prompt.slice(0, MAX_LABEL), key: message.id, env: `${SESSION_VARIABLE}=${session}` };
      openTurns.set(session, (await call(mount, "begin", { session, pid, ...turn })).id);
      const { text } = await call(mount, "notices", { session });
      if (!text) return;
      // Parts are ordered by id, so the new part's id extends that of the last one.
      const id = `${parts.at(-1).id}${randomBytes(2).toString("hex")}`;
      parts.push({ id, sessionID: session, messageID: message.id, type: "text", text, synthetic: true });
    }, async ({ sessionID }) => warnOnceIfUnprotected(await rootOf(sessionID))),

    "shell.env": whenMounted(async (_, { sessionID }, { env }) => {
      if (sessionID) env[SESSION_VARIABLE] = await rootOf(sessionID);
      Object.assign(env, await (toolVariables ??= askForToolVariables()));
    }),

    "tool.execute.before": whenMounted(async (mount, { tool, sessionID, callID }, output) => {
      const args = output.args ?? {};
      const files = filesNamed(args).map((file) => resolve(directory, file));
      const about = files.map((file) => file.replace(`${directory}/`, "")).join(" ") || args.description;
      const label = tool === "bash" ? `${args.command}` : `${tool} ${about ?? args.pattern ?? ""}`;
      await call(mount, "step", {
        session: await rootOf(sessionID),
        pid: process.pid,
        key: callID,
        label: label.trim().slice(0, MAX_LABEL),
        paths: files.filter((file) => isWithin(file, mount.workspace)),
      });
    }),

    "tool.execute.after": whenMounted(async (mount, { sessionID, callID }, output) => {
      const session = await rootOf(sessionID);
      const { ref } = await call(mount, "end", { session, key: callID });
      if (!output) return;
      const { text } = await call(mount, "notices", { session, step: ref, stale: session === sessionID });
      // The result of an MCP tool is still in MCP's shape here.
      if (text && Array.isArray(output.content)) output.content.push({ type: "text", text });
      else if (text) output.output += `\n\n${text}`;
    }),

    // "tool.execute.after" is skipped when the tool throws.
    async event({ event }) {
      const failed = event.type === "message.part.updated" && event.properties.part.state?.status === "error";
      if (failed || event.type === "session.idle") await onEvent(event);
    },

    async "command.execute.before"({ command, sessionID, arguments: line }) {
      if (command !== "cowfs") return;
      const mount = findMount(directory);
      const { text } = mount
        ? await call(mount, "command", { line, session: await rootOf(sessionID) }, 0).catch((error) => ({
            text: `cowfs: ${error.message}`,
          }))
        : { text: NOT_MOUNTED };
      if (process.argv.includes("run")) console.log(text);
      const parts = [{ type: "text", text, ignored: true }];
      await client.session.prompt({ path: { id: sessionID }, body: { noReply: true, parts } });
      // opencode has no other way to keep a command from going on to the model.
      throw new Error("/cowfs was answered without the model");
    },
  };
};
