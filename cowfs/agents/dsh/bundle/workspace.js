// Finds a directory's cowfs mount and calls its daemon. DSH has one thread, so no call here blocks.
import { execFile } from "node:child_process";
import { readFileSync } from "node:fs";
import { readFile, realpath, stat, writeFile } from "node:fs/promises";
import { createConnection } from "node:net";
import { promisify } from "node:util";

import { Refusal, contained } from "./text.js";

const STARTED_IN = process.cwd();
const TIMEOUT_MS = 10_000;
let variablesSet;

export const isWithin = (path, directory) => `${path}/`.startsWith(`${directory}/`);

/** What `cowfs install` recorded: the command that runs cowfs, the file `heard`, and the model's tools. */
export const installed = () => JSON.parse(readFileSync(new URL("installed.json", import.meta.url), "utf8"));

/** Lets `cowfs doctor` know that DSH still calls the plugin. */
export async function noteHeard() {
  try {
    await writeFile(installed().heard, "");
  } catch {
    // The file is read-only while the home directory is a further root, and `cowfs run` then notes it.
  }
}

/** pnpm, uv and git notice a mount's boundary. DSH's shell inherits the variables that they need inside one. */
async function setToolchainVariables() {
  const [program, ...words] = installed().command;
  await contained("cannot set the variables of `cowfs env`", async () => {
    const options = { cwd: "/", timeout: TIMEOUT_MS };
    const { stdout } = await promisify(execFile)(
      program,
      [...words, "-C", STARTED_IN, "env", "--json"],
      options,
    );
    Object.assign(process.env, JSON.parse(stdout).variables);
  });
}

/** Why a prompt must not run: its workspace is enabled, but is not being recorded. `cowfs hook` decides. */
export async function reasonToStop(cwd, session) {
  try {
    await (await Workspace.holding(cwd)).call("whoami", {}, TIMEOUT_MS);
    return undefined;
  } catch {
    const [program, ...words] = installed().command;
    const options = { cwd: "/", timeout: TIMEOUT_MS };
    const running = promisify(execFile)(program, [...words, "hook", "--harness", "dsh"], options);
    const event = { hook_event_name: "UserPromptSubmit", session_id: session, cwd };
    running.child.stdin.on("error", () => {}).end(JSON.stringify(event));
    return JSON.parse((await running).stdout || "{}").reason;
  }
}

export class Workspace {
  constructor(root, socket, directory) {
    Object.assign(this, { root, socket, directory });
  }

  /** The innermost mount that holds `cwd`. The source of a cowfs mount is its socket, percent-encoded. */
  static async holding(cwd) {
    // A dead mount fails every lookup, but is still in the table.
    const directory = await realpath(cwd).catch(() => cwd);
    const mounts = (await readFile("/proc/self/mountinfo", "utf8")).split("\n").flatMap((line) => {
      const [before, after] = line.split(/ - fuse\.cowfs | - overlay (?=cowfs-fork:)/);
      const [, , , subtree, point] = before.split(" ");
      if (after === undefined || subtree !== "/") return [];
      const root = point.replace(/\\([0-7]{3})/g, (_, octal) => String.fromCharCode(parseInt(octal, 8)));
      return isWithin(directory, root)
        ? [new Workspace(root, decodeURIComponent(after.split(" ")[0]), directory)]
        : [];
    });
    if (mounts.some(({ socket }) => socket.startsWith("cowfs-fork:"))) {
      throw new Refusal(`${cwd} is in a fork, so nothing is recorded`, "run cowfs outside the fork", "not_mounted");
    }
    if (mounts.length === 0) {
      throw new Refusal(
        `${cwd} is not mounted, so nothing is recorded`,
        "`cowfs mount` there starts recording",
        "not_mounted",
      );
    }
    return mounts.sort((a, b) => a.root.length - b.root.length).at(-1);
  }

  static async mount(cwd) {
    const [program, ...words] = installed().command;
    try {
      await promisify(execFile)(program, [...words, "-C", cwd, "mount", "--json"], { cwd: "/" });
    } catch (failure) {
      if (!failure.stdout) {
        const cause = failure.stderr?.trim() || failure.code;
        throw new Refusal(
          `cannot run ${program}: ${cause}`,
          "if cowfs has moved, run `cowfs install dsh` again",
        );
      }
      const { message, hint, code } = JSON.parse(failure.stdout).error;
      if (code !== "already_mounted") throw new Refusal(message, hint, code);
    }
    return Workspace.holding(cwd);
  }

  /** One request on a connection of its own, so that a long restore holds up no other call. */
  call(method, params = {}, timeout = 0) {
    return new Promise((resolve, reject) => {
      const socket = createConnection(this.socket).setEncoding("utf8");
      const received = [];
      const lost = () => {
        socket.destroy();
        const hint = "`cowfs mount` clears a dead mount and starts it again";
        reject(new Refusal(`the cowfs daemon of ${this.root} does not answer`, hint, "dead_mount"));
      };
      socket.setTimeout(timeout, lost).on("error", lost).on("close", lost);
      socket.on("data", (data) => {
        received.push(data);
        if (!data.endsWith("\n")) return;
        resolve(received.join(""));
        socket.destroy();
      });
      socket.write(`${JSON.stringify({ jsonrpc: "2.0", id: 1, method, params })}\n`);
    }).then((line) => {
      const { result, error } = JSON.parse(line);
      if (error) throw new Refusal(error.data.message, error.data.hint, error.data.code);
      return result;
    });
  }

  /**
   * Moves DSH into the mount. Its current directory may lie underneath the mount, where writes by relative
   * path are not recorded, or in an earlier mount that has died.
   */
  async enter() {
    if (!isWithin(STARTED_IN, this.root)) return;
    await (variablesSet ??= setToolchainVariables());
    const [here, there] = await Promise.all([".", STARTED_IN].map((path) => stat(path).catch(() => {})));
    if (!there || here?.dev === there.dev) return;
    process.chdir(STARTED_IN);
    // Make Node cache the current directory now: the kernel cannot report it once this mount is detached.
    process.cwd();
  }
}
