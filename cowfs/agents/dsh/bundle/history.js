// Matches stretches of a DSH session's log to the turns that cowfs recorded for it.
import { eventsOf, formatOf } from "./api.js";
import { UNDERNEATH } from "./shells.js";

const secondsOf = (event) => event.time / 1000;
const wasOpenAt = (turn, event) =>
  turn.marked && turn.started <= secondsOf(event) && secondsOf(event) <= (turn.ended ?? Infinity);

/** The key of a turn whose prompt arrives now: the seq of the log's next event, and the log's format. */
export const keyAtEndOf = (session) => `${session.seq}@${formatOf(session)}`;

/** Where a turn began in the log. If DSH has migrated the log since, only the events' times still hold. */
function seqOf(turn, session) {
  const [seq, format = 0] = turn.key.split("@").map(Number);
  if (format === formatOf(session)) return seq;
  return eventsOf(session).find((event) => secondsOf(event) > turn.started)?.seq ?? session.seq;
}

/**
 * The conversation's turns, its subagents' included, back to the last one that began before `event`, and
 * everyone's restores among them. Both are newest first.
 */
async function historyBackTo(workspace, session, event, steps = false) {
  const { id, header } = session;
  const found = { turns: [], restores: [] };
  for (let before; ;) {
    const { turns, restores, more } = await workspace.call("log", { before, steps });
    found.restores.push(...restores);
    for (const turn of turns) {
      if (turn.started < header.createdAt / 1000) return found;
      if (turn.session === id || turn.session.startsWith(`${id}/`)) found.turns.push(turn);
      if (turn.session === id && turn.key !== "" && seqOf(turn, session) <= event.seq) return found;
    }
    if (!more) return found;
    before = turns.at(-1).id;
  }
}

/**
 * Replaces each turn's key with the seq at which it began. A turn that a background job made between prompts
 * has no key, so it gets that of its session's previous turn.
 */
function withKeys(newestFirst, session) {
  const latest = new Map();
  return newestFirst.toReversed().map((turn) => {
    if (turn.key !== "") latest.set(turn.session, seqOf(turn, session));
    return { ...turn, key: latest.get(turn.session) ?? -1 };
  });
}

const startedBy = (known, events) =>
  known.filter(({ key }) => events[0].seq < key && key <= events.at(-1).seq);

/** For each of DSH's turns that was taken back, whether "wholly" or "partly". */
export async function undoneTurns(workspace, session, eventsByTurn) {
  const known = withKeys((await historyBackTo(workspace, session, { seq: -1 })).turns, session);
  const changing = known.filter(({ counts }) => Object.values(counts).some(Boolean));
  const undone = {};
  for (const [number, events] of eventsByTurn) {
    const turns = startedBy(changing, events);
    if (turns.some((turn) => turn.undone || turn.partly_undone))
      undone[number] = turns.every((turn) => turn.undone) ? "wholly" : "partly";
  }
  return undone;
}

/** Whether the model made the restore during `turn`, with its tool or with `cowfs` in its shell. */
const isMadeIn = (turn, restore, { id }) =>
  turn.marked &&
  turn.started <= restore.time &&
  restore.time <= (turn.ended ?? Infinity) &&
  restore.outcome !== "interrupted" &&
  (restore.agent || restore.session) === id;

/**
 * The turns that `events` started, the restores that the model made in them, and how many of their tool calls
 * ran outside any recorded turn or in a shell underneath the mount.
 */
export async function recordOf(workspace, session, events) {
  const [first, last] = [events[0], events.at(-1)];
  const history = await historyBackTo(workspace, session, first, true);
  const known = withKeys(history.turns, session);
  const turns = startedBy(known, events);
  const results = events.filter(({ type, surfaceOp }) => type === "tool/result" && surfaceOp === "append");
  // DSH wakes an agent when a subagent reports. While other subagents still run, cowfs records that work in
  // the previous turn.
  const continued = known.find((turn) => turn.session === session.id && wasOpenAt(turn, last));
  return {
    turns,
    restores: history.restores.filter((restore) => turns.some((turn) => isMadeIn(turn, restore, session))),
    underneath: turns.flatMap(({ steps }) => steps).filter(({ key }) => key.endsWith(UNDERNEATH)).length,
    continued: known.filter(({ key }) => key === continued?.key),
    unrecorded: results.filter((result) => !known.some((turn) => wasOpenAt(turn, result))).length,
  };
}
