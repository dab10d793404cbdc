"""`cowfs commit`: a git commit of just one turn's changes."""
