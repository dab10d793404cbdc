"""Best of N: python best_of_n.py DIRECTORY TESTS ATTEMPT...

Each ATTEMPT is a shell command that stands in for an agent. They all run at once, each in a fork of
DIRECTORY. Of those after which the command TESTS passes, the one with the shortest patch is adopted.
"""

import asyncio
import os
import sys
from subprocess import DEVNULL

from cowfs import aio


async def attempt(client, name, script, tests):
    await client.run_in_fork(name, ["sh", "-c", script], stdin=DEVNULL, stdout=DEVNULL)
    patch = (await client.diff(fork=name))["patch"]
    # The tests get a fork of the fork, so that what they leave behind is not adopted.
    await client.fork(f"{name}-tests", parent=name)
    tested = await client.run_in_fork(f"{name}-tests", ["sh", "-c", tests], stdin=DEVNULL, stdout=DEVNULL)
    await client.discard(f"{name}-tests")
    return {"name": name, "passed": tested["status"] == 0, "lines": patch.count("\n"), "script": script}


async def main(directory, tests, *scripts):
    async with aio.mount(directory) as client:
        forks = {f"try-{os.getpid()}-{number}": script for number, script in enumerate(scripts, 1)}
        for name in forks:
            await client.fork(name)
        results = await asyncio.gather(*(attempt(client, *each, tests) for each in forks.items()))
        for each in results:
            print(f"{'passed' if each['passed'] else 'failed'} {each['lines']:5} lines  {each['script']}")
        winner = min((each for each in results if each["passed"]), key=lambda e: e["lines"], default=None)
        if winner is None:
            sys.exit("No attempt passed. `cowfs forks` lists them.")
        if (await client.adopt(winner["name"]))["outcome"] not in ("done", "nothing"):
            sys.exit(f"The winner was not fully adopted. `cowfs adopt {winner['name']}` says why.")
        await client.discard(*forks)
        print(f"Adopted: {winner['script']}")


asyncio.run(main(*sys.argv[1:]))
