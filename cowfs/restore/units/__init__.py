"""Plans for files that are restored together or not at all: repositories, databases and dependency trees.

Throughout this package, "the work" means the changes that are being undone. "Kept" changes are those that
others made since the work began, which the restore must leave in place.
"""
