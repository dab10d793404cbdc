"""Reading the history: versions, net changes, references and retention."""
