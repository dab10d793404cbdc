import shlex
import sys
from pathlib import Path

REPOSITORY = Path(__file__).parents[2]
EXAMPLE = REPOSITORY / "examples/agent.py"


def test_the_example_agent_takes_back_a_failed_step_and_hears_of_a_persons_undo(ws):
    def agent(*arguments):
        return ws.sh(shlex.join([sys.executable, str(EXAMPLE), *arguments]))

    ws.sh("echo precious > a")
    ws.mount()
    assert agent("build it", "touch b", "rm a; false") == "rm a; false failed; undo: done"
    assert ws.sh("echo *") == "a b"
    ws.cowfs("undo")
    assert ws.sh("echo *") == "a"
    assert 'Removed:\n  "b"' in agent("go on")


def test_the_docs_show_the_example_as_it_is():
    code = EXAMPLE.read_text().split('"""')[2].strip()
    assert code in (REPOSITORY / "docs/agents.md").read_text()
