"""The filesystem's state that the next daemon needs in order to carry on with the same mount."""
