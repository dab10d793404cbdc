// The parts of DSH's plugin API that differ between releases, for the plugin's browser side.

/**
 * Calls `start(scope, chat)` once DSH has `services` and a chat. DSH 0.1.2 moved the registry of the chat's
 * rows, and the chat's translations.
 */
function whenChatIsThere(ctx, services, start) {
  ctx.inject([...services, "conversationEvents"], (scope) =>
    start(scope, { rows: scope.conversationEvents, locale: "conversation" }),
  );
  ctx.inject([...services, "uiConversation"], (scope) =>
    start(scope, { rows: scope.uiConversation.events, locale: "chat" }),
  );
}

/** Selects from the chat's rows, given a component's props. Before DSH 0.1.2 the session held them. */
const useRows = ({ useChat, useSession }, select) =>
  useChat ? useChat((chat) => select(chat.nodes.values())) : useSession(({ chat }) => select(chat.nodes.values()));

/** Whether DSH shows its welcome instead of a transcript. */
const isBlank = (session) =>
  session.composerPhase ? session.composerPhase === "blank" : session.blank && !session.promptAttempted;

/** The id of the conversation that is on screen. DSH 0.1.6 dropped `current`. */
const openSessionOf = ({ current, byId }) =>
  current ?? Object.values(byId).find(({ retainedBy }) => retainedBy?.mainView > 0)?.id;

/** A function that calls the endpoints which `serve` in ../api.js has registered, in either of its places. */
function endpointCaller({ connection }) {
  const places = [
    (endpoint, request) => connection.rpc.call("/cowfs", endpoint, request),
    (endpoint, request) => connection.rpc.call("/api", `cowfs/${endpoint}`, request),
  ];
  let known;
  return async (endpoint, request) => {
    let failure;
    for (const place of known ? [known] : places) {
      try {
        const reply = await place(endpoint, request);
        known = place;
        return reply;
      } catch (error) {
        failure = error;
      }
    }
    throw failure;
  };
}
