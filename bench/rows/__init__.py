"""Every row, by the name that selects it."""

from bench.rows import agent, files, footprint, history

ROWS = {**files.ROWS, **history.ROWS, **agent.ROWS, **footprint.ROWS}
