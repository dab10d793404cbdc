"""An agent loop with undo. In a mounted workspace: python agent.py PROMPT COMMAND...

The commands stand in for a model's tool calls. One that fails has its file changes taken back.
"""

import os
import subprocess
import sys

import cowfs

prompt, *commands = sys.argv[1:]

with cowfs.Client(session="my-agent") as client, client.turn(prompt, pid=os.getpid()):
    if notice := client.call("notices", {"session": client.session})["text"]:
        print(notice)  # Send this to the model: a person has undone some of its work.
    for command in commands:
        with client.step(command) as step:
            failed = subprocess.run(command, shell=True).returncode != 0
        if failed:
            report = client.undo(step["id"], agent="my-agent")
            print(f"{command} failed; undo: {report['outcome']}")
