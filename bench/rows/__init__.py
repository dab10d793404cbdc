"""Every row, by the name that selects it."""

from bench.rows import agent, deleting, files, footprint, history, past, staying

ROWS = {
    **files.ROWS,
    **deleting.ROWS,
    **history.ROWS,
    **past.ROWS,
    **agent.ROWS,
    **footprint.ROWS,
    **staying.ROWS,
}
