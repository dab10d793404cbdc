// Marks DSH's prompts as turns and its tool calls as steps, and hands cowfs's notices to the model.
import { relative, resolve } from "node:path";

import { keyAtEndOf } from "./history.js";
import { ownLogs } from "./home.js";
import { UNDERNEATH, hasShellUnderneath, moveShellIntoMount } from "./shells.js";
import { STALE, contained, excerpt, textOf } from "./text.js";
import { TOOL_PREFIX } from "./tools.js";
import { isPrompt, notice } from "./transcript.js";
import { Workspace, isWithin, noteHeard, reasonToStop } from "./workspace.js";

const TIMEOUT_MS = 10_000;
const MAX_LABEL = 1000;
const MAX_KEY = 200;
const FAILED = "turns are not being marked";
const DESTROYED = "What this call destroyed or could not change";
const WRITTEN_FILE = new Map([
  ["write", "file_path"],
  ["edit", "file_path"],
  ["str_replace_editor", "path"],
]);

const envOf = (id) => `DSH_SESSION_ID=${id}`;

/** A cowfs turn. `key` says where in the conversation's log its prompt arrived. */
class Turn {
  constructor(owner, session, key, label) {
    Object.assign(this, { cwd: owner.cwd, env: envOf(owner.id), session, key, label });
  }

  async begin(workspace) {
    const { session, key, label, env } = this;
    this.id = undefined;
    const params = { session, key, label, env, pid: process.pid, logs: await ownLogs() };
    this.id = (await workspace.call("begin", params, TIMEOUT_MS)).id;
    await workspace.enter();
  }

  async step(workspace, params) {
    const start = () =>
      workspace.call("step", { ...params, session: this.session, pid: process.pid }, TIMEOUT_MS);
    if (this.id === undefined) await this.begin(workspace);
    if ((await start()).turn === this.id) return;
    // An undo or a remount closed the turn, and the one that `step` opened has no key for /rewind to find.
    await this.begin(workspace);
    await start();
  }

  async end(workspace) {
    const { id: ref, session } = this;
    this.id = undefined;
    if (ref === undefined) return;
    await workspace.call("end", { session, ref }, TIMEOUT_MS);
    const { text } = await workspace.call("at_stake", { session, turn: ref }, TIMEOUT_MS);
    this.atStake = text ? { turn: ref, text } : undefined;
  }
}

/** A live DSH agent: the one that a person talks to, or a subagent at any depth below it. */
class Worker {
  running = false;

  constructor({ id, header }, parent) {
    Object.assign(this, { id, parent, cwd: header.cwd ?? parent?.cwd ?? process.cwd() });
    this.conversation = parent?.conversation ?? id;
  }
}

export class Recorder {
  #workers = new Map();
  #queues = new Map();
  #ctx;

