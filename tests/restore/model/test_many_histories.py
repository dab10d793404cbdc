"""The model's rules again, with no mount and no Hypothesis, so that thousands of histories can run.

COWFS_HISTORIES=0-5000 runs those seeds at each level of the thresholds. A history that fails is cut down,
and printed with its seed.
"""

import os
import random

import pytest
from restore.model.model import KEEP_TURNS, Model
from restore.model.operations import aim, perform
from restore.model.snapshots import Scanner
from restore.model.thresholds import LEVELS, forced
from restore.model.unmounted import scratch_directory, served

SEEDS = range(*map(int, os.environ.get("COWFS_HISTORIES", "0-80").split("-")))
ONCE_FAILED = [4505]
RULES_PER_HISTORY = 12


class History(Model):
    def __init__(self, first, evicting):
        super().__init__()
        self.evicting, self.story = evicting, []
        self.note = self.story.append
        self.watch(path := self.cleanup.enter_context(scratch_directory()))
        self.operate(first, lambda function, arguments: perform(function, arguments, path))
        self.note(f"# the history begins, evicting={evicting}")
        serving = served(path, keep_turns=KEEP_TURNS if evicting else None)
        self.client, self.editing = self.cleanup.enter_context(serving)

    def mount(self):
        pass

    def operate(self, numbers, how=None):
        self.redoable.clear()
        for number in numbers:
            if aimed := aim(number, self.now):
                self.note(f"    {aimed[0].__name__}{tuple(aimed[1])!a}")
                (how or self.editing.perform)(*aimed)
                self.now = self.scanner.scan()

    def expect(self, snapshot):
        assert Scanner(self.scanner.directory).scan().visible() == snapshot.visible()

    def allows(self, rule):
        needs = {"redo": self.redoable, "purge": self.redoable, "restore_a_checkpoint": self.checkpoints}
        needs |= {"turn": True, "a_person_edits": True, "collect": self.evicting}
        return needs.get(rule, self.effective)


def script(seed):
    """The first files, whether turns are evicted, and each rule with its arguments."""
    rng = random.Random(seed)

    def numbers(most=4):
        return [rng.randrange(1 << 20) for _ in range(rng.randint(1, most))]

    def which():
        return rng.choice([0, 1, 2, rng.randrange(1000)])

    def either():
        return rng.random() < 0.5

    rules = {
        "turn": (6, lambda: ([numbers() for _ in numbers(2)], rng.randrange(10))),
        "a_person_edits": (1, lambda: (numbers(),)),
        "undo_the_newest": (2, lambda: (either(),)),
        "undo_any": (
            3,
            lambda: (which(), rng.choice(["force", "skip_conflicts", "merge", "keep_times"]), either()),
        ),
        "take_back_one_path": (
            2,
            lambda: (which(), which(), rng.choice(["undo", "restore"]), either(), either()),
        ),
        "restore": (2, lambda: (which(), either())),
        "restore_a_checkpoint": (1, lambda: (which(),)),
        "stack_restores_and_redo_them": (2, lambda: ([which() for _ in numbers(3)],)),
        "redo": (3, tuple),
        "purge": (1, lambda: (which(), either())),
        "collect": (0.5, tuple),
    }
    drawn = rng.choices(list(rules), [weight for weight, _ in rules.values()], k=RULES_PER_HISTORY - 2)
    return numbers(8), rng.random() < 0.25, [(rule, rules[rule][1]()) for rule in ["turn", "turn", *drawn]]


def failure(first, evicting, rules):
    """What went wrong, with the story up to then; or None."""
    history = History(first, evicting)
    try:
        try:
            for rule, arguments in rules:
                if history.allows(rule):
                    getattr(history, rule)(*arguments)
        finally:
            history.teardown()
    except Exception as error:
        error.add_note("\n".join(history.story))
        return error
    return None


def shortened(first, evicting, rules):
    for index in reversed(range(len(rules))):
        if failure(first, evicting, fewer := rules[:index] + rules[index + 1 :]):
            rules = fewer
    return first, evicting, rules


@pytest.mark.timeout(120 + len(SEEDS))
@pytest.mark.parametrize("level", LEVELS)
def test_many_random_histories(root, level):
    with forced(level):
        for seed in (*ONCE_FAILED, *SEEDS):
            if failure(*script(seed)):
                error = failure(*shortened(*script(seed)))
                error.add_note(f"seed {seed}")
                raise error


def test_an_edit_is_taken_back_though_one_of_the_files_names_has_gone_since(root):
    with scratch_directory() as path:
        (path / "a").write_text("old")
        os.link(path / "a", path / "b")
        with served(path) as (client, editing):
            with client.turn():
                editing.write("a", 9, 1)
            editing.remove("b")
            assert client.undo(1)["outcome"] == "done"
        assert [(each.name, each.read_text()) for each in path.iterdir()] == [("a", "old")]


def test_a_step_that_only_a_later_step_blocked_goes_back_with_its_turn(root):
    with scratch_directory() as path:
        (path / "a").mkdir()
        with served(path) as (client, editing):
            with client.turn():
                with client.step():
                    editing.rename("a", "b")
                with client.step():
                    editing.remove("b")
            assert client.undo("1.1", skip_conflicts=True)["outcome"] == "partial"
            assert client.undo()["outcome"] == "done"
        assert os.listdir(path) == ["a"]


def test_an_edit_is_taken_back_under_a_name_that_the_file_was_given_since(root):
    with scratch_directory() as path:
        (path / "a").write_text("old")
        with served(path) as (client, editing):
            with client.turn():
                editing.write("a", 9, 1)
                editing.link("a", "b")
            editing.remove("a")
            editing.link("b", "c")
            assert client.undo(1)["outcome"] == "done"
        assert [(each.name, each.read_text()) for each in path.iterdir()] == [("c", "old")]
