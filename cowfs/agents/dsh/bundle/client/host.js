/**
 * The browser's connection to the plugin's side in DSH's process, with the last known state of each session.
 */
class Host {
  #listeners = new Set();
  #states = new Map();
  #call;
  inputs = new Map();
  answers = new Map();

  constructor(ctx) {
    this.ctx = ctx;
    this.#call = endpointCaller(ctx);
  }

  async read(endpoint, sessionId, request = {}) {
    try {
      // Listing its commands makes DSH load a session that is only on disk.
      await this.ctx.remote.commands.list(sessionId);
      const reply = await this.#call(endpoint, { ...request, sessionId });
      return reply.ok ? reply.value : { refusal: reply.error.message };
    } catch (error) {
      return { refusal: `DSH does not answer: ${error.message}` };
    }
  }

  async run(sessionId, line) {
    const reply = await this.ctx.remote.commands.execute(sessionId, line, []).catch((error) => ({ error }));
    const result = reply.value?.result ?? {
      kind: "error",
      text: reply.error?.message ?? `DSH does not know ${line}`,
    };
    await this.afterCommand(sessionId, line.split(" ")[0], result);
    return result;
  }

  /**
   * Runs only in the page that issued the command, so a rewound message is put back into the input box once.
   */
  async afterCommand(sessionId, name, result) {
    this.answers.set(sessionId, { name, result });
    const state = await this.refresh(sessionId);
    const seq = result.sourceEventSeq;
    if (name !== state.names?.rewind || seq === undefined) return;
    const { text } = await this.read("prompt", sessionId, { seq });
    if (text) this.inputs.get(sessionId)?.(text);
  }

  async refresh(sessionId) {
    const state = await this.read("state", sessionId);
    this.#states.set(sessionId, state);
    for (const listener of this.#listeners) listener();
    return state;
  }

  subscribe = (listener) => {
    this.#listeners.add(listener);
    return () => this.#listeners.delete(listener);
  };

  stateOf = (sessionId) => this.#states.get(sessionId);
}

const useHostState = (host, sessionId) => useSyncExternalStore(host.subscribe, () => host.stateOf(sessionId));
const isCut = (state, seq) => state?.cuts?.some(([first, last]) => first <= seq && seq <= last);

/** The host's answer, or undefined until there is one for this very request. */
function useRead(host, endpoint, sessionId, request) {
  const [latest, setLatest] = useState();
  const asked = JSON.stringify([sessionId, request]);
  useEffect(() => {
    let wanted = sessionId !== undefined;
    if (wanted)
      host.read(endpoint, sessionId, request).then((answer) => wanted && setLatest({ asked, answer }));
    return () => void (wanted = false);
  }, [asked]);
  return latest?.asked === asked ? latest.answer : undefined;
}
