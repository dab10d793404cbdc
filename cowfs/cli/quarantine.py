"""`quarantine list`, `cat`, `restore` and `purge`."""

from cowfs import api
from cowfs.cli import history, listing, restoring
from cowfs.cli.declaring import command
from cowfs.cli.invocation import Invocation
from cowfs.cli.options import ALL, OF_SESSION, RESTORING
from cowfs.cli.phrases import counted, moment, shortened, size


@command("quarantine list", "", "list what restores displaced", OF_SESSION, ALL)
def list_entries(call: Invocation, session: str | None, everything: bool) -> int:
    limit = None if call.json or everything else listing.SHORT_LIST
    found: api.Quarantine = call.client().call("quarantine.list", {"session": session, "limit": limit})
    if call.json:
        call.print_json(found)
        return 0
    if not found["entries"]:
        call.out.line(
            f"Nothing of session {session} is in quarantine." if session else "The quarantine is empty."
        )
        return 0
    listing.print_table(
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
    listing.print_remainder(call.out, found["total"] - len(found["entries"]))
    first = found["entries"][0]["id"]
    advice = f"`cowfs quarantine cat {first}` prints one; `cowfs quarantine restore {first}` brings it back"
    call.hint(advice, call.out)
    return 0


@command("quarantine cat", "ID", "print a displaced file")
def cat(call: Invocation, operands: list[str]) -> int:
    history.print_contents(call, call.client().stream("quarantine.cat", {"id": operands[0]}))
    return 0


@command("quarantine restore", "ID", "bring a displaced file back", *RESTORING)
def restore(call: Invocation, operands: list[str], **switches: bool) -> int:
    (entry,) = operands
    return restoring.apply(call, switches, "quarantine.restore", {"id": entry}, f"{entry} from quarantine")


@command("quarantine purge", "[ID...]", "erase those files, or all, for good", OF_SESSION, ALL)
def purge(call: Invocation, operands: list[str], session: str | None, everything: bool) -> int:
    purged = call.client().purge(operands or None, session=session)
    if call.json:
        call.print_json(purged)
        return 0
    entries = counted(purged["purged"], "entry", "entries")
    call.out.line(f"Purged {entries}. The store holds {size(purged['store_size'])}.")
    reason = "its bytes stay in the store, as a named checkpoint or a turn that is not undone needs them"
    held = [api.Problem(path=path, reason=reason) for path in purged["still_held"]]
    listing.print_problems(call.out, "still held", "yellow", held, everything)
    return 0
