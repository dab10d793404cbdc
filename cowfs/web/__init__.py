"""`cowfs ui`: a web page for reviewing turns and undoing them. It uses the daemon through `Client` alone."""
