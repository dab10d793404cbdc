// What the plugin adds to a conversation: the buttons, the commands' answers and the offer to mount.

// DSH draws the entry with the lowest priority, and throws if two entries for a key have the same one. An
// unusual number avoids a clash with other plugins.
const PRIORITY = -7;
const UNFINISHED = "cowfs-unfinished";
const PROBLEMS = {
  not_mounted: "cowfs is not mounted here: nothing is recorded, so nothing can be undone.",
  dead_mount: "cowfs has stopped answering here: nothing is recorded.",
  underneath:
    "DSH has a shell that is older than the mount. cowfs moves it in before its next command, " +
    "but what a job that is already running changes is not recorded.",
};
const ICONS = {
  undo: "M5.5 2.5 2 6l3.5 3.5M2 6h8a4 4 0 0 1 0 8H6",
  rewind: "M2 2.5v3.2h3.2M2.4 5.7A6 6 0 1 1 2 8.5M8 5v3.3l2.2 1.3",
};
const STROKE = {
  fill: "none",
  stroke: "currentColor",
  strokeWidth: 1.3,
  strokeLinecap: "round",
  strokeLinejoin: "round",
};
const UNDONE = { wholly: "Undone", partly: "Undone in part" };

function Control({ label, caption, ...confirmation }) {
  const [isOpen, setOpen] = useState(false);
  const icon = h(
    "svg",
    { width: 16, height: 16, "aria-hidden": true, ...STROKE },
    h("path", { d: ICONS[confirmation.kind] }),
  );
  const button = h(
    "button",
    { type: "button", className: "cowfs-icon", "aria-label": label, onClick: () => setOpen(true) },
    icon,
    caption,
  );
  return h(
    Fragment,
    null,
    h(Tooltip, { label, side: "bottom" }, button),
    isOpen && h(Confirmation, { ...confirmation, onClose: () => setOpen(false) }),
  );
}

function UndoButton({ host, sessionId, turn, caption }) {
  const undone = UNDONE[useHostState(host, sessionId)?.undone?.[turn]];
  const label = `Undo file changes${undone ? ` (${undone.toLowerCase()})` : ""}`;
  return h(Control, { host, sessionId, kind: "undo", request: { turn }, label, caption: undone ?? caption });
}

const endsInAnswer = (tail) => !tail.branchUnavailable && tail.closing?.finalNode.messageId !== undefined;

function AnswerAction({ host, sessionId, messageId, ...props }) {
  const isOurs = ({ kind, data }) => kind === "turn-tail" && data.closing?.finalNode.messageId === messageId;
  const tail = useRows(props, (rows) => rows.find(isOurs)?.data);
  return tail && endsInAnswer(tail) ? h(UndoButton, { host, sessionId, turn: tail.turn }) : null;
}

const BOUNDARIES = { "turn/start": "start", "step/end": "update", "turn/end": "update" };

/**
 * Adds a row for the buttons to a turn that was stopped or failed, since DSH shows actions only under an
 * answer. A turn that is stopped while it waits for the model does not even get a `turn/end`.
 */
const unfinishedTurns = {
  kind: UNFINISHED,
  target: "chat",
  match: ({ type, data }) => (BOUNDARIES[type] ? { id: String(data.turn), role: BOUNDARIES[type] } : null),
  start: () => ({}),
  update: ({ state }) => state,
  buildViewNode({ key, id, matches }) {
    const { event, location } = matches.at(-1);
    const tail = location.turn?.data.get("turn-tail");
    const visibility = tail && endsInAnswer(tail) ? "hidden" : "visible";
    // DSH puts a turn's error at its last event, and the button belongs after that. `groupTree` keeps the row
    // out of the steps that newer releases fold away.
    const place = { anchorSeq: event.seq + 0.5, location, visibility, groupTree: "turn" };
    return { key, id, kind: UNFINISHED, target: "chat", data: { turn: event.data.turn }, ...place };
  },
};

