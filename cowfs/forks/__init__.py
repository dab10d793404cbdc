"""Writable copies of a state: their records and layers in the store, and running commands in them."""
