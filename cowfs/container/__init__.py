"""`cowfs entrypoint`: a container's first process."""
