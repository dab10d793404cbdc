import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from cowfs.agents.install.jsonc import Document

TRICKY = st.text('ab/*,"\\ \n]}é', max_size=5)
VALUES = st.recursive(
    st.none() | st.integers() | TRICKY,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(TRICKY, inner, max_size=3),
    max_leaves=6,
)


@settings(max_examples=60, deadline=None, database=None)
@given(st.dictionaries(TRICKY, VALUES, max_size=3), VALUES, st.sampled_from([None, 2, 4, "\t"]))
def test_adding_then_removing_a_member_gives_the_same_text(data, value, indent):
    text = json.dumps(data, indent=indent)
    document = Document(text)
    document.set(["new"], value)
    assert json.loads(document.text) == {**data, "new": value}
    document.remove(["new"])
    assert document.text == text


@pytest.mark.parametrize(
    "text",
    [
        '{\n  "a": 1 // about a\n}\n',
        '{\n  "a": 1,\n  // "b": 2\n}\n',
        '/* head */ {"a": 1 /* , */}',
        '{\r\n\t"a": 1, // about a\r\n}\r\n',
        '{\n  "a": 1\n  /* } */\n} // tail',
    ],
)
def test_comments_and_trailing_commas_stay(text):
    document = Document(text)
    document.set(["b", "c", 0], "http://x")
    assert Document(document.text).get([]) == {"a": 1, "b": {"c": ["http://x"]}}
    document.remove(["b"])
    assert document.text == text


def test_what_follows_a_removed_member_does_not_join_a_comment():
    document = Document('{"a": 1, // about a\n  "b": 2, "c": 3}')
    document.remove(["b"])
    assert document.get([]) == {"a": 1, "c": 3}
    document.remove(["c"])
    assert document.get([]) == {"a": 1}
    assert "// about a" in document.text
