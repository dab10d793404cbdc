"""The released name of `cowfs.dialogue.notices`."""

from cowfs.dialogue.notices import *  # noqa: F403
