"""Git's view of the history: repositories as they were, their events, and ignored paths."""
