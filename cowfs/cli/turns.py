"""`begin`, `step` and `end` as click knows them. A plain call goes straight to `marking`."""

from cowfs.cli import marking
from cowfs.cli.declaring import command
from cowfs.cli.invocation import Invocation
from cowfs.cli.options import MARKING, SESSION


def _mark(call: Invocation, **given: object) -> int:
    return marking.mark(call, {name: value for name, value in given.items() if value is not None})


begin = command("begin", "", "open a turn", *MARKING)(_mark)
step = command("step", "", "start the open turn's next step", *MARKING)(_mark)
end = command("end", "", "close the open turn", SESSION)(_mark)
