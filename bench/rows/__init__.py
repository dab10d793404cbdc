"""The benchmark's rows, by the names that `--rows` takes. A row is a group of related measurements."""

from bench.rows import adopting, agent, deleting, files, footprint, forks, history, past, resets, staying

ROWS = {
    **files.ROWS,
    **deleting.ROWS,
    **history.ROWS,
    **past.ROWS,
    **forks.ROWS,
    **adopting.ROWS,
    **resets.ROWS,
    **agent.ROWS,
    **footprint.ROWS,
    **staying.ROWS,
}
