"""Real SQLite and LMDB through a real mount. test_planner.py has the rules for every kind of unit."""

import sqlite3

import lmdb
import pytest
from support.scenes import done, entry, refused

CREATE = "sqlite3 db 'pragma journal_mode=wal; create table t(x); insert into t values (1)'"


def leaving_the_log(statement):
    return f"sqlite3 db '.dbconfig no_ckpt_on_close on' '{statement}'"


def rows(ws):
    return ws.sh("cp db* $OUT; cd $OUT; sqlite3 db 'pragma integrity_check; select x from t'; rm db*").split()


def test_an_open_database_is_named_and_no_hint_would_harm_it(ws):
    ws.sh(CREATE)
    ws.mount()
    app = sqlite3.connect(ws / "db", isolation_level=None)
    app.execute("select * from t").fetchall()
    ws.turn("sqlite3 db 'delete from t'")
    said = ws.cowfs("undo", status=3).stdout
    assert "(pid " in said and "--skip-conflicts" in said and "--force" not in said and "--merge" not in said
    assert "restart it" in done(ws.client.undo(force=True))["notes"][0]["reason"]
    app.execute("insert into t values (2)")
    app.close()
    assert rows(ws) == ["ok", "1"]


def test_a_file_comes_out_of_the_quarantine_with_its_unit(ws):
    ws.sh(CREATE)
    ws.mount().turn(f"sqlite3 db 'insert into t values (2)'; {leaving_the_log('insert into t values (3)')}")
    done(ws.client.undo())
    assert rows(ws) == ["ok", "1"]
    done(ws.client.call("quarantine.restore", {"id": entry(ws, "db-wal")}))
    assert rows(ws) == ["ok", "1", "2", "3"]


def test_the_name_of_a_database_stands_for_its_log(ws):
    ws.sh(CREATE)
    turn = ws.mount().turn(leaving_the_log("insert into t values (2)"))
    done(ws.client.undo(turn, ["db"]))
    assert rows(ws) == ["ok", "1"]


def test_a_unit_that_fails_halfway_is_taken_back(ws):
    ws.sh(f"{CREATE}; {leaving_the_log('insert into t values (2)')}")
    ws.mount().turn(f"sqlite3 db 'insert into t values (3)'; {leaving_the_log('insert into t values (4)')}")
    ws.sh("chattr +i $UNDER/db-wal")
    try:
        with refused("unavailable"):
            ws.client.undo()
    finally:
        ws.sh("chattr -i $UNDER/db-wal")
    assert rows(ws) == ["ok", "1", "2", "3", "4"]


def test_a_conflict_names_the_latest_work_and_not_an_undo_that_was_taken_back(ws):
    ws.sh("echo MANIFEST-000002 >CURRENT")
    first = ws.mount().turn("echo 1 >000003.log")
    done(ws.client.undo())
    done(ws.client.redo())
    later = ws.turn("rm 000003.log; echo 1 >000004.ldb")
    assert f"in turn {later}; this LevelDB" in ws.cowfs("undo", first, status=3).stdout


@pytest.mark.parametrize("options", [{}, {"subdir": False}, {"writemap": True}], ids=str)
def test_lmdb_goes_back_whole_and_only_while_it_is_closed(ws, options):
    def opened():
        return lmdb.open(str(ws / "db"), map_size=1 << 20, **options)

    def keys_after_putting(*keys):
        with opened() as environment, environment.begin(write=bool(keys)) as transaction:
            for key in keys:
                transaction.put(key, key * 5000)
            return [key for key, _ in transaction.cursor()]

    keys_after_putting(b"a")
    with ws.mount().client.turn() as first:
        keys_after_putting(b"b")
    with ws.client.turn() as later:
        keys_after_putting(b"c")
    assert "goes back only whole" in ws.cowfs("undo", first["id"], status=3).stdout
    with opened():
        assert "is open in" in ws.cowfs("undo", later["id"], status=3).stdout
    assert keys_after_putting() == [b"a", b"b", b"c"]
    done(ws.client.undo(first["id"], force=True))
    assert keys_after_putting(b"d") == [b"a", b"d"]
