"""Seeded property tests of all that decodes outside input. FUZZ_EXAMPLES=N runs more, with fresh seeds."""

import contextlib
import json
import os
import zlib

import msgspec
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as some
from rpc.wires import code_of, request

from cowfs import CowfsError
from cowfs.agents.methods import METHODS as AGENT_METHODS
from cowfs.daemon import server
from cowfs.rpc.dispatch import METHODS
from cowfs.store import journal, records
from cowfs.store.reasons import Reason

EXAMPLES = int(os.environ.get("FUZZ_EXAMPLES", 0))
fuzz = settings(
    max_examples=EXAMPLES or 150,
    derandomize=not EXAMPLES,
    database=None,
    deadline=None,
    suppress_health_check=list(HealthCheck),
)
TEXT = some.text(some.sampled_from('[]{}"\\a/.\0\n é\udc80\ud800') | some.characters(), max_size=12)
SCALARS = some.none() | some.booleans() | some.integers() | some.floats(allow_nan=False, allow_infinity=False)
VALUES = some.recursive(
    SCALARS | TEXT, lambda inner: some.lists(inner, max_size=3) | some.dictionaries(TEXT, inner, max_size=3)
)
PLAUSIBLE = some.sampled_from(
    ["last", "1", "1.1", "1.0", "0", "-1", "r1", "r0", "q9", "good", "f", "d/g", "d", "link", ".", "..",
     "/", "", "²", "٣", "9" * 30, "1." + "9" * 30, "r" + "9" * 30, "q" + "9" * 18, "x" * 200, "é" * 200,
     "\U0001f600" * 200, "d/" * 3000]
)  # fmt: skip
NUMBERS = some.sampled_from([0, 1, 2, 3, -1, 2**31 - 1, 2**32, 2**62, 2**63, 2**64])


@some.composite
def damaged(draw, originals):
    data = bytearray(draw(originals))
    for _ in range(draw(some.integers(1, 3))):
        start = draw(some.integers(0, len(data)))
        data[start : start + draw(some.integers(0, 4))] = draw(some.binary(max_size=4))
    return bytes(data)


def depth_of(value):
    inner = value.values() if isinstance(value, dict) else value if isinstance(value, list) else None
    return 0 if inner is None else 1 + max(map(depth_of, inner), default=0)


@fuzz
@given(VALUES, some.integers(0, 18))
def test_a_message_is_refused_for_its_real_depth_alone(value, wrappers):
    for _ in range(wrappers):
        value = [value]
    line = json.dumps(value).encode()
    if depth_of(value) <= server.MAX_NESTING:
        assert server.decode(line) == json.loads(line)
    else:
        with pytest.raises(CowfsError, match="nests deeper"):
            server.decode(line)


@fuzz
@given(some.binary() | damaged(VALUES.map(lambda value: json.dumps(request("log", n=value)).encode())))
def test_any_line_is_a_request_or_a_named_error(line):
    try:
        method, params = server.unpack(server.decode(line))
    except CowfsError as error:
        assert error.code in ("bad_request", "too_large", "usage")
    else:
        assert (type(method), type(params)) == (str, dict)


def values_for(field):
    """Mostly of the right type, so that the call gets past its checks."""
    kind = str(field.type)
    text = PLAUSIBLE | TEXT
    fitting = [
        strategy
        for word, strategy in (("bool", some.booleans()), ("int", NUMBERS), ("str", text))
        if word in kind
    ]
    return some.lists(some.one_of(fitting), max_size=3) if "list" in kind else some.one_of(fitting)


@some.composite
def calls(draw):
    name = draw(some.sampled_from([*METHODS, *AGENT_METHODS]))
    if name in AGENT_METHODS:
        keys = some.sampled_from(
            ["session", "event", "harness", "payload", "tool", "arguments", "name", "pid"]
        )
        return name, draw(some.dictionaries(keys, PLAUSIBLE | VALUES, max_size=4))
    fields = msgspec.structs.fields(METHODS[name].params)
    chosen = draw(some.lists(some.sampled_from(fields), max_size=3)) + [
        each for each in fields if each.required
    ]
    return name, {
        each.name: draw(values_for(each) if draw(some.integers(0, 9)) else VALUES) for each in chosen
    }


def test_no_call_breaks_the_daemon_or_loses_the_checkpoint(ws, connect):
    ws.sh("mkdir d; echo 1 >f; echo 2 >d/g; ln -s f link")
    before = ws.mount().tree()
    ws.client.checkpoint("kept for the end")
    ws.client.checkpoint("good")
    ws.turn("echo 3 >f; rm -r d link")
    ws.turn("echo 4 >new")
    ws.client.undo()
    wire = connect()

    @settings(fuzz, max_examples=EXAMPLES or 400)
    @given(calls())
    def each_is_answered(call):
        reply = wire.ask({"id": 7, "method": call[0], "params": call[1]})
        while "id" not in reply:
            reply = wire.receive()
        assert code_of(reply) != "internal", reply

    each_is_answered()
    ws.client.restore("kept for the end", force=True)
    assert ws.tree() == before
    assert ws.client.check()["ok"]


META = records.Meta(0o100644, 1, 2, 3, 4, 5, 6, 1, 0, False, {b"user.a": b"b"}, b"")
RECORDS = [
    records.Change(9, (1, 1), 5, 0, 0o100000, META, (1, b"f"), None, records.Extent(0, 1, [(0, b"h" * 16)])),
    records.Object([(1, b"f")], 9),
    records.Step((1, 1), "label", "key", 1.0, 3, gaps={Reason.EXCLUDED: records.Gap(1, [b"f"])}),
    records.Turn(1, "marked", "label", "session", "", 0, 1.0, 2),
    records.Checkpoint("good", 1.0, 2, 0, True, 0),
    records.StoreState((1, 2), b"/w"),
]


@fuzz
@given(some.sampled_from(RECORDS), some.data())
def test_a_damaged_record_is_named_as_damage(record, data):
    decode, whole = records.Decoder(type(record)), records.encode(record)
    assert decode(whole) == record
    if (broken := data.draw(damaged(some.just(whole)))) != whole:
        with pytest.raises(CowfsError, match="damaged"):
            decode(broken)
    body = data.draw(damaged(some.just(whole[4:])))
    with contextlib.suppress(CowfsError):
        assert isinstance(decode(zlib.crc32(body).to_bytes(4) + body), type(record))


@fuzz
@given(some.lists(some.dictionaries(some.binary(), some.none() | some.binary()), min_size=1), some.data())
def test_a_damaged_journal_gives_only_what_was_written_in_order(commits, data):
    whole = b"".join(map(journal.frame, commits))
    assert [writes for writes, _ in journal.frames(whole)] == commits
    read = [writes for writes, _ in journal.frames(data.draw(damaged(some.just(whole))))]
    assert read == commits[: len(read)]
