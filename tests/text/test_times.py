from datetime import datetime

import pytest

from cowfs import CowfsError
from cowfs.text.times import parse

NOW = datetime(2026, 3, 4, 15, 0).timestamp()
SPELLINGS = {
    "2026-03-04 14:50": "10m|10M|10min|10 mins|10 minutes ago|10.minutes.ago|{10 Minutes Ago}"
    "|-10m|600s|2:50pm|2:50 P.M.",
    "2026-03-04 13:30": "1h30m|1.5h|1 hr, 30 min ago|13:30|today 13:30:00|2026-03-04T13:30|2026/3/4 1:30pm",
    "2026-03-04 14:00": "an hour ago|2pm|today at 2 PM",
    "2026-03-04 15:00": f"now|{NOW:.0f}",
    "2026-03-04 00:00": "today|midnight|12am|2026-03-04",
    "2026-03-03 12:00": "yesterday noon|Yesterday 12pm|1d3h|2026-03-03t12:00:00.000",
    "2026-03-03 15:00": "yesterday|1 day ago",
    "2026-03-01 12:00+00:00": "2026-03-01T12:00:00Z|2026-03-01 14:00+02:00|2026-03-01 12:00 UTC",
}


@pytest.mark.parametrize(("moment", "texts"), SPELLINGS.items())
def test_spellings(moment, texts):
    for text in texts.split("|"):
        assert parse(f"@{text}", NOW) == datetime.fromisoformat(moment).timestamp(), text


@pytest.mark.parametrize(
    ("cause", "texts"),
    [
        ("future", "15:01|2027-01-01|4pm"),
        ("a span or an hour", "10"),
        (
            "cannot read",
            f"|25:00|13pm|2026-02-30|10 parsecs|14h30|soon|{'9' * 40}y|{'1h' * 9999}|{'1a' * 29}!",
        ),
    ],
)
def test_refusals_name_their_cause(cause, texts):
    for text in texts.split("|"):
        with pytest.raises(CowfsError, match=cause):
            parse(f"@{text}", NOW)
