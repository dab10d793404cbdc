// The parts of DSH's plugin API that differ between releases, for the plugin's side in DSH's process.
// Each is chosen by what DSH offers, not by its version number. client/api.js does the same for the browser.

/** DSH migrates a log to its own format as it loads it, and may then give the events other seqs. */
export const formatOf = (session) => session.header.version;

/** The whole log, indexed by seq. DSH 0.1.2 replaced the property with the method. */
export const eventsOf = (session) => session.snapshotEvents?.() ?? session.events;

/** Names a plugin as the source of a message. From format 4 (DSH 0.1.7), the kind "plugin" fails the turn. */
export const sourceFor = (session, plugin) =>
  formatOf(session) >= 4 ? { kind: `plugin:${plugin}` } : { kind: "plugin", plugin };

export const isFromPlugin = ({ source }, plugin) =>
  source.plugin === plugin || source.kind === `plugin:${plugin}`;

export const isCompaction = (message) =>
  isFromPlugin(message, "compact") || message.source.kind === "compact-checkpoint";

/** The `surfaceOp` that replaces a range of events. Format 3 (DSH 0.1.5) renamed its ends. */
export const replacing = (session, start, end) =>
  formatOf(session) >= 3 ? { op: "replace", startSeq: start, endSeq: end } : { op: "replace", start, end };

export const firstReplacedBy = ({ surfaceOp }) => surfaceOp.startSeq ?? surfaceOp.start;

/** What DSH's context gauge added for a message. Newer releases keep that apart from the model's price. */
export const gaugedTokens = (node) => node.heuristicTokens ?? node.tokens;

/**
 * Has `answer(endpoint, request)` serve the browser, under the access rule of DSH's own /api, through which a
 * browser can already run the commands.
 */
export function serve({ connection }, endpoints, answer) {
  const resultOf = async (endpoint, request) => ({ ok: true, value: await answer(endpoint, request) });
  try {
    connection.rpc.handle("/cowfs", resultOf, { authority: "trusted-host" });
  } catch {
    // From DSH 0.1.5 that throws in every plugin, and routes below /api take POST requests instead.
    for (const endpoint of endpoints) {
      const fetch = async (request) => {
        const { rpcId, payload } = await request.json();
        return Response.json({ type: "server-response", rpcId, result: await resultOf(endpoint, payload) });
      };
      const path = `/api/cowfs/${endpoint}`;
      connection.fetch.register({ path, methods: ["POST"], requestBody: "buffered", fetch });
    }
  }
}
