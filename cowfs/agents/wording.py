"""The released name of `cowfs.dialogue.wording`."""

from cowfs.dialogue.wording import *  # noqa: F403
