// Takes the place of `window.__ModuleLoader__.load` in the plugin's client.js, and shows it the pinned DSH's
// page with the API of DSH 0.1.6 to 0.2. Whatever those releases dropped is missing.
function loadAsInNewerDsh({ id, factory }) {
  const newerSession = ({ chat, composerPhase, ...session }) => ({ ...session, blank: composerPhase === "blank" });

  const lists = new WeakMap();
  function newerList(list) {
    const { current, byId, ...rest } = list;
    const retained = ([id, row]) => [id, { ...row, retainedBy: id === current ? { mainView: 1 } : {} }];
    if (!lists.has(list))
      lists.set(list, { ...rest, byId: Object.fromEntries(Object.entries(byId).map(retained)) });
    return lists.get(list);
  }

  const newerProps = (props) => ({
    ...props,
    session: props.session && newerSession(props.session),
    useSession: (select) => props.useSession((session) => select(newerSession(session))),
    useChat: (select) => props.useSession(({ chat }) => select(chat)),
    useSessions: (select) => props.useSessions((list) => select(newerList(list))),
  });

  const newerScope = (scope) => ({
    connection: scope.connection,
    remote: scope.remote,
    uiConversation: { events: scope.conversationEvents },
    effect: (start) => scope.effect(start),
    on: (name, listener) => scope.on(name, listener),
    slots: {
      inject: (name, start) => scope.slots.inject(name, start),
      entries: (name) => scope.slots.entries(name),
      register({ locale, ...options }, component) {
        const translations = locale === "chat" ? { locale: "conversation" } : {};
        return scope.slots.register({ ...options, ...translations }, (props) => component(newerProps(props)));
      },
    },
  });

  const newerContext = (ctx) => ({
    inject(services, start) {
      if (services.includes("conversationEvents")) return;
      const older = services.map((name) => (name === "uiConversation" ? "conversationEvents" : name));
      ctx.inject(older, (scope) => start(newerScope(scope)));
    },
  });

  window.__ModuleLoader__.load({
    id,
    factory: (require) => ({ apply: (ctx) => factory(require).apply(newerContext(ctx)) }),
  });
}