  listen(ctx) {
    this.#ctx = ctx;
    ctx.on(
      "agent/status",
      ({ agent, status }) => void contained(FAILED, () => this.#setRunning(agent, status === "running")),
    );
    ctx.on("agent/disposed", ({ agent }) => void contained(FAILED, () => this.#forget(agent)));
    ctx.on("agent/pre-step", (request, next) => this.#beforeRequest(request, next));
    ctx.on("tools/execute", (call, next) => this.#aroundCall(call, next));
    ctx.effect(() => () => this.#endAll());
  }

  /** The directory that an agent works in, and the cowfs session that its work belongs to. */
  placeOf(agent) {
    const { cwd, conversation } = this.#workerOf(agent);
    return { cwd, session: conversation };
  }

  isWorking(agent) {
    return (
      agent.status === "running" || this.#running().some((worker) => worker.conversation === agent.session.id)
    );
  }

  /** What the conversation's newest turn destroyed that git cannot bring back, once that turn has ended. */
  async atStake(agent) {
    const { cwd, turn } = this.#workerOf(agent);
    await this.#queues.get(cwd);
    return turn?.atStake;
  }

  #workerOf({ session }) {
    if (!this.#workers.has(session.id)) {
      const { origin, parentSession } = session.header;
      this.#workers.set(
        session.id,
        new Worker(session, origin === "subagent" ? this.#workers.get(parentSession) : undefined),
      );
    }
    return this.#workers.get(session.id);
  }

  #running = () => [...this.#workers.values()].filter((worker) => worker.running);

  /**
   * Queues a mark, so that the marks of a workspace stay in order even when DSH does not await their events.
   */
  #inOrder(cwd, mark) {
    const done = (this.#queues.get(cwd) ?? Promise.resolve()).then(() =>
      contained(FAILED, async () => mark(await Workspace.holding(cwd))),
    );
    this.#queues.set(cwd, done);
    return done;
  }

  #end = (turn) => this.#inOrder(turn.cwd, (workspace) => turn.end(workspace));

  #endAll = () =>
    Promise.all([
      ...this.#running().flatMap(({ turn }) => (turn ? [this.#end(turn)] : [])),
      ...this.#queues.values(),
    ]);

  /** A turn stays open until the subagents that it started in the background have finished too. */
  #setRunning(agent, running) {
    const worker = this.#workerOf(agent);
    const { parent, turn } = worker;
    worker.running = running;
    if (running && parent) worker.turn = parent.turn;
    if (!running && turn && !this.#running().some((other) => other.turn === turn)) this.#end(turn);
  }

  #forget(agent) {
    if (this.#workers.get(agent.session.id)?.running) this.#setRunning(agent, false);
    this.#workers.delete(agent.session.id);
  }

  async #beforeRequest({ agent, step }, next) {
    const decision = await next();
    // With no message at its first step, DSH drops the turn: a notice would wake the model instead.
    if (decision.kind !== "enter" || (step === 1 && decision.messages.length === 0)) return decision;
    if (step === 1) await this.#admit(agent);
    const stale = await contained(FAILED, () => this.#openTurn(agent, step, decision.messages));
    if (!stale) return decision;
    return { ...decision, messages: [notice(agent.session, STALE, stale), ...decision.messages] };
  }

  /** Fails a turn that would go unrecorded in an enabled workspace. DSH shows the error in its place. */
  async #admit(agent) {
    await noteHeard();
    const reason = await contained(FAILED, () => {
      const { cwd, session } = this.placeOf(agent);
      return reasonToStop(cwd, session);
    });
    if (reason) throw new Error(reason);
  }

  /** Returns the notice of files that were restored since the model last ran, if there are any. */
  #openTurn(agent, step, messages) {
    const worker = this.#workerOf(agent);
    if (worker.parent) return undefined;
    const prompt = messages.find(isPrompt);
    const subagents = this.#running().filter(
      (other) => other.parent && other.turn && other.turn === worker.turn,
    );
    const opened = [];
    if (prompt || !worker.turn || (step === 1 && subagents.length === 0)) {
      // A session has only one open turn. So each subagent that outlives its turn continues in a session of
      // its own, with that turn's key.
      for (const subagent of subagents) {
        const { session, key, label } = subagent.turn;
        subagent.turn = new Turn(subagent, `${session}/${subagent.id}`, key, `subagent of: ${label}`);
        opened.push(subagent.turn);
      }
      const cause = prompt ?? messages[0];
      const label = cause ? (cause.source.summary ?? textOf(cause)) : "";
      worker.turn = new Turn(worker, worker.id, keyAtEndOf(agent.session), excerpt(label, MAX_LABEL));
      opened.push(worker.turn);
    }
    return this.#inOrder(worker.cwd, async (workspace) => {
      for (const turn of opened) await turn.begin(workspace);
      return (await workspace.call("notices", { session: worker.id }, TIMEOUT_MS)).text;
    });
  }

  async #aroundCall(call, next) {
    const finish = await contained(FAILED, () => this.#openStep(call));
    try {
      return await next();
    } finally {
      await contained(FAILED, () => finish?.());
    }
  }

  /** Whether a shell is underneath the mount even after a try to move it. A running job cannot be moved. */
  async #staysUnderneath(workspace, call) {
    const { id } = call.agent.session;
    if (!(await hasShellUnderneath(workspace, id))) return false;
    await contained("cannot move DSH's shell into the mount", () =>
      moveShellIntoMount(this.#ctx.get("tools"), call),
    );
    return hasShellUnderneath(workspace, id);
  }

  /** Opens a step for a tool call, and returns the function to call when the tool has run. */
  async #openStep(call) {
    const worker = call.agent && this.#workerOf(call.agent);
    const file = writtenFile(call);
    const isNested = call.parent !== undefined;
    if (!worker?.turn || call.name.startsWith(TOOL_PREFIX) || (isNested && !file)) return undefined;
    const { cwd, turn } = worker;
    // A nested call repeats its parent's key, which adds the file to that step.
    let key = `${worker.id}:${call.rootCallId ?? call.callId}`.slice(0, MAX_KEY - UNDERNEATH.length);
    const workspace = await this.#inOrder(cwd, async (workspace) => {
      if (call.name === "bash" && (await this.#staysUnderneath(workspace, call))) key += UNDERNEATH;
      const path = file && resolve(workspace.directory, relative(cwd, resolve(cwd, file)));
      const paths = path && isWithin(path, workspace.root) ? [relative(workspace.root, path) || "."] : [];
      await turn.step(workspace, {
        key,
        paths,
        label: labelOf(call, paths[0] ?? file),
        env: envOf(worker.id),
      });
      return workspace;
    });
    if (!workspace || isNested) return undefined;
    return async () => {
      const { session } = turn;
      const { ref: step } = await workspace.call("end", { session, key }, TIMEOUT_MS);
      const { text } = await workspace.call("notices", { session, step, stale: false }, TIMEOUT_MS);
      if (text) call.deferContext(notice(call.agent.session, DESTROYED, text));
    };
  }
}

function writtenFile({ name, arguments: given }) {
  const file = given?.[WRITTEN_FILE.get(name)];
  return typeof file === "string" && given.command !== "view" ? file : undefined;
}

function labelOf({ name, arguments: given }, file) {
  const about = [file, given?.command, given?.description, given?.file_path, given?.pattern].find(
    (each) => typeof each === "string",
  );
  return excerpt(name === "bash" && about ? about : `${name} ${about ?? ""}`, MAX_LABEL);
}
