"""Taking changes back: a plan, then its application."""
