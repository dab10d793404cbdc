"""cowfs beside a plain directory, other FUSE filesystems and two checkpointers. Run it with scripts/bench."""
