"""A git directory, whatever it is called. A restore divides it further, ref by ref."""

from cowfs.units.kind import Directory, Kind


class Git(Kind):
    name = "git"
    title = "git repository"

    def is_top(self, directory: Directory) -> bool:
        # The three that git itself looks for. With reftable, HEAD and refs/ are still there as stubs.
        return directory.has(b"HEAD") and directory.has(b"objects") and directory.has(b"refs")
