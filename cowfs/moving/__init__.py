"""Moving a history to a copy of its tree, as one archive."""
