// The endpoints that the plugin's browser side reads. None changes anything: a button receives a command
// line, and runs it as if the person had typed it.
import { eventsOf, serve } from "./api.js";
import { recordOf, undoneTurns } from "./history.js";
import { paramsOf, quarantineOf } from "./quarantine.js";
import { requireOwnConversation, restoreFiles, takeBack, targetOf } from "./rewind.js";
import { hasShellUnderneath } from "./shells.js";
import { Refusal, forPeople, textOf } from "./text.js";
import { cutsOf, eventsByTurn } from "./transcript.js";
import { Workspace } from "./workspace.js";

const TIMEOUT_MS = 5_000;
const MAX_DIFF_BYTES = 200_000;
const ON_CONFLICT = ["--merge", "--skip-conflicts", "--force"];

const flagsOf = ({ onConflict }) => ON_CONFLICT.filter((flag) => flag === onConflict);
const previewing = (flags) => [...flags, "--dry-run", "--patch", "--hunks"];
const previewingAll = (flags) => [...previewing(flags), "--all"];

/** `--expect` makes the command fail if it would no longer do what the person was shown. */
function planOf({ text, is_error, report, coverage, gap }, words, flags) {
  if (is_error && !report) return { refusal: text };
  return {
    report,
    coverage,
    gap,
    line: [...words, ...flags, ...(report ? ["--expect", report.plan] : [])].join(" "),
  };
}

const isUndone = async (workspace, turn) =>
  (await workspace.call("log", { before: turn + 1, n: 1 })).turns[0]?.undone;

const ENDPOINTS = {
  async state(commands, agent, _, recorder) {
    const state = { names: commands.names, cuts: cutsOf(agent.session) };
    try {
      const workspace = await Workspace.holding(commands.invocation(agent, "undo").cwd);
      await workspace.call("whoami", {}, TIMEOUT_MS);
      const atStake = await recorder.atStake(agent);
      const isStillSo = atStake && !(await isUndone(workspace, atStake.turn));
      return {
        ...state,
        undone: await undoneTurns(workspace, agent.session, eventsByTurn(agent.session)),
        atStake: isStillSo ? atStake.text : undefined,
        problem: (await hasShellUnderneath(workspace, agent.session.id)) ? "underneath" : undefined,
      };
    } catch (error) {
      return { ...state, problem: error.code };
    }
  },

  async undo(commands, agent, request) {
    requireOwnConversation(agent);
    const invocation = commands.invocation(agent, "undo");
    const events = eventsByTurn(agent.session).get(request.turn);
    if (!events) throw new Refusal("this conversation has no such turn", "reload the page");
    const workspace = await Workspace.holding(invocation.cwd);
    const record = await recordOf(workspace, agent.session, events);
    const flags = flagsOf(request);
    const files = await takeBack(
      workspace,
      invocation,
      { ...record, turns: record.turns.length ? record.turns : record.continued },
      previewingAll(flags),
    );
    const plan = planOf(files, [invocation.name, ...files.refs], flags);
    // With no turn named, the command would take back the newest one.
    return files.report?.outcome === "planned" ? plan : { ...plan, line: undefined };
  },

  async rewind(commands, agent, request) {
    const invocation = commands.invocation(agent, "rewind");
    const target = targetOf(invocation, (prompt) => prompt.seq === request.seq);
    const { name } = invocation;
    const flags = flagsOf(request);
    const plan = await restoreFiles(invocation, target, previewingAll(flags)).then(
      (files) => planOf(files, [name, target.number], flags),
      (error) => ({ refusal: commands.describe(error) }),
    );
    return { ...plan, target, conversationLine: `${name} conversation ${target.number}` };
  },

  prompt: async (_, agent, { seq }) => ({ text: textOf(eventsOf(agent.session)[seq].data) }),

  async bring(commands, agent, request) {
    const { cwd, name } = commands.invocation(agent, "undo");
    const flags = flagsOf(request);
    const params = { id: request.id, max_bytes: MAX_DIFF_BYTES, ...paramsOf(previewing(flags)) };
    const report = await (await Workspace.holding(cwd)).call("quarantine.restore", params);
    const plan = planOf({ report }, [name, "bring", request.id], flags);
    return report.outcome === "planned" ? plan : { ...plan, line: undefined };
  },

  async quarantine(commands, agent, { limit }) {
    const { cwd, name } = commands.invocation(agent, "undo");
    const workspace = await Workspace.holding(cwd);
    const groups = (await quarantineOf(workspace, limit)).map((group) => ({
      ...group,
      line: `${name} purge ${group.word} --through ${group.through} --yes`,
    }));
    return { workspace: workspace.root, groups };
  },
};

export function serveBrowser(ctx, commands, recorder) {
  async function answer(endpoint, request) {
    const agent = ctx.agents.get(request.sessionId);
    if (!agent) throw new Refusal("this conversation is not open in DSH", "reload the page");
    if (!Object.hasOwn(ENDPOINTS, endpoint))
      throw new Refusal(`there is no endpoint ${endpoint}`, "reload the page");
    const result = await ENDPOINTS[endpoint](commands, agent, request, recorder);
    if (!result.report && !result.groups) return result;
    return forPeople(result, (await Workspace.holding(commands.invocation(agent, "undo").cwd)).root);
  }
  serve(ctx, Object.keys(ENDPOINTS), (endpoint, request) =>
    answer(endpoint, request).catch((error) => ({ refusal: commands.describe(error) })),
  );
}
