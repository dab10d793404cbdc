"""`restart`: replaces the daemon of a mount without unmounting it."""

from cowfs.cli.decorator import command
from cowfs.cli.invocation import Invocation
from cowfs.cli.options import SETTINGS
from cowfs.cli.setting_flags import given_settings


@command("restart", "[DIR]", "replace the daemon without unmounting", *SETTINGS)
def restart(call: Invocation, operands: list[str], **options: object) -> int:
    """Run it after an upgrade, or to apply new settings. Calls wait for a moment, and open turns stay open.

    The config file is read again. The flags of the mount still hold, unless they are given anew here.
    """
    from cowfs.daemon import launch

    if operands:
        call.enter(operands[0])
    status = launch.restart(call.directory, given_settings(call, options))
    if call.json:
        call.print_json(status)
        return 0
    now = f"It is now version {status['version']}, pid {status['pid']}."
    call.out.line("Restarted the daemon of ", (status["workspace"], "bold"), f". {now}")
    for warning in status["warnings"]:
        call.out.labelled("warning", "yellow", warning)
    return 0
