"""Pure functions over paths and contents: patches, merges and folding."""
