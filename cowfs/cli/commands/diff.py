"""`diff`: prints the changes of a turn, a step or a range as a patch."""

from cowfs.cli.decorator import command
from cowfs.cli.invocation import Invocation
from cowfs.cli.options import ALL, NO_IGNORED, SECRETS, Option
from cowfs.cli.output import lists, patches
from cowfs.cli.output.phrases import counted
from cowfs.cli.refs import subject_and_paths
from cowfs.client import join_diff
from cowfs.protocol import api


@command(
    "diff",
    "[REF] [PATH...]",
    "show what a turn, a step or a range changed, as a patch for `git apply`",
    Option("--stat", "", "count the changed lines of each file"),
    Option("--session", "NAME", "all that this session changed, or its part of REF"),
    Option("--fork", "NAME", "what this fork has changed, instead of a REF"),
    NO_IGNORED,
    SECRETS,
    ALL,
)
def diff(
    call: Invocation,
    operands: list[str],
    stat: bool,
    session: str | None,
    fork: str | None,
    no_ignored: bool,
    secrets: bool,
    everything: bool,
) -> int:
    """Where others changed a file in between, the patch holds only this work's lines, or warns.

    It exits with 4, and names them, if the patch lacks some changes.
    """
    for_a_person = not call.json and (call.out.is_terminal or stat)
    options = {
        "stat": stat,
        "session": session,
        "no_ignored": no_ignored or None,
        "secrets": secrets,
        "binary": not for_a_person,
        "fold": for_a_person and not everything,
        "limit": patches.FILES_PER_PAGE,
    }
    client = call.client()
    with subject_and_paths(call, operands, session, fork) as params:
        first: api.Diff = client.call("diff", params | options)
    pages = client.diff_pages(first, params | options)
    files: list[api.FileDiff] = []
    if call.json:
        call.print_json(whole := join_diff(pages))
        return patches.INCOMPLETE if whole["outcome"] == "partial" else 0
    if stat:
        whole = join_diff(pages)
        with patches.pager(call.out) as out:
            patches.print_stat(out, whole["files"], whole["folded"], whole["total"])
        patches.warn_of_omissions(call, [file for file in whole["files"] if "shared" in file])
        return 0
    if first["total"] or first["folded"]:
        with patches.pager(call.out) as out:
            for page in pages:
                patches.print_patch(out, page["patch"])
                files += page["files"]
            if for_a_person:
                lists.print_collapsed(out, first["folded"], "Not shown: ")
        patches.warn_of_omissions(call, files)
    elif for_a_person and not first["gaps"]:
        call.out.line("No changes.")
    for gap in first["gaps"]:
        named = f", such as {gap['paths'][0]}" if gap["paths"] else ""
        call.warn(f"the patch leaves out {counted(gap['count'], 'path')}{named}: {gap['reason']}")
    return patches.INCOMPLETE if first["gaps"] else patches.exit_code(files)
