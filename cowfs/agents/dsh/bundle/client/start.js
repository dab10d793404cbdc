// Registers each component of the plugin in its slot of DSH's page.

function start(ctx, { rows, locale }) {
  const host = new Host(ctx);
  const seat = (name, options, component) =>
    ctx.slots.inject(name, () =>
      ctx.slots.register({ name, ...options, inject: () => ({ host }) }, component),
    );
  ctx.effect(() => {
    const style = document.head.appendChild(
      Object.assign(document.createElement("style"), { textContent: STYLE }),
    );
    return () => style.remove();
  });
  ctx.on("command/executed", (sessionId, name, result) => host.afterCommand(sessionId, `/${name}`, result));
  rows.register(unfinishedTurns);
  seat("conversation.chat.node", { key: UNFINISHED }, UnfinishedTurn);
  seat("conversation.chat.assistant-actions", { id: "cowfs", order: 20 }, AnswerAction);
  seat("conversation.input.dock", { id: "cowfs", order: -10 }, Dock);
  seat("settings.section", { id: "cowfs", order: 90, label: "Quarantine" }, Quarantine);
  for (const key of ["user", "steering"])
    seat("conversation.chat.node", { key, priority: PRIORITY, locale }, Prompt);
  for (const key of ["undo", "rewind", "cowfs-undo", "cowfs-rewind"])
    seat("conversation.chat.commandview", { key, priority: -PRIORITY }, CommandRow);
}

function apply(ctx) {
  whenChatIsThere(ctx, ["slots", "connection", "remote", "remote.commands"], start);
}
