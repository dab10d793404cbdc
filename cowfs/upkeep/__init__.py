"""Maintenance of the store: chunking, garbage collection, checks, repair and crash recovery."""
