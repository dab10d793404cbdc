// The confirmation of an undo, a rewind or a return from quarantine: its plan, and the command that runs it.

const MAX_DIFF_LINES = 3000;
const EFFECTS = {
  added: "bring back",
  modified: "revert",
  deleted: "remove",
  renamed: "move",
  metadata: "metadata",
};
const ON_CONFLICT = [
  ["", "Change nothing"],
  ["--merge", "Merge text where that is clean"],
  ["--skip-conflicts", "Leave these files, restore the rest"],
  ["--force", "Overwrite them, into quarantine"],
];
const RESOLVED = { "--merge": "it will be merged", "--force": "it will be overwritten, into quarantine" };
const QUESTIONS = {
  undo: { title: "Undo this turn's file changes?", action: "Undo" },
  rewind: { title: "Rewind to before this message?", action: "Rewind" },
  bring: { title: "Bring this back from quarantine?", action: "Bring back" },
};
const LINE_STYLES = { "+": "added", "-": "removed", " ": "same" };

function Diff({ files }) {
  const lines = files.flatMap(({ path: name, hunks = [], binary, omitted }) => {
    const body = hunks.flatMap((hunk) => [
      ["quiet", `line ${hunk.new_start || hunk.old_start}`],
      ...hunk.lines.map((line) => [LINE_STYLES[line[0]] ?? "quiet", line.replace(/\r$/, "")]),
    ]);
    const instead = omitted ? `Not shown: ${omitted}` : binary && "Binary contents";
    return instead || body.length ? [["file", name], ...(instead ? [["quiet", instead]] : body)] : [];
  });
  if (lines.length === 0) return null;
  const shown = lines
    .slice(0, MAX_DIFF_LINES)
    .map(([style, text], key) => h("div", { key, className: `cowfs-${style}` }, printable(text)));
  const more =
    lines.length > shown.length && quiet(`and ${plural(lines.length - shown.length, "more line")}`);
  return h(
    "section",
    { "aria-label": "Diff" },
    h("h3", null, "Diff"),
    h("div", { className: "cowfs-text" }, shown, more),
  );
}

function totalsOf({ counts, conflicts, failures, quarantined_total: quarantined }) {
  const parts = [
    [counts.added, "to bring back"],
    [counts.modified, "to revert"],
    [counts.deleted, "to remove"],
    [quarantined, "to quarantine"],
    [conflicts.length, "in conflict"],
    [failures.length, "that cannot be restored"],
  ];
  const text = parts.flatMap(([count, words]) => (count ? [`${count.toLocaleString("en")} ${words}`] : []));
  return text.join(", ") || "There are no files to restore.";
}

function Report({ report }) {
  const inConflict = new Set(report.conflicts.map((conflict) => conflict.path));
  const restored = report.changes.filter((change) => !inConflict.has(change.path));
  const changes = restored.map((change) => {
    const name = change.path + (change.type === "directory" ? "/" : "");
    return [quiet(EFFECTS[change.kind]), path(change.from ? `${change.from} → ${name}` : name)];
  });
  const trees = report.folded.map(({ path: tree, counts }) => [
    quiet("inside"),
    path(`${tree}/`),
    quiet(`+${counts.added} ~${counts.modified} -${counts.deleted}`),
  ]);
  const gaps = report.gaps.map((gap) => ({
    path: gap.paths.join(", "),
    reason: `${gap.reason} (${plural(gap.count, "path")})`,
  }));
  const byOthers = (report.meanwhile ?? []).map(({ paths, program, command }) => ({
    path: paths.join(", "),
    reason: `by ${program || "an unknown program"}; \`${command}\` takes this back`,
  }));
  const unlisted = report.total - report.changes.length;
  return h(
    Fragment,
    null,
    problems("Cannot be brought back", [...gaps, ...report.failures]),
    problems("Stays changed", report.left),
    problems("Changed by other processes meanwhile, and stays", byOthers),
    h(Section, { title: "Git", rows: (report.git ?? []).map(({ text }) => [printable(text)]) }),
    h(Section, {
      title: "Taken whole or not at all",
      rows: (report.units ?? []).map((unit) => [
        path(unit.path),
        quiet(`${unit.title}: ${unit.goes_back ? "goes back" : "stays"}`),
      ]),
    }),
    h(Section, {
      title: "Files",
      rows: [...changes, ...trees],
      total: changes.length + trees.length + unlisted,
    }),
    h(Section, {
      title: "Goes to quarantine",
      rows: report.quarantined.map((each) => [path(each)]),
      total: report.quarantined_total,
    }),
    problems("Notes", report.notes),
    h(Diff, { files: report.files ?? [] }),
  );
}

