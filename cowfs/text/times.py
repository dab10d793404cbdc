"""Parses the times that people type after the `@` of a REF, such as `@10m` and `@14:30`."""

import re
from contextlib import suppress
from datetime import date, datetime, time, timedelta

from cowfs.errors import CowfsError

_SPELLINGS = "a time reads as `@10m`, `@1h30m`, `@14:30`, `@'yesterday 2pm'` or `@2026-12-26T14:30:00`"
_AMOUNT = r"(\d+(?:\.\d+)?)[ ._]*([a-z]+)[ ._,]*(?:and )?"
_AGO = re.compile(rf"-?((?:{_AMOUNT})+)", re.ASCII)
_CLOCK = re.compile(
    r"(?P<day>today|yesterday|\d{4}[-/]\d\d?[-/]\d\d?)?[ t_.,]*(?:at )?"
    r"(?:(?P<hour>\d\d?)(?::(?P<minute>\d\d)(?::(?P<second>\d\d))?)? ?(?P<half>[ap])?(?(half)\.?m\.?))?",
    re.ASCII,
)
_UNITS = {"hr": "h", "hrs": "h", "wk": "w", "wks": "w"}
_WORDS = {"noon": "12:00", "midnight": "0:00", "a": "1", "an": "1", "now": "0s"}
_DIGITS_OF_AN_EPOCH = range(9, 12)
_LONGEST = 60


def parse(ref: str, now: float) -> float:
    """Seconds since the epoch. A time that names no zone is local."""
    text = " ".join(_WORDS.get(word, word) for word in ref[1:].strip().strip("{}").lower().split())
    found = None
    if 0 < len(text) <= _LONGEST:
        with suppress(ValueError, OverflowError, OSError):
            found = _on_the_clock(text, now) or _ago(text, now) or _in_full(text)
    if found is None:
        is_bare = text.isdecimal()
        cause = f"{ref} could be a span or an hour" if is_bare else f"cannot read {ref!r} as a time"
        raise CowfsError("usage", cause, f"say `@{text}m` or `@{text}:00`" if is_bare else _SPELLINGS)
    if found > now:
        raise CowfsError(
            "usage",
            f"{ref} is in the future: it is now {spelled(int(now))[1:]}",
            "for a time yesterday, say `@'yesterday 14:30'`",
        )
    return found


def spelled(when: float, with_zone: bool = False) -> str:
    """Formats a time as an absolute REF, which means the same moment whenever it is used."""
    moment = datetime.fromtimestamp(when)
    precision = "milliseconds" if moment.microsecond else "seconds"
    return "@" + (moment.astimezone() if with_zone else moment).isoformat(timespec=precision)


def in_my_zone(ref: str, now: float) -> str:
    """Rewrites each time in the REF with this process's time zone, since the daemon's may differ."""
    parts = ref.split("..")
    for index, part in enumerate(parts):
        if part.startswith("@"):
            with suppress(CowfsError):
                parts[index] = spelled(parse(part, now), with_zone=True)
    return "..".join(parts)


def _ago(text: str, now: float) -> float | None:
    from humanfriendly import InvalidTimespan, parse_timespan  # type: ignore[import-untyped]

    if match := _AGO.fullmatch(text.removesuffix("ago")):
        with suppress(InvalidTimespan):
            amounts = re.findall(_AMOUNT, match[1])
            span = sum(float(parse_timespan(number + _UNITS.get(unit, unit))) for number, unit in amounts)
            return datetime.fromtimestamp(now - span).timestamp()
    return None


def _on_the_clock(text: str, now: float) -> float | None:
    match = _CLOCK.fullmatch(text)
    if match is None or not (match["day"] or match["minute"] or match["half"]):
        return None
    present = datetime.fromtimestamp(now)
    if text == "yesterday":
        return (present - timedelta(days=1)).timestamp()
    if match["day"] in (None, "today", "yesterday"):
        day = present.date() - timedelta(days=match["day"] == "yesterday")
    else:
        day = date(*map(int, re.split("[-/]", match["day"])))
    hour, minute, second = (int(match[name] or 0) for name in ("hour", "minute", "second"))
    if match["half"]:
        if not 1 <= hour <= 12:
            return None
        hour = hour % 12 + 12 * (match["half"] == "p")
    return datetime.combine(day, time(hour, minute, second)).timestamp()


def _in_full(text: str) -> float | None:
    if len(text.partition(".")[0]) in _DIGITS_OF_AN_EPOCH and text.replace(".", "", 1).isdecimal():
        return float(text)
    return datetime.fromisoformat(text.upper().replace(" UTC", "Z")).timestamp()
