"""A data directory of MySQL or MariaDB."""

from cowfs.units.kind import Directory, Kind


class MySQL(Kind):
    name = "mysql"
    title = "MySQL or MariaDB data directory"
    servers = ("mysqld", "mariadbd")

    def is_top(self, directory: Directory) -> bool:
        # InnoDB's system tablespace, or Aria's control file in a MariaDB that runs without InnoDB.
        return directory.has(b"mysql") and (directory.has(b"ibdata1") or directory.has(b"aria_log_control"))

    def is_scratch(self, path: bytes, size: int) -> bool:
        is_for_people = b"/" not in path and path.endswith((b".err", b".pid", b".sock.lock"))
        return is_for_people or path in (b"ib_buffer_pool", b"ibtmp1")
