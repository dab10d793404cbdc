"""The history on disk. Only this package imports lmdb."""
