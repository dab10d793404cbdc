"""What a model or a chat asks of cowfs, and the words that it gets back. Built on the protocol alone."""
