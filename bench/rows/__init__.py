"""Every row, by the name that selects it."""

from bench.rows import agent, deleting, files, footprint, history, staying

ROWS = {**files.ROWS, **deleting.ROWS, **history.ROWS, **agent.ROWS, **footprint.ROWS, **staying.ROWS}
