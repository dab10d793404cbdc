"""The control socket's protocol: parameters, results, and one connection to a daemon."""
