// The page of DSH's settings that lists the quarantine, brings entries back and erases them.

const ENTRIES_PER_PAGE = 50;

function factsOf({ type, size, time, restore, turns = [] }) {
  const when = new Date(time * 1000).toLocaleString([], { dateStyle: "medium", timeStyle: "short" });
  const cause = turns.length ? `turn ${turns.join(", ")}, taken back by ${restore}` : `restore ${restore}`;
  return [when, cause, type === "file" ? plural(size, "byte") : type].join(" · ");
}

function Group({ group, title, onClear, onBringBack, onMore }) {
  const small = (label, onClick) => h(Button, { size: "sm", variant: "outline", onClick }, label);
  const row = (entry) =>
    h(
      "li",
      { key: entry.id, className: "cowfs-entry" },
      h("div", null, path(entry.path), quiet(factsOf(entry))),
      small("Bring back", () => onBringBack(entry)),
    );
  const unlisted = group.total - group.entries.length;
  return h(
    "div",
    { role: "group", "aria-label": title },
    h(
      "div",
      { className: "cowfs-bar" },
      h("h3", null, title),
      quiet(plural(group.total, "path")),
      small("Clear", onClear),
    ),
    h("ul", null, group.entries.map(row)),
    unlisted > 0 && small(`Show more (${unlisted.toLocaleString("en")} left)`, onMore),
  );
}

function Quarantine({ host, useSessions }) {
  const sessionId = useSessions(openSessionOf);
  const byId = useSessions((sessions) => sessions.byId);
  const [results, setResults] = useState([]);
  const [limit, setLimit] = useState(ENTRIES_PER_PAGE);
  const [toClear, setToClear] = useState();
  const [toBring, setToBring] = useState();
  const [listing, setListing] = useState();
  // The old list stays until the new one is there, which keeps the scroll position.
  const newest = useRead(host, "quarantine", sessionId, { limit, attempt: results.length });
  useEffect(() => void (newest && setListing(newest)), [newest]);
  const titleOf = ({ session }) =>
    printable(byId[session.split("/")[0]]?.displayTitle ?? (session || "Edits outside any session"));
  const close = () => [setToClear, setToBring].forEach((set) => set(undefined));
  const finish = (result) => {
    setResults([...results, result]);
    close();
  };
  const result = results.at(-1);
  const workspace = printable(listing?.workspace ?? "the open conversation's workspace");
  return h(
    "div",
    { className: "cowfs-panel" },
    h("h3", null, "Quarantine"),
    quiet(`Whatever an undo or a rewind overwrote or removed in ${workspace} is kept here.`),
    sessionId === undefined && h("p", null, "Open a conversation to see it."),
    alert(listing?.refusal),
    result && h("div", { role: "status", className: "cowfs-result" }, answerText(result)),
    listing?.groups?.length === 0 && h("p", null, "The quarantine is empty."),
    listing?.groups?.map((group) =>
      h(Group, {
        key: group.session,
        group,
        title: titleOf(group),
        onClear: () => setToClear(group),
        onBringBack: setToBring,
        onMore: () => setLimit(2 * limit),
      }),
    ),
    toBring &&
      h(Confirmation, {
        host,
        sessionId,
        kind: "bring",
        request: { id: toBring.id },
        onClose: close,
        onDone: finish,
      }),
    toClear &&
      h(
        Dialog,
        {
          title: `Erase ${plural(toClear.total, "path")} for good?`,
          action: "Erase",
          onConfirm: () => host.run(sessionId, toClear.line).then(finish),
          onClose: close,
          pinned: h(
            "p",
            null,
            `These are from "${titleOf(toClear)}". Redo will not be able to bring them back.`,
          ),
        },
        h(Section, {
          total: toClear.total,
          rows: toClear.entries.map((entry) => [path(entry.path), quiet(factsOf(entry))]),
        }),
      ),
  );
}
