"""The real directory, reached by descriptor."""
