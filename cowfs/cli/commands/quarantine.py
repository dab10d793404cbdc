"""`quarantine list`, `cat`, `restore` and `purge`."""

from cowfs.cli import restores
from cowfs.cli.decorator import command
from cowfs.cli.invocation import Invocation
from cowfs.cli.options import ALL, OF_SESSION, RESTORING, Option
from cowfs.cli.output import confirm, lists, patches
from cowfs.cli.output.phrases import counted, moment, shell_word, shortened, size
from cowfs.protocol import api


@command("quarantine list", "", "list the files that undos overwrote or removed", OF_SESSION, ALL)
def list_entries(call: Invocation, session: str | None, everything: bool) -> int:
    """No undo or restore destroys a file. Whatever it overwrites or removes is kept here, under an ID."""
    limit = None if call.json or everything else lists.SHORT_LIST
    found: api.Quarantine = call.client().call("quarantine.list", {"session": session, "limit": limit})
    if call.json:
        call.print_json(found)
        return 0
    if not found["entries"]:
        call.out.line(
            f"Nothing of session {session} is in quarantine." if session else "The quarantine is empty."
        )
        return 0
    lists.print_table(
        call.out,
        [
            [
                [(entry["id"], "bold")],
                [(moment(entry["time"]), "dim")],
                [size(entry["size"]) if entry["type"] == "file" else entry["type"]],
                [(shortened(entry["session"], 24), "cyan")],
                [entry["path"]],
            ]
            for entry in found["entries"]
        ],
    )
    lists.print_remainder(call.out, found["total"] - len(found["entries"]))
    first = found["entries"][0]["id"]
    advice = f"`cowfs quarantine cat {first}` prints one; `cowfs quarantine restore {first}` brings it back"
    call.hint(advice, call.out)
    return 0


@command("quarantine cat", "ID", "print a file from the quarantine")
def cat(call: Invocation, operands: list[str]) -> int:
    patches.print_contents(call, call.client().stream("quarantine.cat", {"id": operands[0]}))
    return 0


@command("quarantine restore", "ID", "bring a file back from the quarantine", *RESTORING)
def restore(call: Invocation, operands: list[str], **switches: bool) -> int:
    (entry,) = operands
    return restores.apply(call, switches, "quarantine.restore", {"id": entry}, f"{entry} from quarantine")


@command(
    "quarantine purge",
    "[ID...]",
    "erase files from the quarantine for good",
    OF_SESSION,
    Option("--all", "", "every entry, unless IDs or --session choose some", name="everything"),
    confirm.YES,
)
def purge(call: Invocation, operands: list[str], session: str | None, everything: bool, yes: bool) -> int:
    """It needs IDs, --session or --all. On a terminal it asks before it erases the whole quarantine."""
    client = call.client()
    is_whole = everything and not operands and session is None
    must_ask = is_whole and not yes and confirm.is_on_a_terminal()
    if must_ask and (total := client.call("quarantine.list", {"limit": 1})["total"]):
        confirm.confirm(call, f"Erase the whole quarantine ({counted(total, 'entry', 'entries')})?")
    purged = client.purge(operands or None, session=session, all=is_whole)
    if call.json:
        call.print_json(purged)
        return 0
    entries = counted(purged["purged"], "entry", "entries")
    call.out.line(f"Purged {entries}. The store holds {size(purged['store_size'])}.")
    kept = [
        api.Problem(path=each["path"], reason=f"{each['id']} stays, as {_needed_by(each)[0]} needs it")
        for each in purged["kept"]
    ]
    held = [api.Problem(path=each["path"], reason=each["reason"]) for each in purged["holders"]]
    lists.print_problems(call.out, "kept", "yellow", kept, everything)
    lists.print_problems(call.out, "still held", "yellow", held, everything)
    for _, release in sorted(set(map(_needed_by, purged["kept"]))):
        call.hint(f"`{release}` releases it; then purge again", call.out)
    return 0


def _needed_by(entry: api.KeptEntry) -> tuple[str, str]:
    """What needs the entry, and the command that deletes that."""
    if entry["fork"]:
        return f"fork {entry['fork']}", f"cowfs discard {shell_word(entry['fork'])}"
    return f"checkpoint {entry['checkpoint']}", f"cowfs checkpoint --delete {shell_word(entry['checkpoint'])}"
