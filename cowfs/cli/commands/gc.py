"""`check`, which verifies the store, and `gc`, which drops history that is past its limits."""

from collections.abc import Mapping
from typing import Any

from cowfs.cli import all_workspaces
from cowfs.cli.decorator import command
from cowfs.cli.invocation import Invocation
from cowfs.cli.options import ALL, Option
from cowfs.cli.output import lists
from cowfs.cli.output.phrases import counted, size
from cowfs.client import Client
from cowfs.protocol import api


@command("check", "", "verify that the history is undamaged", ALL)
def check(call: Invocation, everything: bool) -> int:
    """It reads every record and saved file, names what is damaged, and then exits with 1."""
    result = call.client().check()
    examined = f"{counted(result['records'], 'record')} and {counted(result['chunks'], 'chunk')}"
    if call.json:
        call.print_json(result)
    elif result["ok"]:
        call.out.line(("The store is sound", "green"), f": checked {examined}.")
    else:
        found = counted(len(result["problems"]), "problem")
        call.out.line(("The store is damaged", "red"), f": {found} in {examined}.")
        problems = [
            api.Problem(path=" ".join(filter(None, (damage["ref"], damage["path"]))), reason=damage["reason"])
            for damage in result["problems"]
        ]
        lists.print_problems(call.out, "damaged", "red", problems, everything)
        call.hint("a restore leaves these paths as they are, names them, and restores the others", call.out)
    return 0 if result["ok"] else 1


@command(
    "gc",
    "",
    "drop history past its limits, and free disk",
    Option("--all", "", "in every workspace that `cowfs workspaces` lists", name="every_one"),
)
def gc(call: Invocation, every_one: bool) -> int:
    """The limits are the settings max_store_size, keep_originals, keep_turns and keep_age."""
    if every_one:
        return all_workspaces.for_each(
            call,
            ("mounted", "unmounted"),
            lambda each: Client(each["path"], store=each["store"]).gc(),
            lambda result: _collected(result, with_notice=True),
        )
    result = call.client().gc()
    if call.json:
        call.print_json(result)
    else:
        call.out.line(_collected(result))
    return 0


def _collected(result: Mapping[str, Any], with_notice: bool = False) -> str:
    sizes = f"{size(result['size_before'])} to {size(result['store_size'])}"
    evicted = counted(result["evicted_turns"], "turn")
    if versions := result.get("expired_versions"):
        evicted += f" and the contents of {counted(versions, 'version')}"
    notice = result.get("expiry_notice") if with_notice else None
    warning = f" However, {notice['text']}." if notice else ""
    return f"Evicted {evicted}. The store went from {sizes}.{warning}"
