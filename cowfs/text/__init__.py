"""Pure functions over names and contents: patches, merges, folding and git's index."""
