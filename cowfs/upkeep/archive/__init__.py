"""`export` and `import`: a history as one file."""
