"""The FUSE filesystem. Only this package imports pyfuse3."""
