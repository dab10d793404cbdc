"""The released name of `cowfs.dialogue.methods`."""

from cowfs.dialogue.methods import *  # noqa: F403
