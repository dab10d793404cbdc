"""Using a past state from the caller's own process: checkout, exec, bisect and commit."""
