"""`quarantine list`, `cat`, `restore` and `purge`."""

from argparse import Namespace

from cowfs import api
from cowfs.cli import history, listing, restoring
from cowfs.cli.invocation import Invocation
from cowfs.cli.phrases import counted, moment, shortened, size


def list_entries(call: Invocation, args: Namespace) -> int:
    limit = None if call.json or args.all else listing.SHORT_LIST
    found: api.Quarantine = call.client().call("quarantine.list", {"session": args.session, "limit": limit})
    if call.json:
        call.print_json(found)
        return 0
    if not found["entries"]:
        call.out.line(
            f"Nothing of session {args.session} is in quarantine."
            if args.session
            else "The quarantine is empty."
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


def cat(call: Invocation, args: Namespace) -> int:
    history.print_contents(call, call.client().stream("quarantine.cat", {"id": args.operands[0]}))
    return 0


def restore(call: Invocation, args: Namespace) -> int:
    (entry,) = args.operands
    return restoring.apply(call, args, "quarantine.restore", {"id": entry}, f"{entry} from quarantine")


def purge(call: Invocation, args: Namespace) -> int:
    purged = call.client().purge(args.operands or None, session=args.session)
    if call.json:
        call.print_json(purged)
        return 0
    entries = counted(purged["purged"], "entry", "entries")
    call.out.line(f"Purged {entries}. The store holds {size(purged['store_size'])}.")
    reason = "its bytes stay in the store, as a named checkpoint or a turn that is not undone needs them"
    held = [api.Problem(path=path, reason=reason) for path in purged["still_held"]]
    listing.print_problems(call.out, "still held", "yellow", held, args.all)
    return 0