function UnfinishedTurn({ host, sessionId, node, ...props }) {
  const { turn } = node.data;
  const isLater = ({ kind, data }) => kind === UNFINISHED && data.turn > turn;
  const isLast = useRows(props, (rows) => !rows.some(isLater));
  const isRunning = props.useSession(({ running }) => running) && isLast;
  const button = h(UndoButton, { host, sessionId, turn, caption: "Undo file changes" });
  return isRunning ? null : h("div", { className: UNFINISHED }, button);
}

/**
 * DSH has no slot for actions on a user's message, so this replaces that view and draws DSH's own inside it.
 */
function Prompt({ host, ...props }) {
  const { sessionId, node } = props;
  const isRewound = isCut(useHostState(host, sessionId), node.data.seq);
  const { component } = host.ctx.slots
    .entries("conversation.chat.node")
    .find((entry) => entry.options.key === node.kind && (entry.options.priority ?? 0) > PRIORITY);
  const control = h(Control, {
    host,
    sessionId,
    kind: "rewind",
    request: { seq: node.data.seq },
    label: "Rewind to before this message",
  });
  return h(
    "div",
    { className: isRewound ? undefined : "cowfs-prompt" },
    h(component, props),
    !isRewound && control,
  );
}

const answerText = (outcome) =>
  h("pre", { className: `cowfs-text${outcome?.kind === "error" ? " cowfs-bad" : ""}` }, outcome?.text ?? "…");

/**
 * Shows a command's whole answer. DSH would collapse it to its first line, which hides lists and previews.
 */
const CommandRow = ({ node: { name, args, outcome } }) =>
  h(
    "div",
    { className: "cowfs-row" },
    quiet(`/${name}${(args ?? "").replace(/ --(expect|through) \S+/, "")}`),
    answerText(outcome),
  );

/**
 * The area above the input box. It offers to mount, puts a rewound message back into the box, and dims the
 * rewound messages that DSH still shows.
 */
function Dock({ host, sessionId, session, input, inputActions, ...props }) {
  const state = useHostState(host, sessionId);
  const [dismissed, setDismissed] = useState();
  const [seen, setSeen] = useState();
  useEffect(() => {
    // An undo may also come from a terminal, or from another tab.
    const refresh = () => void host.refresh(sessionId);
    refresh();
    window.addEventListener("focus", refresh);
    return () => window.removeEventListener("focus", refresh);
  }, [sessionId, session.running]);
  useEffect(() => {
    host.inputs.set(sessionId, (text) =>
      inputActions.setDraft(input.draft.trim() ? `${text}\n\n${input.draft}` : text),
    );
    return () => void host.inputs.delete(sessionId);
  }, [sessionId, input.draft]);
  const faded = useRows(props, (rows) =>
    rows
      .filter((row) => row.kind !== "command" && isCut(state, Math.floor(row.anchorSeq)))
      .map((row) => `[data-chat-flow-key="${CSS.escape(row.key)}"] { opacity: 0.35; }`)
      .join("\n"),
  );
  const mount = () => host.run(sessionId, `${state.names.undo} mount`);
  const banner = h(
    "div",
    { className: "cowfs-docked cowfs-banner cowfs-bar", role: "status" },
    h("span", null, PROBLEMS[state?.problem]),
    state?.problem !== "underneath" && h(Button, { size: "sm", variant: "primary", onClick: mount }, "Mount"),
    h(Button, { size: "sm", onClick: () => setDismissed(`${sessionId} ${state.problem}`) }, "Not now"),
  );
  const atStake = h(
    "div",
    { className: "cowfs-docked cowfs-banner cowfs-bar", role: "status" },
    h("span", null, state?.atStake),
    h(Button, { size: "sm", onClick: () => setSeen(state.atStake) }, "Dismiss"),
  );
  // Until a conversation has a message, DSH shows no transcript, and so no command's answer.
  const answer = isBlank(session) && host.answers.get(sessionId);
  const isOurs = answer && Object.values(state?.names ?? {}).includes(answer.name);
  return h(
    Fragment,
    null,
    h("style", null, faded),
    isOurs && h("div", { className: "cowfs-docked cowfs-row", role: "status" }, answerText(answer.result)),
    state?.problem in PROBLEMS && dismissed !== `${sessionId} ${state.problem}` && banner,
    state?.atStake && state.atStake !== seen && atStake,
  );
}
