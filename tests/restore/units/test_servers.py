"""Real database servers, running and stopped. Each keeps its files in `data`, and is reached by a socket."""

import contextlib
import os
import pwd
import shutil
import subprocess
import sys
from urllib.parse import quote_plus

import duckdb
import pymongo
import pytest
from support.scenes import done
from workspaces import eventually

pytestmark = pytest.mark.slow


def program(name):
    """scripts/setup puts what Debian lacks, or would start as a service, in the virtual environment."""
    found = shutil.which(name, path=f"{sys.prefix}/servers/bin:{os.environ['PATH']}:/usr/sbin")
    return found or (pytest.fail if os.environ.get("CI") else pytest.skip)(f"needs {name}")


def output(*command):
    return subprocess.run(command, capture_output=True, text=True, check=True, timeout=60).stdout


class Server:
    """Holds a set of numbers, and has each on the disk by the time it has stopped."""

    def __init__(self, ws):
        self.data, self.socket, self.log = ws / "data", ws.out / "server.sock", ws.out / "server.log"
        self.data.mkdir()

    def answers(self):
        assert self.process.poll() is None, self.log.read_text()
        with contextlib.suppress(subprocess.CalledProcessError, pymongo.errors.PyMongoError):
            return self.socket.exists() and self.numbers() is not None

    @contextlib.contextmanager
    def running(self, *prefix):
        with open(self.log, "w") as log:
            self.process = subprocess.Popen([*prefix, *self.command()], cwd="/", stdout=log, stderr=log)
        try:
            eventually(self.answers, seconds=90)
            yield self.process.pid
        finally:
            self.process.terminate()
            self.process.wait(90)
        assert self.process.returncode == 0, self.log.read_text()

    def add_and_stop(self, number):
        """Returns the numbers that it found."""
        with self.running():
            found = self.numbers()
            self.add(number)
        return found


class MariaDB(Server):
    kind = "mysql"

    def __init__(self, ws):
        super().__init__(ws)
        small = ("--innodb-log-file-size=4M", "--innodb-buffer-pool-size=8M")
        self.options = ("--no-defaults", f"--datadir={self.data}", *small)
        output(program("mariadb-install-db"), *self.options, "--skip-test-db")

    def command(self):
        user = f"--user={pwd.getpwuid(os.geteuid()).pw_name}"
        return program("mariadbd"), *self.options, user, f"--socket={self.socket}", "--skip-networking"

    def ask(self, statement):
        return output(program("mariadb"), "--no-defaults", "-S", self.socket, "-BNe", statement)

    def add(self, number):
        self.ask(f"create database n{number}; create table n{number}.t as select {number} x")

    def numbers(self):
        return {
            int(self.ask(f"select x from {name}.t")) for name in self.ask("show databases like 'n%'").split()
        }


class MongoDB(Server):
    kind = "mongodb"

    def command(self):
        return program("mongod"), "--dbpath", self.data, "--bind_ip", self.socket, "--nounixsocket"

    def client(self):
        return pymongo.MongoClient(f"mongodb://{quote_plus(str(self.socket))}", timeoutMS=30_000)

    def add(self, number):
        with self.client() as client:
            client.app[f"n{number}"].insert_one({"x": number})

    def numbers(self):
        with self.client() as client:
            return {client.app[name].find_one()["x"] for name in client.app.list_collection_names()}


class RedisSnapshot(Server):
    kind = "redis"
    persistence = ("--save", "3600 1")

    def command(self):
        listening = ("--port", "0", "--unixsocket", self.socket)
        return program("redis-server"), "--dir", self.data, *listening, *self.persistence

    def ask(self, *words):
        return output(program("redis-cli"), "-e", "-s", self.socket, *words)

    def add(self, number):
        self.ask("sadd", "numbers", str(number))

    def numbers(self):
        return set(map(int, self.ask("smembers", "numbers").split()))


class RedisAppendOnly(RedisSnapshot):
    persistence = ("--save", "", "--appendonly", "yes")

    def add(self, number):
        """A rewrite replaces every file, and the manifest that lists them."""
        self.ask("bgrewriteaof")
        eventually(lambda: "aof_rewrite_in_progress:0" in self.ask("info", "persistence"), seconds=60)
        super().add(number)


def states(report):
    return [(unit["kind"], unit["goes_back"]) for unit in report["units"]]


@pytest.mark.timeout(400)
@pytest.mark.parametrize("kind", [MariaDB, MongoDB, RedisSnapshot, RedisAppendOnly])
def test_a_server_s_files_go_back_whole_and_only_while_it_is_stopped(ws, kind):
    server = kind(ws)
    server.add_and_stop(1)
    with ws.mount().client.turn() as turn:
        server.add_and_stop(2)
    with server.running() as pid:
        server.add(3)
        for flags, status in ([], 3), (["--skip-conflicts"], 4), (["--force"], 4):
            report = ws.json("restore", turn["id"], *flags, status=status)
            assert states(report) == [(server.kind, False)] and report["changes"] == []
            assert pid in [holder["pid"] for holder in report["units"][0]["holders"]]
        assert server.numbers() == {1, 2, 3}
    report = ws.json("undo", turn["id"], "--skip-conflicts", status=4)
    assert states(report) == [(server.kind, False)] and report["changes"] == []
    assert states(done(ws.json("undo", turn["id"], "--force"))) == [(server.kind, True)]
    assert server.add_and_stop(4) == {1}


def test_a_redis_whose_snapshot_was_deleted_would_overwrite_the_one_that_returns(ws):
    server = RedisSnapshot(ws)
    server.add_and_stop(1)
    ws.mount()
    with server.running() as pid:
        ws.turn("rm data/dump.rdb")
        assert f"(pid {pid})" in ws.json("undo", status=3)["conflicts"][0]["reason"]


def test_duckdb_goes_back_with_its_log_and_only_while_it_is_closed(ws):
    def numbers_after(*statements):
        with duckdb.connect(ws / "app.db") as connection:
            for statement in statements:
                connection.execute(statement)
            return [x for (x,) in connection.execute("select x from t order by x").fetchall()]

    numbers_after("create table t as select 1 x")
    with ws.mount().client.turn() as turn:
        numbers_after("create table u(x int)", "insert into t values (2)")
    with duckdb.connect(ws / "app.db", read_only=True):
        assert f"(pid {os.getpid()})" in ws.json("undo", "--force", status=4)["failures"][0]["reason"]
    numbers_after("pragma disable_checkpoint_on_shutdown", "insert into u values (1)")
    assert states(ws.json("undo", turn["id"], status=3)) == [("duckdb", False)]
    done(ws.json("undo", turn["id"], "--force"))
    assert not (ws / "app.db.wal").exists() and numbers_after() == [1]
