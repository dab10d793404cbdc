"""Runs every command in the `console` blocks of docs/guide.md, in one shell, and compares what it prints.

After changing a message, `UPDATE_GUIDE=1 scripts/test tests/docs` writes the new output into the guide.
"""

import os
import re
import subprocess
from pathlib import Path

import pytest
from workspaces import COMMAND_SECONDS, environment

GUIDE = Path(__file__).parents[2] / "docs/guide.md"
CONSOLE_BLOCK = re.compile(r"(?<=^```console\n).*?(?=^```$)", re.DOTALL | re.MULTILINE)
COMMAND = re.compile(r"^\$ (.*)$", re.MULTILINE)
END_OF_OUTPUT = "\x1e"

PROJECT = """
git init -q -b main
cat >cart.py <<END
def total(prices, discount=0):
    subtotal = sum(prices)
    return subtotal * (1 - discount)
END
echo 'from cart import total; assert total([10, 10], 0.5) == 10' >test_cart.py
printf '%s\\n' .env data/ >.gitignore
printf '%s\\n' 'Call the supplier' 'Count the stock' 'Order boxes' 'Open on Monday' >notes.txt
git add -A
git commit -qm 'Start the shop'
echo STRIPE_KEY=example >.env
mkdir data
printf '%s\\n' id,total 1,20 >data/orders.csv
"""

# What differs from one run to the next. Everything else must match exactly.
VARYING = {
    "<time>": r"\b(\d{4}-\d\d-\d\d )?\d\d:\d\d:\d\d\b",
    "<pid>": r"(?<=\bpid )\d+|(?<=\n) +\d+(?=  bash\b)",
    "<hash>": r"\b[0-9a-f]{7,40}\b",
}


def steady(text):
    for placeholder, pattern in VARYING.items():
        text = re.sub(pattern, placeholder, text)
    return text


def outputs_of(commands, ws):
    """What each command prints on either stream, with the scratch paths replaced by a user's."""
    variables = {**environment(ws.root), "LANG": "C.UTF-8", "PYTHONDONTWRITEBYTECODE": "1"}
    variables["PATH"] = f"{Path(__file__).parent}:{variables['PATH']}"
    subprocess.run(["bash", "-ec", PROJECT], cwd=ws.path, env=variables, check=True)
    # The mark keeps the command's status, so that the guide can show it with `echo $?`.
    script = f"mark() {{ local status=$?; printf '{END_OF_OUTPUT}'; return $status; }}\n"
    script += "".join(f"{command}\nmark\n" for command in commands)
    printed = subprocess.run(
        ["bash", "-c", script],
        cwd=ws.path,
        env=variables,
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        timeout=3 * COMMAND_SECONDS,
    ).stdout
    for scratch, shown in [
        (ws.path, "/home/me/shop"),
        (variables["HOME"], "/home/me"),
        (variables["COWFS_HOME"], "/home/me/.local/state/cowfs"),
    ]:
        printed = printed.replace(str(scratch), shown)
    *outputs, rest = printed.split(END_OF_OUTPUT)
    assert (len(outputs), rest) == (len(commands), ""), printed
    return outputs


@pytest.mark.timeout(400)
def test_the_guide_shows_what_its_commands_print(ws):
    written = GUIDE.read_text()
    commands = [command for block in CONSOLE_BLOCK.findall(written) for command in COMMAND.findall(block)]
    assert commands
    outputs = iter(outputs_of(commands, ws))

    def replay(block):
        return "".join(f"$ {command}\n{next(outputs)}" for command in COMMAND.findall(block[0]))

    actual = CONSOLE_BLOCK.sub(replay, written)
    if os.environ.get("UPDATE_GUIDE"):
        GUIDE.write_text(actual)
    else:
        assert steady(actual) == steady(written), "to accept this: UPDATE_GUIDE=1 scripts/test tests/docs"


def test_only_times_pids_and_hashes_may_differ():
    assert steady("09:14:05 pid 12 at fdd8486") == steady("23:00:59 pid 3456 at 35a4703")
    assert steady("Undid turn 1: 2 reverted") != steady("Undid turn 1: 3 reverted")
