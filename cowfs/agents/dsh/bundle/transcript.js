// Reads and cuts a DSH session. Its log only grows; its "surface" is the events that the model is sent.
import { PLUGIN, STALE, notice, textOf } from "./text.js";

const REWOUND = "The conversation was rewound";

export const isPrompt = (message) => message.source.kind === "user";

const isFrom = (plugin, event) => event.type === "user/message" && event.data.source.plugin === plugin;
const isCut = (event) => isFrom(PLUGIN, event) && event.surfaceOp.op === "replace";

/** The ranges of the log that rewinds took from the model, as [first, last]. */
export const cutsOf = (session) =>
  session.events.filter(isCut).map((event) => [event.surfaceOp.start, event.seq]);

/** The person's messages that were not rewound. One that a compaction has summarised cannot be. */
export function promptsOf(session) {
  const { events, surface } = session;
  const cuts = cutsOf(session);
  const lastCompaction = surface.nodes.findLastIndex((seq) => isFrom("compact", events[seq]));
  const reachable = new Set(surface.nodes.slice(lastCompaction + 1));
  return events
    .filter(
      ({ type, data, surfaceOp }) => type === "user/message" && surfaceOp === "append" && isPrompt(data),
    )
    .filter(({ seq }) => !cuts.some(([first, last]) => first <= seq && seq <= last))
    .map(({ seq, data }, index) => ({
      number: index + 1,
      seq,
      text: textOf(data),
      compacted: !reachable.has(seq),
    }));
}

/** The events from just before the request that carried the message at `seq`, to the end. */
export function eventsSince({ events }, seq) {
  return events.slice(
    events.findLastIndex((event) => event.seq < seq && ["turn/start", "step/end"].includes(event.type)),
  );
}

/** The events of each DSH turn, by its number. */
export const eventsByTurn = ({ events }) =>
  Map.groupBy(
    events.filter((event) => event.data?.turn !== undefined),
    (event) => event.data.turn,
  );

/** Replaces everything from the message at `start` on with one short note to the model. */
export async function cut({ tokenMeter, sessions }, session, start, note) {
  const { events, surface } = session;
  const shadowedSeqs = surface.nodes.slice(surface.nodes.indexOf(start));
  const range = { start, end: shadowedSeqs.at(-1) };
  // What the model was told of restored files still holds for the part of the conversation that stays.
  const stillTrue = shadowedSeqs
    .map((seq) => events[seq])
    .filter((event) => isFrom(PLUGIN, event))
    .flatMap((event) =>
      event.data.source.summary === STALE ? event.data.content : event.data.content.slice(1),
    )
    .map((block) => block.text);
  if (tokenMeter) {
    // DSH's context gauge subtracts a replaced range only if an event directly before the replacement gives
    // its token count.
    const priced = tokenMeter.measure(session).nodes.slice(-shadowedSeqs.length);
    const shadowedTokenCount = priced.reduce((sum, node) => sum + node.tokens, 0);
    session.append("compaction/prune", { shadowedRange: range, shadowedSeqs, shadowedTokenCount });
  }
  session.append("user/message", notice(REWOUND, note, ...stillTrue), {
    surfaceOp: { op: "replace", ...range },
    sourceEventSeqs: shadowedSeqs,
  });
  await sessions.flush(session);
}
