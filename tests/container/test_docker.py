"""A real PostgreSQL in a rootful container, on a bind-mounted directory of a user's project."""

import glob
import json
import shlex

import pytest
from container.engine import CACHE, PODMAN, bare_system, prepare
from container.sudo_rig import desktop  # noqa: F401
from support.rigs import needs_root

pytestmark = [needs_root, pytest.mark.slow, pytest.mark.timeout(600)]

# As the official image starts: root gives the directory to the server's user, and then becomes that user.
SERVER = """
mkdir -p /app/data; chown dev /app/data; chmod 700 /app/data; chmod 1777 /tmp
exec setpriv --reuid=1000 --regid=1000 --clear-groups bash -ec '
  [ -e /app/data/PG_VERSION ] || initdb --no-sync -D /app/data >/dev/null 2>&1
  pg_ctl -s -w -t 200 -D /app/data -l /tmp/log -o "-k /tmp -c listen_addresses=" start
  psql -qAt -h /tmp -d postgres -c "$0"
  pg_ctl -s -w -t 200 -D /app/data stop' "$0"
"""


def test_a_database_container_works_and_its_changes_are_undone(desktop):  # noqa: F811
    ws = desktop.workspace
    top = bare_system(ws.out / "rootfs", "/app")
    prepare(with_base=False)
    (ws.out / "containers.conf").write_text((CACHE / "containers.conf").read_text())
    programs = max(glob.glob("/usr/lib/postgresql/*/bin"))
    engine = ["env", f"CONTAINERS_CONF={ws.out}/containers.conf", *PODMAN, "--root=/var/lib/containers"]
    run = [*engine, "run", "--rm", "-v=/usr:/usr:ro", f"-v={ws.path}:/app", f"-e=PATH={programs}:/usr/bin"]

    def sql(query, **options):
        command = [*run, "--rootfs", str(top), "bash", "-ec", SERVER, query]
        return desktop.as_root(shlex.join(command), cwd="/", **options)

    desktop.sh("cowfs enable")
    assert "permission denied" in sql("select 1", status=126).lower()

    desktop.sudo("enable")
    sql("create table t as select generate_series(1, 1000)")
    assert desktop.sh("stat -c %u data") == "1000"
    desktop.sh("cowfs begin --label drop")
    assert sql("delete from t; select count(*) from t") == "0"
    desktop.sh("cowfs end")
    assert json.loads(desktop.sh("cowfs show --json"))["coverage"] == "full"
    desktop.sh("cowfs undo")
    assert sql("select count(*) from t") == "1000"

    desktop.sh("cowfs begin --label remove")
    desktop.as_root("ln -s base data/link; chown -h 1000 data/link")
    desktop.sh("cowfs end; cowfs begin")
    desktop.as_root("rm -r data")
    desktop.sh("cowfs end; cowfs undo")
    assert desktop.as_root("find data -not -uid 1000") == ""
    assert sql("select count(*) from t") == "1000"
