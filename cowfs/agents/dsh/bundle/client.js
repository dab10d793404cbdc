// The browser half of the plugin. DSH loads one classic script for each package, so it is one file.
window.__ModuleLoader__.load({
  id: "dsh-cowfs",
  factory(require) {
    const { Fragment, createElement: h, useEffect, useState, useSyncExternalStore } = require("react");
    const { Button, Modal, Tooltip } = require("@deepseek-ai/dsh-client-ui-primitives");

    // The lowest is drawn. Two entries for one key at one priority throw, so this is no round number.
    const PRIORITY = -7;
    const MAX_PATCH_LINES = 3000;
    const EFFECTS = {
      added: "bring back",
      modified: "revert",
      deleted: "remove",
      renamed: "move",
      metadata: "reset metadata",
    };
    const ON_CONFLICT = [
      ["", "Change nothing"],
      ["--merge", "Merge text where that is clean"],
      ["--skip-conflicts", "Leave these files, restore the rest"],
      ["--force", "Overwrite them, into quarantine"],
    ];
    const PROBLEMS = {
      not_mounted: "cowfs is not mounted here: nothing is recorded, so nothing can be undone.",
      dead_mount: "cowfs has stopped answering here: nothing is recorded.",
    };
    const ICONS = {
      undo: "M5.5 2.5 2 6l3.5 3.5M2 6h8a4 4 0 0 1 0 8H6",
      rewind: "M2 2.5v3.2h3.2M2.4 5.7A6 6 0 1 1 2 8.5M8 5v3.3l2.2 1.3",
    };
    const STYLE = `
      .cowfs-icon { display: inline-flex; width: 28px; height: 28px; padding: 6px; border: none; border-radius: 28px;
        background: none; color: var(--dsw-alias-label-tertiary); cursor: pointer; }
      .cowfs-icon:hover { background: var(--dsw-alias-interactive-bg-hover); color: var(--dsw-alias-label-secondary); }
      .cowfs-prompt { position: relative; }
      .cowfs-prompt [data-time-hover-root] > :last-child { margin-right: 38px; }
      .cowfs-prompt > .cowfs-icon { position: absolute; right: 0; bottom: 0; }
      div.cowfs-dialog { width: min(760px, 100%); }
      .cowfs-panel { display: flex; flex-direction: column; gap: 12px; font-size: 14px; line-height: 22px;
        color: var(--dsw-alias-label-primary); overflow-wrap: anywhere; }
      .cowfs-dialog .cowfs-panel { max-height: calc(100vh - 240px); overflow-y: auto; }
      .cowfs-panel :is(p, h3, ul) { margin: 0; padding: 0; font-size: inherit; list-style: none; }
      .cowfs-panel h3 { font-weight: 600; }
      .cowfs-panel ul { max-height: 200px; overflow-y: auto; }
      .cowfs-panel li { display: flex; gap: 12px; }
      .cowfs-panel li > :first-child:not(code) { flex: 0 0 76px; }
      .cowfs-panel code, .cowfs-text { font: var(--dsw-font-markdown-code-block-small); line-height: 22px; }
      .cowfs-panel select { font: inherit; margin-left: 8px; }
      .cowfs-quiet { color: var(--dsw-alias-label-tertiary); }
      .cowfs-bad { color: var(--dsw-alias-state-error-primary); white-space: pre-wrap; }
      .cowfs-text { margin: 4px 0 0; padding: 10px 14px; border-radius: 12px; white-space: pre-wrap; overflow-wrap: anywhere;
        border: 1px solid var(--dsw-alias-border-l1); background: var(--dsw-alias-markdown-code-block); }
      .cowfs-row .cowfs-text { max-height: 340px; overflow-y: auto; }
      .cowfs-row { font-size: 14px; color: var(--dsw-alias-label-primary); }
      .cowfs-added { background: color-mix(in srgb, var(--dsw-alias-state-success-primary) 16%, transparent); }
      .cowfs-removed { background: color-mix(in srgb, var(--dsw-alias-state-error-primary) 14%, transparent); }
      .cowfs-file { font-weight: 600; }
      .cowfs-bar { display: flex; align-items: center; gap: 8px; }
      .cowfs-bar > :first-child { flex: 1; }
      .cowfs-banner { box-sizing: border-box; width: calc(100% - 64px); max-width: var(--dsh-composer-card-max-width);
        margin: 0 auto; padding: 4px 6px 4px 12px; border: 1px solid var(--dsw-alias-border-l1); border-radius: 12px;
        background: var(--dsw-specific-tip); font-size: 13px; color: var(--dsw-alias-label-primary); }`;

    const printable = (text) =>
      text.replace(
        /(?!\t)[\p{Cc}\p{Cs}\p{Bidi_Control}]/gu,
        (letter) => `\\u${letter.charCodeAt(0).toString(16).padStart(4, "0")}`,
      );
    const plural = (count, noun) => `${count.toLocaleString("en")} ${noun}${count === 1 ? "" : "s"}`;
    const quiet = (text) => h("span", { className: "cowfs-quiet" }, text);
    const alert = (text) => text && h("p", { className: "cowfs-bad", role: "alert" }, text);
    const path = (name) => h("code", null, printable(name));

    /** The host half, and what it last said of each session. */
    class Host {
      #listeners = new Set();
      #states = new Map();
      inputs = new Map();

      constructor(ctx) {
        this.ctx = ctx;
      }

      async read(endpoint, sessionId, request = {}) {
        try {
          // Listing its commands makes DSH load a session that is only on disk.
          await this.ctx.remote.commands.list(sessionId);
          const reply = await this.ctx.connection.rpc.call("/cowfs", endpoint, { ...request, sessionId });
          return reply.ok ? reply.value : { refusal: reply.error.message };
        } catch (error) {
          return { refusal: `DSH does not answer: ${error.message}` };
        }
      }

      async run(sessionId, line) {
        const reply = await this.ctx.remote.commands
          .execute(sessionId, line, [])
          .catch((error) => ({ error }));
        const result = reply.value?.result ?? {
          kind: "error",
          text: reply.error?.message ?? `DSH does not know ${line}`,
        };
        await this.afterCommand(sessionId, line.split(" ")[0], result);
        return result;
      }

      /** Only the page that ran a rewind gets here, and only then: so the message comes back once. */
      async afterCommand(sessionId, name, { sourceEventSeq: seq }) {
        const state = await this.refresh(sessionId);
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

    const useHostState = (host, sessionId) =>
      useSyncExternalStore(host.subscribe, () => host.stateOf(sessionId));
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

    function Section({ title, rows, total = rows.length }) {
      if (total === 0) return null;
      const items = rows.map((cells, index) => h("li", { key: index }, ...cells));
      const more =
        total > rows.length &&
        h("li", null, h("code", { className: "cowfs-quiet" }, `and ${total - rows.length} more`));
      return h("section", { "aria-label": title }, title && h("h3", null, title), h("ul", null, items, more));
    }

    const problems = (title, found) =>
      h(Section, { title, rows: found.map((each) => [path(each.path), quiet(printable(each.reason))]) });

    function Patch({ patch }) {
      const lines = patch.trimEnd().split("\n");
      let isInHunk = false;
      const shown = lines.slice(0, MAX_PATCH_LINES).flatMap((line, key) => {
        const isHeading = line.startsWith("diff --git ");
        isInHunk = !isHeading && (isInHunk || line.startsWith("@@"));
        if (!isHeading && !isInHunk && /^(index|---|\+\+\+) /.test(line)) return [];
        const kind = isHeading
          ? "file"
          : (isInHunk && { "+": "added", "-": "removed" }[line[0]]) || (line[0] === " " ? "same" : "quiet");
        return [h("div", { key, className: `cowfs-${kind}` }, printable(line.replace(/\r$/, "")))];
      });
      const more =
        lines.length > MAX_PATCH_LINES && quiet(`and ${plural(lines.length - MAX_PATCH_LINES, "more line")}`);
      return h(
        "section",
        { "aria-label": "Diff" },
        h("h3", null, "Diff"),
        h("div", { className: "cowfs-text" }, shown, more),
      );
    }

    function Report({ report }) {
      const changes = report.changes.map((change) => {
        const name = change.path + (change.type === "directory" ? "/" : "");
        return [quiet(EFFECTS[change.kind]), path(change.from ? `${change.from} → ${name}` : name)];
      });
      const trees = report.folded.map(({ path: tree, counts }) => [
        quiet("inside"),
        path(`${tree}/`),
        quiet(`+${counts.added} ~${counts.modified} -${counts.deleted}`),
      ]);
      const omitted = (report.files ?? [])
        .filter((file) => file.omitted)
        .map((file) => ({ path: file.path, reason: file.omitted }));
      const gaps = report.gaps.map((gap) => ({
        path: gap.paths.join(", "),
        reason: `${gap.reason} (${plural(gap.count, "path")})`,
      }));
      return h(
        Fragment,
        null,
        problems("Cannot be brought back", [...gaps, ...report.failures]),
        h(Section, { title: "Files", rows: [...changes, ...trees], total: report.total + trees.length }),
        h(Section, {
          title: "Goes to quarantine",
          rows: report.quarantined.map((each) => [path(each)]),
          total: report.quarantined_total,
        }),
        problems("Notes", report.notes),
        report.patch && h(Patch, { patch: report.patch }),
        problems("Not in the diff", omitted),
      );
    }

    function Dialog({ title, action, onConfirm, onClose, children }) {
      const [isBusy, setBusy] = useState(false);
      const confirm = () => {
        setBusy(true);
        onConfirm().finally(() => setBusy(false));
      };
      const footer = h(
        Fragment,
        null,
        h(Button, { variant: "outline", autoFocus: true, onClick: onClose }, "Cancel"),
        h(Button, { variant: "primary", disabled: !onConfirm || isBusy, onClick: confirm }, action),
      );
      return h(
        Modal,
        { open: true, title, onClose, footer, className: "cowfs-dialog" },
        h("div", { className: "cowfs-panel" }, children),
      );
    }

    function Confirmation({ host, sessionId, kind, request, onClose }) {
      const [onConflict, setOnConflict] = useState("");
      const [keepFiles, setKeepFiles] = useState(false);
      const [failures, setFailures] = useState([]);
      const plan = useRead(host, kind, sessionId, { ...request, onConflict, attempt: failures.length });
      const { report, target, refusal } = plan ?? {};
      const line = keepFiles ? plan?.conversationLine : report?.outcome !== "conflict" && plan?.line;
      const run = async () => {
        const result = await host.run(sessionId, line);
        if (result.kind === "success" || onConflict === "--skip-conflicts") onClose();
        else setFailures([...failures, result.text]);
      };
      const choices = ON_CONFLICT.map(([value, label]) => h("option", { key: value, value }, label));
      const files = h(
        Fragment,
        null,
        alert(refusal),
        plan?.coverage && plan.coverage !== "full" && alert(`Coverage: ${plan.coverage}. ${plan.gap ?? ""}`),
        report && problems("Conflicts", report.conflicts),
        (onConflict || report?.conflicts.length > 0) &&
          h(
            "label",
            null,
            "On a conflict",
            h(
              "select",
              { value: onConflict, onChange: (event) => setOnConflict(event.target.value) },
              choices,
            ),
          ),
        plan &&
          !refusal &&
          (!report || report.outcome === "nothing"
            ? h("p", null, "There are no files to restore.")
            : h(Report, { report })),
      );
      const isRewind = kind === "rewind";
      return h(
        Dialog,
        {
          title: isRewind ? "Rewind to before this message?" : "Undo this turn's file changes?",
          action: isRewind ? "Rewind" : "Undo",
          onConfirm: line ? run : undefined,
          onClose,
        },
        alert(failures.at(-1)),
        !plan && quiet("Working out what would change…"),
        target &&
          h(
            "p",
            null,
            `The model forgets ${target.removed === 1 ? "this message" : `your last ${target.removed} messages`} and all that followed. This one returns to the input box.`,
          ),
        target &&
          h(
            "label",
            null,
            h("input", { type: "checkbox", checked: keepFiles, onChange: () => setKeepFiles(!keepFiles) }),
            " Conversation only: leave the files as they are",
          ),
        !keepFiles && files,
      );
    }

    function Control({ label, ...confirmation }) {
      const [isOpen, setOpen] = useState(false);
      const stroke = {
        fill: "none",
        stroke: "currentColor",
        strokeWidth: 1.3,
        strokeLinecap: "round",
        strokeLinejoin: "round",
      };
      const icon = h(
        "svg",
        { width: 16, height: 16, "aria-hidden": true, ...stroke },
        h("path", { d: ICONS[confirmation.kind] }),
      );
      const button = h(
        "button",
        { type: "button", className: "cowfs-icon", "aria-label": label, onClick: () => setOpen(true) },
        icon,
      );
      return h(
        Fragment,
        null,
        h(Tooltip, { label, side: "bottom" }, button),
        isOpen && h(Confirmation, { ...confirmation, onClose: () => setOpen(false) }),
      );
    }

    const UndoButton = ({ host, sessionId, messageId }) =>
      h(Control, { host, sessionId, kind: "undo", request: { messageId }, label: "Undo file changes" });

    /** A user's message has no slot for actions, so this takes its seat and draws DSH's own view inside. */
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

    /** DSH folds a command's answer to its first line, which would hide lists and previews. */
    function CommandRow({ node: { name, args, outcome } }) {
      const text = h(
        "pre",
        { className: `cowfs-text${outcome?.kind === "error" ? " cowfs-bad" : ""}` },
        outcome ? outcome.text : "…",
      );
      return h(
        "div",
        { className: "cowfs-row" },
        quiet(`/${name}${(args ?? "").replace(/ --expect \S+/, "")}`),
        text,
      );
    }

    /** Sits above the input box: offers to mount, refills the box, and fades what DSH still shows of a rewind. */
    function Dock({ host, sessionId, session, input, inputActions }) {
      const state = useHostState(host, sessionId);
      const [failure, setFailure] = useState();
      const [dismissed, setDismissed] = useState();
      useEffect(() => void host.refresh(sessionId), [sessionId, session.running]);
      useEffect(() => {
        host.inputs.set(sessionId, (text) =>
          inputActions.setDraft(input.draft.trim() ? `${text}\n\n${input.draft}` : text),
        );
        return () => void host.inputs.delete(sessionId);
      }, [sessionId, input.draft]);
      const rewound = session.chat.nodes
        .values()
        .filter((node) => node.kind !== "command" && isCut(state, node.anchorSeq));
      const faded = rewound.map(
        (node) => `[data-chat-flow-key="${CSS.escape(node.key)}"] { opacity: 0.35; }`,
      );
      const mount = () =>
        host
          .run(sessionId, `${state.names.undo} mount`)
          .then((result) => setFailure(result.kind === "error" && result.text));
      const banner = h(
        "div",
        { className: "cowfs-banner cowfs-bar", role: "status" },
        alert(failure) || h("span", null, PROBLEMS[state?.problem]),
        h(Button, { size: "sm", variant: "primary", onClick: mount }, "Mount"),
        h(Button, { size: "sm", onClick: () => setDismissed(sessionId) }, "Not now"),
      );
      return h(
        Fragment,
        null,
        h("style", null, faded.join("\n")),
        state?.problem in PROBLEMS && dismissed !== sessionId && banner,
      );
    }

    function Quarantine({ host, useSessions }) {
      const { current: sessionId, byId } = useSessions((sessions) => sessions);
      const [results, setResults] = useState([]);
      const [chosen, choose] = useState();
      const listing = useRead(host, "quarantine", sessionId, { attempt: results.length });
      const titleOf = ({ session }) =>
        printable(byId[session.split("/")[0]]?.displayTitle ?? (session || "Edits outside any session"));
      const entriesOf = ({ entries, total }) =>
        h(Section, {
          total,
          rows: entries.map((entry) => [
            path(entry.path),
            quiet(entry.type === "file" ? plural(entry.size, "byte") : entry.type),
          ]),
        });
      const clear = async () => {
        setResults([...results, await host.run(sessionId, chosen.line)]);
        choose(undefined);
      };
      const result = results.at(-1);
      return h(
        "div",
        { className: "cowfs-panel" },
        h("h3", null, "Quarantine"),
        h(
          "p",
          { className: "cowfs-quiet" },
          `Whatever an undo or a rewind overwrote or removed in ${printable(listing?.workspace ?? "the open conversation's workspace")} is kept here.`,
        ),
        sessionId === undefined && h("p", null, "Open a conversation to see it."),
        alert(listing?.refusal),
        result && (result.kind === "error" ? alert(result.text) : h("p", { role: "status" }, result.text)),
        listing?.groups?.length === 0 && h("p", null, "The quarantine is empty."),
        listing?.groups?.map((group) =>
          h(
            "div",
            { key: group.session, role: "group", "aria-label": titleOf(group) },
            h(
              "div",
              { className: "cowfs-bar" },
              h("h3", null, titleOf(group)),
              quiet(plural(group.total, "path")),
              h(Button, { size: "sm", variant: "outline", onClick: () => choose(group) }, "Clear"),
            ),
            entriesOf(group),
          ),
        ),
        chosen &&
          h(
            Dialog,
            {
              title: `Erase ${plural(chosen.total, "path")} for good?`,
              action: "Erase",
              onConfirm: clear,
              onClose: () => choose(undefined),
            },
            h("p", null, `These are from "${titleOf(chosen)}". Redo will not be able to bring them back.`),
            entriesOf(chosen),
          ),
      );
    }

    function start(ctx) {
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
      ctx.on("command/executed", (sessionId, name, result) =>
        host.afterCommand(sessionId, `/${name}`, result),
      );
      seat("conversation.chat.assistant-actions", { id: "cowfs", order: 20 }, UndoButton);
      seat("conversation.input.dock", { id: "cowfs", order: -10 }, Dock);
      seat("settings.section", { id: "cowfs", order: 90, label: "Quarantine" }, Quarantine);
      for (const key of ["user", "steering"])
        seat("conversation.chat.node", { key, priority: PRIORITY, locale: "conversation" }, Prompt);
      for (const key of ["undo", "rewind", "cowfs-undo", "cowfs-rewind"])
        seat("conversation.chat.commandview", { key, priority: -PRIORITY }, CommandRow);
    }

    return { apply: (ctx) => void ctx.inject(["slots", "connection", "remote", "remote.commands"], start) };
  },
});
