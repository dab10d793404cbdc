// Matches stretches of a DSH session's log to the turns that cowfs recorded for it.

const secondsOf = (event) => event.time / 1000;
const isOpenAt = (turn, time) => turn.started <= time && time <= (turn.ended ?? Infinity);

/** The conversation's turns, its subagents' included, back to the last one that began before `event`. */
async function turnsBackTo(workspace, { id: session, header }, event) {
  const found = [];
  for (let before; ;) {
    const { turns, more } = await workspace.call("log", { before });
    for (const turn of turns) {
      if (turn.started < header.createdAt / 1000) return found;
      if (turn.session === session || turn.session.startsWith(`${session}/`)) found.push(turn);
      if (turn.session === session && turn.key !== "" && Number(turn.key) <= event.seq) return found;
    }
    if (!more) return found;
    before = turns.at(-1).id;
  }
}

const keyedWithin = (turns, events) =>
  turns.filter(({ key }) => events[0].seq < Number(key) && Number(key) <= events.at(-1).seq);

/** The turns that `events` started, and how many of their tool calls ran outside any recorded turn. */
export async function recordOf(workspace, session, events) {
  const known = await turnsBackTo(workspace, session, events[0]);
  const results = events.filter(({ type, surfaceOp }) => type === "tool/result" && surfaceOp === "append");
  const unrecorded = results.filter(
    (result) => !known.some((turn) => isOpenAt(turn, secondsOf(result))),
  ).length;
  // DSH wakes an agent when a subagent reports; while others still work, that goes on in the turn before.
  const continued = known.find(
    (turn) => turn.session === session.id && isOpenAt(turn, secondsOf(events.at(-1))),
  );
  return {
    turns: keyedWithin(known, events),
    continued: known.filter(({ key }) => key === continued?.key),
    unrecorded,
  };
}
