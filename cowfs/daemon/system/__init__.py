"""A daemon that runs as root for one user's workspace, as `sudo cowfs enable` sets it up."""