/** `original` are the conflicts of the plan without a choice. They stay listed once a choice resolves them. */
function Conflicts({ report: { conflicts: remaining, ways_out: safe }, original, choice, onChoice }) {
  const resolved = (RESOLVED[choice] ? original : [])
    .filter(({ path: name }) => !remaining.some((each) => each.path === name))
    .map((each) => ({ ...each, reason: `${each.reason}; ${RESOLVED[choice]}` }));
  const conflicts = [...remaining, ...resolved];
  if (!choice && conflicts.length === 0) return null;
  const isOffered = ([flag]) =>
    !flag || flag === choice || !safe || safe.includes(flag.slice(2).replace("-", "_"));
  const options = ON_CONFLICT.filter(isOffered).map(([value, label]) =>
    h("option", { key: value, value }, label),
  );
  const select = h("select", { value: choice, onChange: (event) => onChoice(event.target.value) }, options);
  return h(
    "div",
    { className: "cowfs-conflicts" },
    problems("Conflicts", conflicts),
    h("label", null, "On a conflict", select),
  );
}

function RewindChoice({ target: { removed }, keepFiles, onChange }) {
  const forgotten = removed === 1 ? "this message" : `your last ${removed} messages`;
  return h(
    Fragment,
    null,
    h("p", null, `The model forgets ${forgotten} and all that followed. This one returns to the input box.`),
    h(
      "label",
      null,
      h("input", { type: "checkbox", checked: keepFiles, onChange }),
      " Conversation only: leave the files as they are",
    ),
  );
}

function Confirmation({ host, sessionId, kind, request, onClose, onDone = onClose }) {
  const [onConflict, setOnConflict] = useState("");
  const [keepFiles, setKeepFiles] = useState(false);
  const [failures, setFailures] = useState([]);
  const plan = useRead(host, kind, sessionId, { ...request, onConflict, attempt: failures.length });
  const { target, refusal } = plan ?? {};
  const [original, setOriginal] = useState([]);
  useEffect(() => void (plan?.report && !onConflict && setOriginal(plan.report.conflicts)), [plan]);
  const report = keepFiles ? undefined : plan?.report;
  const line = keepFiles ? plan?.conversationLine : report?.outcome !== "conflict" && plan?.line;
  const run = async () => {
    const result = await host.run(sessionId, line);
    if (result.kind === "success") return onDone(result);
    // A choice made for the old conflicts must not silently cover new ones.
    setOnConflict("");
    setFailures([...failures, result.text.replace("hint: preview it again", "This is the new plan.")]);
  };
  const totals = plan && !refusal && (report ? totalsOf(report) : "There are no files to restore.");
  const hasGap = plan?.coverage && plan.coverage !== "full";
  const pinned = h(
    Fragment,
    null,
    alert(failures.at(-1)),
    !plan && quiet("Working out what would change…"),
    !keepFiles && totals && h("p", { className: "cowfs-totals" }, totals),
    !keepFiles && alert(refusal),
    !keepFiles && hasGap && alert(`Coverage: ${plan.coverage}. ${plan.gap ?? ""}`),
    report && h(Conflicts, { report, original, choice: onConflict, onChoice: setOnConflict }),
    target && h(RewindChoice, { target, keepFiles, onChange: () => setKeepFiles(!keepFiles) }),
  );
  return h(
    Dialog,
    { ...QUESTIONS[kind], onConfirm: line ? run : undefined, onClose, pinned },
    report && h(Report, { report }),
  );
}
