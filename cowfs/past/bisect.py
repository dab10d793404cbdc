"""Finds the first step after which a command fails, by `git bisect run`'s rules for its exit status."""

import shlex
from collections.abc import Callable

from cowfs.errors import CowfsError
from cowfs.forks.running import NO_SUCH_DIRECTORY
from cowfs.past import execute
from cowfs.past.state import PastState
from cowfs.protocol import past_results

Ref = int | str
OnTrial = Callable[[past_results.Trial], None]
_SKIP = 125
_FILES_LISTED = 100
_START = -1  # the state before the first candidate


class _Search:
    def __init__(self, client: past_results.Service, command: execute.Command, on_trial: OnTrial) -> None:
        self._client, self._command, self._on_trial = client, command, on_trial
        self.trials: list[past_results.Trial] = []

    def test(self, state: PastState, label: str, left: int) -> past_results.Trial:
        title = state.description["title"]
        trial: past_results.Trial = {
            "state": title,
            "label": label,
            "left": left,
            "status": None,
            "verdict": None,
            "gaps": [],
        }
        self._on_trial(trial)
        status, error, _ = execute.run(self._client, state, self._command)
        if error and status == _SKIP and error.code != NO_SUCH_DIRECTORY:
            raise error
        if status >= 128:
            message = f"the search was stopped: the command exited with {status} in the state {title}"
            raise CowfsError("aborted", message, "0 means good, 125 skip, and any other status below 128 bad")
        # A gap affects the verdict if the command read that path, or if the gap has no known path.
        anywhere = [gap for gap in state.description["gaps"] if not gap["path"]]
        trial["status"], trial["gaps"] = status, [*state.problems(with_known=False), *anywhere]
        trial["verdict"] = "good" if status == 0 else "skip" if status == _SKIP else "bad"
        if error:
            trial["error"] = error.message
        self.trials.append(trial)
        self._on_trial(trial)
        return trial

    def narrow(
        self, steps: list[past_results.Candidate], tested: dict[int, past_results.Trial]
    ) -> tuple[int, int]:
        """Returns the indexes of the last passing and the first failing state.

        Any between them were skipped.
        """
        good, bad = _START, len(steps) - 1
        while untested := [index for index in range(good + 1, bad) if index not in tested]:
            index = min(untested, key=lambda each: abs(2 * each - good - bad))
            with PastState.of(self._client, steps[index]["ref"], after=True) as state:
                trial = tested[index] = self.test(state, steps[index]["label"], bad - good)
            good = index if trial["verdict"] == "good" else good
            bad = index if trial["verdict"] == "bad" else bad
        return good, bad


def bisect(
    client: past_results.Service,
    command: execute.Command,
    good: Ref | None,
    bad: Ref | None,
    on_trial: OnTrial,
) -> past_results.Bisected:
    search = _Search(client, command, on_trial)
    # The newer end is opened first, so that steps made from now on are no part of the search.
    with PastState.of(client, bad, after=True) as newest:
        ends = {"good": good, "bad": bad}
        steps: list[past_results.Candidate] = client.call("state.between", ends)["steps"]
        steps = [step for step in steps if step["first"] < newest.description["view"]["point"]]
        if not steps:
            raise CowfsError(
                "no_steps", "no step changed anything between those states", "`cowfs log` lists them"
            )
        first = min(steps, key=lambda step: step["first"])["ref"]
        with PastState.of(client, first if good is None else good, after=good is not None) as oldest:
            tested = {len(steps) - 1: _require(search.test(newest, "", len(steps)), "bad")}
            tested[_START] = _require(search.test(oldest, "", len(steps)), "good")
            last_good, first_bad = search.narrow(steps, tested)
    suspects = steps[last_good + 1 : first_bad + 1]
    is_certain = len(suspects) == 1 and tested[last_good]["verdict"] == "good"
    gaps = [gap for index in (last_good, first_bad) for gap in tested[index]["gaps"]]
    result: past_results.Bisected = {
        "outcome": "done" if is_certain and not gaps else "partial",
        "ref": None,
        "label": "",
        "session": "",
        "suspects": [step["ref"] for step in suspects],
        "alongside": [],
        "files": [],
        "folded": [],
        "total": 0,
        "undo": None,
        "runs": len(search.trials),
        "trials": search.trials,
        "gaps": list({(gap["path"], gap["reason"]): gap for gap in gaps}.values()),
    }
    if is_certain:
        _describe(client, result, steps, first_bad)
    return result


def _require(trial: past_results.Trial, verdict: str) -> past_results.Trial:
    """Raises an error unless this end of the range has the expected verdict.

    The oldest state may be skipped, since that only leaves the first step in doubt.
    """
    if trial["verdict"] == verdict or (trial["verdict"], verdict) == ("skip", "good"):
        return trial
    state = trial["state"] if trial["state"] == "the present" else f"the state {trial['state']}"
    cause = f" ({trial['error']})" if "error" in trial else ""
    gaps = ", ".join(gap["path"] for gap in trial["gaps"][:5] if gap["path"])
    cause += f", where these are not as they were: {gaps}" if gaps else ""
    if verdict == "good":
        raise CowfsError(
            "bad_at_the_start",
            f"the command fails already in {state}, with status {trial['status']}{cause}",
            "`--good REF` names a later state in which it passed; exit 125 where it cannot be tested",
        )
    how = "passes" if trial["verdict"] == "good" else "cannot be tested"
    raise CowfsError(
        "good_at_the_end",
        f"the command {how} in {state}{cause}, so there is no failure to look for",
        "it must exit with 1 to 124 where the fault is; `--bad REF` names an earlier state that has it",
    )


def _describe(
    client: past_results.Service,
    result: past_results.Bisected,
    steps: list[past_results.Candidate],
    index: int,
) -> None:
    """Adds the details of the first bad step to `result`."""
    step = steps[index]
    stat = client.call("diff", {"ref": step["ref"], "stat": True, "fold": True, "limit": _FILES_LISTED})
    result["ref"], result["label"], result["session"] = step["ref"], step["label"], step["session"]
    result["files"], result["total"], result["folded"] = stat["files"], stat["total"], stat["folded"]
    result["undo"] = shlex.join(["cowfs", "undo", step["ref"]])
    result["alongside"] = [other["ref"] for other in steps[index + 1 :] if other["first"] < step["last"]]
