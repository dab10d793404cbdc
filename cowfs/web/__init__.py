"""`cowfs ui`: a page for reviewing turns and taking them back. It is one more client of the service."""
