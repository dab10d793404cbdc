// Reads and cuts a DSH session. Its log only grows; its "surface" is the events that the model is sent.
import { randomUUID } from "node:crypto";

import {
  eventsOf,
  firstReplacedBy,
  gaugedTokens,
  isCompaction,
  isFromPlugin,
  replacing,
  sourceFor,
} from "./api.js";
import { STALE, textOf } from "./text.js";

const PLUGIN = "cowfs";
const REWOUND = "The conversation was rewound";

export const isPrompt = (message) => message.source.kind === "user";

/** A message from cowfs to the model of `session`. */
export const notice = (session, summary, ...texts) => ({
  id: randomUUID(),
  role: "user",
  content: texts.map((text) => ({ type: "text", text })),
  source: { ...sourceFor(session, PLUGIN), form: "notice", summary },
});

const isNotice = ({ type, data }) => type === "user/message" && isFromPlugin(data, PLUGIN);
const isSummary = ({ type, data }) => type === "user/message" && isCompaction(data);
const isCut = (event) => isNotice(event) && event.surfaceOp.op === "replace";

/** The ranges of the log that rewinds took from the model, as [first, last]. */
export const cutsOf = (session) =>
  eventsOf(session)
    .filter(isCut)
    .map((event) => [firstReplacedBy(event), event.seq]);

/** The person's messages that were not rewound. One that a compaction has summarised cannot be. */
export function promptsOf(session) {
  const { surface } = session;
  const events = eventsOf(session);
  const cuts = cutsOf(session);
  const lastCompaction = surface.nodes.findLastIndex((seq) => isSummary(events[seq]));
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
export function eventsSince(session, seq) {
  const events = eventsOf(session);
  return events.slice(
    events.findLastIndex((event) => event.seq < seq && ["turn/start", "step/end"].includes(event.type)),
  );
}

/** The events of each DSH turn, by its number. */
export const eventsByTurn = (session) =>
  Map.groupBy(
    eventsOf(session).filter((event) => event.data?.turn !== undefined),
    (event) => event.data.turn,
  );

/** Replaces everything from the message at `start` on with one short note to the model. */
export async function cut({ tokenMeter, sessions }, session, start, note) {
  const { surface } = session;
  const events = eventsOf(session);
  const shadowedSeqs = surface.nodes.slice(surface.nodes.indexOf(start));
  const range = { start, end: shadowedSeqs.at(-1) };
  // What the model was told of restored files still holds for the part of the conversation that stays.
  const stillTrue = shadowedSeqs
    .map((seq) => events[seq])
    .filter(isNotice)
    .flatMap((event) =>
      event.data.source.summary === STALE ? event.data.content : event.data.content.slice(1),
    )
    .map((block) => block.text);
  if (tokenMeter) {
    // DSH's context gauge subtracts a replaced range only if an event directly before the replacement gives
    // its token count.
    const priced = tokenMeter.measure(session).nodes.slice(-shadowedSeqs.length);
    const shadowedTokenCount = priced.reduce((sum, node) => sum + gaugedTokens(node), 0);
    session.append("compaction/prune", { shadowedRange: range, shadowedSeqs, shadowedTokenCount });
  }
  session.append("user/message", notice(session, REWOUND, note, ...stillTrue), {
    surfaceOp: replacing(session, range.start, range.end),
    sourceEventSeqs: shadowedSeqs,
  });
  await sessions.flush(session);
}
