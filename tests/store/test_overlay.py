from hypothesis import given, settings
from hypothesis import strategies as st

from cowfs.store.overlay import Overlay, laid_over

KEYS = st.binary(min_size=1, max_size=1)
WRITES = st.dictionaries(KEYS, st.none() | st.binary(max_size=2), max_size=100)


@settings(derandomize=True, deadline=None)
@given(
    st.dictionaries(KEYS, st.binary(max_size=2)), WRITES, st.lists(WRITES, max_size=4), KEYS, st.booleans()
)
def test_a_scan_sees_the_newest_write_of_each_key_in_order(stored, older, commits, start, reverse):
    flushing, recent, stop = Overlay(older), Overlay(), b"\xf0"
    for writes in commits:
        recent.update(writes)
        below = sorted((entry for entry in stored.items() if start <= entry[0] < stop), reverse=reverse)
        layers = [layer.between(start, stop, reverse) for layer in (recent, flushing)]
        newest = stored | older | recent
        wanted = [(key, value) for key, value in newest.items() if value is not None and start <= key < stop]
        assert list(laid_over(layers, below, reverse)) == sorted(wanted, reverse=reverse)
