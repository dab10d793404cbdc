import json
import os
import subprocess
from pathlib import Path

import pytest

import cowfs

pytestmark = pytest.mark.slow


def test_the_gui_spells_a_further_roots_paths_as_people_know_them():
    script = """
        const { forPeople } = await import(process.argv[1]);
        console.log(JSON.stringify(forPeople(JSON.parse(process.argv[2]), "/home/a/project")));
    """
    module = Path(cowfs.__file__).parent / "agents/dsh/bundle/text.js"
    result = {"changes": [{"path": "../.bashrc", "from": "..x"}], "paths": ["../../b/f"], "label": "../l"}
    command = ["node", "--input-type=module", "-e", script, module, json.dumps(result)]
    shown = json.loads(subprocess.check_output(command, env={**os.environ, "HOME": "/home/a"}))
    assert shown == {
        "changes": [{"path": "~/.bashrc", "from": "..x"}],
        "paths": ["/home/b/f"],
        "label": "../l",
    }
