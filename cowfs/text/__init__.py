"""Functions on text and names that need no workspace: patches, merges, secrets, times and messages."""
