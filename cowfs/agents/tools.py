"""The released name of `cowfs.dialogue.tools`."""

from cowfs.dialogue.tools import *  # noqa: F403
