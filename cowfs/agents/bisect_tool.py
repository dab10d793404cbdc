"""The model's `bisect` tool.

It runs a command, so it runs in the caller's process and never in the daemon.
"""

import os
import tempfile
from typing import Any

from cowfs.agents import tools, wording
from cowfs.client import Client
from cowfs.errors import CowfsError
from cowfs.protocol import past_results
from cowfs.text.secrets import mask_contents

_DEFAULT_SECONDS = 300
_OUTPUT_KEPT = 2000


def run(client: Client, given: dict[str, Any]) -> tools.Answer:
    arguments = tools.arguments_of("bisect", given)
    printed: dict[str, str] = {}
    with tempfile.TemporaryFile(buffering=0) as output:

        def keep_output(trial: past_results.Trial) -> None:
            if trial["verdict"]:
                start = max(0, os.fstat(output.fileno()).st_size - _OUTPUT_KEPT)
                printed[trial["verdict"]] = os.pread(output.fileno(), _OUTPUT_KEPT, start).decode(
                    errors="replace"
                )
                output.truncate(output.seek(0))

        def with_output(text: str) -> str:
            last = mask_contents(printed.get("bad", "").strip())
            return (
                f"{text}\nThe end of its output where it failed: {wording.quoted(last, _OUTPUT_KEPT)}"
                if last
                else text
            )

        try:
            found = client.bisect(
                ["sh", "-c", arguments["command"]],
                good=arguments.get("good"),
                bad=arguments.get("bad"),
                output=output,
                timeout=arguments.get("timeout", _DEFAULT_SECONDS),
                on_trial=keep_output,
            )
        except CowfsError as error:
            return {"text": wording.bounded(with_output(wording.error(error))), "is_error": True}
    return {"text": wording.bounded(with_output(_describe(found))), "is_error": found["ref"] is None}


def _describe(found: past_results.Bisected) -> str:
    runs = wording.plural(found["runs"], "run")
    if found["ref"] is None:
        suspects = ", ".join(found["suspects"][: wording.PAGE])
        lines = [f"States had to be skipped ({runs}). The command first fails after one of: {suspects}."]
    else:
        culprit = f"{wording.named(found['ref'])} {wording.label(found['label'])}"
        lines = [f"The command first fails after {culprit} ({runs})."]
        files = found["files"][: wording.PAGE]
        lines += [f"  {wording.quoted(file['path'])} +{file['added']} -{file['removed']}" for file in files]
        lines += wording.and_more(len(files), found["total"])
        if found["alongside"]:
            lines.append(f"Also under way then, so possibly the cause: {', '.join(found['alongside'])}.")
        lines.append(f'diff with ref "{found["ref"]}" shows it, and undo with that ref takes it back.')
    heading = "The result is in doubt, since these were not as they had been:"
    return "\n".join([*lines, *wording.problems(heading, found["gaps"]), "No file was changed."])
