"""Settings: flags, then COWFS_* variables, then the user's one TOML file.

Parsers import their libraries late, as most commands are given nothing to parse.
"""

import os
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any, Literal

from cowfs.errors import CowfsError
from cowfs.linux import fuse_conf
from cowfs.locate import is_within, xdg_directory
from cowfs.locate import state_home as state_home
from cowfs.protect_patterns import readings

MAX_CONFIG_SIZE = 64 << 10
MIN_STORE_SIZE = 64 << 10
SECRET_PATTERNS = (
    *(".env", ".env.*", "*.env", ".envrc", ".envrc.*", ".flaskenv", ".dev.vars", ".secrets", "*.secret"),
    *("*.pem", "*.key", "*.p8", "*.p12", "*.pfx", "*.ppk", "*.jks", "*.keystore", "*.keytab", "*.kdbx"),
    *("id_rsa", "id_dsa", "id_ecdsa", "id_ecdsa_sk", "id_ed25519", "id_ed25519_sk", "**/.ssh/id_*"),
    *(".netrc", "_netrc", ".npmrc", ".pypirc", ".git-credentials", ".pgpass", ".my.cnf", ".htpasswd"),
    *("credentials", "*credentials.json", "credentials.toml", "credentials.y*ml", "credentials.tfrc.json"),
    *("secrets.json", "secrets.toml", "secrets.y*ml", "auth.json", "oauth_creds.json", ".claude.json"),
    *("client_secret*.json", "service*account*.json", ".s3cfg", ".boto", ".vault-token", "rclone.conf"),
    *("*.tfvars", "*.tfvars.json", "*.tfstate", ".terraformrc", "kubeconfig", "*.kubeconfig", ".dockercfg"),
    *("**/.kube/config", "**/.docker/config.json", "**/gh/hosts.yml", "**/huggingface/token", "**/.gnupg/*"),
    # Templates, public keys, source directories and translations that the patterns above would match.
    *("!.env*.example*", "!.env*.sample*", "!.env*.template*", "!.env*.dist", "!example.env", "!sample.env"),
    *("!*.pub", "!credentials/", "!**/locales/**/auth.json", "!**/i18n/**/auth.json"),
)
NEVER_REWOUND = ("~/.cache", "$XDG_CACHE_HOME", "~/.npm")

# The settings that a user may give a root daemon. None names a path for root to use or lets in another user,
# and `on_restore` commands run as the user.
FOR_A_ROOT_DAEMON = frozenset(
    {
        *("accelerator", "exclude", "max_store_size", "keep_turns", "keep_age", "keep_originals"),
        *("max_file_size", "secret_patterns", "secret_contents", "when_full", "on_restore", "notices"),
        *("protect", "never_rewound", "fold_patterns", "fold_ignored", "warm_cache"),
    }
)


@dataclass(frozen=True)
class Settings:
    """The settings of one mount, with their defaults."""

    store: str | None = None
    socket: str | None = None
    allow_other: bool = False
    accelerator: bool = True
    exclude: tuple[str, ...] = ()
    max_store_size: int = 5 << 30
    keep_turns: int | None = None
    keep_age: float | None = None  # seconds
    max_file_size: int | None = None
    secret_patterns: tuple[str, ...] = SECRET_PATTERNS
    secret_contents: Literal["keep", "skip"] = "keep"
    when_full: Literal["refuse", "unrecorded"] = "refuse"
    on_restore: tuple[str, ...] = ()
    notices: bool = True
    guest_uid: int | None = None
    adopt: bool = False
    also: tuple[str, ...] = ()
    protect: tuple[str, ...] = ()
    never_rewound: tuple[str, ...] = NEVER_REWOUND
    fold_patterns: tuple[str, ...] = ("vendor/",)
    fold_ignored: bool = True
    keep_originals: float = 30 * 86400.0  # seconds
    warm_cache: bool = True


def load(workspace: str, flags: Mapping[str, object]) -> Settings:
    """Returns the workspace's settings.

    A flag that is None was not given. A list replaces, and does not extend, one from a source of lower
    priority.
    """
    if _is_root_for_a_user():
        return _sent_to_root(flags)
    defaults = {"allow_other": lets_others_in_by_default()}
    return Settings(**{**defaults, **_configured(workspace), **from_flags(flags)})


def _configured(workspace: str) -> dict[str, Any]:
    return {**_from_file(os.path.realpath(workspace)), **_from_variables()}


def lets_others_in_by_default() -> bool:
    """Whether `allow_other` is on by default.

    Without it not even root can enter a user's mount, so no container engine can.
    """
    return os.geteuid() != 0 and fuse_conf.allows_others()


def _is_root_for_a_user() -> bool:
    if os.geteuid() != 0:
        return False
    from cowfs.linux import served_user

    return served_user.user() is not None


def for_a_root_daemon(workspace: str) -> dict[str, object]:
    """What this user's file and variables set, as flags, without those that a root daemon refuses."""
    chosen = _configured(workspace).items()
    return {name: "none" if value is None else value for name, value in chosen if name in FOR_A_ROOT_DAEMON}


def refuse_for_a_root_daemon(flags: Mapping[str, object]) -> None:
    from cowfs.linux import served_user

    for name, value in flags.items():
        if value is not None and _name(name) not in (*FOR_A_ROOT_DAEMON, "allow_other"):
            raise served_user.refusal(f"the setting {_name(name)[:100]}")


def _sent_to_root(flags: Mapping[str, object]) -> Settings:
    """Builds a root daemon's settings from flags alone.

    It reads no file of the user's, and accepts only settings whose effect stays inside the workspace.
    """
    from cowfs.linux import served_user

    sent = {**served_user.preferences().get("settings", {}), **flags}
    refuse_for_a_root_daemon(sent)
    given = {name: value for name, value in sent.items() if _name(name) in FOR_A_ROOT_DAEMON}
    return Settings(**from_flags(given), allow_other=True, socket=os.environ[served_user.SOCKET_VARIABLE])


def config_path() -> str:
    return os.path.join(xdg_directory("XDG_CONFIG_HOME", "~/.config"), "cowfs", "config.toml")


# Each parser raises ValueError with what it expected.

_Parser = Callable[[object], Any]


def _word(value: object) -> str:
    return str(value).strip().lower()


def _switch(value: object) -> bool:
    if _word(value) in ("true", "yes", "on", "1"):
        return True
    if _word(value) in ("false", "no", "off", "0"):
        return False
    raise ValueError("true or false")


def _path(value: object) -> str:
    if not isinstance(value, str) or not value.strip() or "\0" in value:
        raise ValueError("a path")
    return os.path.abspath(os.path.expanduser(value))


def _whole_number(least: int, most: int) -> _Parser:
    def parse(value: object) -> int:
        digits = re.fullmatch(r"(\d{1,20})(\.0+)?", _word(value))
        if not digits or not least <= int(digits[1]) <= most:
            raise ValueError(f"a whole number from {least} to {most}")
        return int(digits[1])

    return parse


def _size(value: object) -> int:
    # humanfriendly goes by a unit's first letter, and would read "5 turns" as terabytes.
    unit = r"([kmgt]i?b?|b|(kilo|kibi|mega|mebi|giga|gibi|tera|tebi)?bytes?)?"
    if not re.fullmatch(rf"\d{{1,18}}(\.\d+)?\s*{unit}", _word(value)):
        raise ValueError("a size such as 500M or 1.5 GB")
    import humanfriendly  # type: ignore[import-untyped]

    return int(humanfriendly.parse_size(_word(value), binary=True))


def _quota(value: object) -> int:
    if (size := _size(value)) < MIN_STORE_SIZE:
        raise ValueError(f"a size of at least {MIN_STORE_SIZE >> 10}K, such as 5G")
    return size


def _age(value: object) -> float:
    import humanfriendly

    # A bare 30 is more likely days than seconds, and the wrong guess erases history.
    expected = ValueError("an age above zero with its unit, such as 12h, 30d or 2 weeks")
    if not re.fullmatch(r"\d{1,18}(\.\d+)?\s*[a-z]+", _word(value)):
        raise expected
    try:
        seconds = float(humanfriendly.parse_timespan(_word(value)))
    except humanfriendly.InvalidTimespan:
        raise expected from None
    if seconds <= 0:
        raise expected
    return seconds


def _strings(value: object) -> tuple[str, ...]:
    items: Iterable[Any] = value if isinstance(value, list | tuple) else [value]
    if not all(isinstance(item, str) and "\0" not in item for item in items):
        raise ValueError("a string or a list of strings")
    return tuple(item for item in items if item.strip())


def _directories(value: object) -> tuple[str, ...]:
    return tuple(os.path.realpath(_path(item)) for item in _strings(value))


def _lines(value: object) -> tuple[str, ...]:
    return tuple(line for item in _strings(value) for line in re.findall(r"[^\r\n]+", item))


def _paths_or_patterns(value: object) -> tuple[str, ...]:
    for line in _lines(value):
        # A byte that is not UTF-8 arrives as U+DC80 to U+DCFF. No file name has any other surrogate.
        if not readings(line) or re.search("[\ud800-\udc7f\udd00-\udfff]", line):
            raise ValueError(f"paths or gitignore patterns, which {line!r} is not")
    return _lines(value)


def _patterns(value: object) -> tuple[str, ...]:
    import pathspec

    patterns = _lines(value)
    for pattern in patterns:
        try:
            pathspec.GitIgnoreSpec.from_lines([pattern])
        except (ValueError, re.error):
            raise ValueError(f"gitignore patterns, which {pattern!r} is not") from None
    return patterns


def _one_of(*choices: str) -> _Parser:
    def parse(value: object) -> str:
        if _word(value) not in choices:
            raise ValueError(" or ".join(choices))
        return _word(value)

    return parse


def _or_none(parse: _Parser) -> _Parser:
    return lambda value: None if _word(value) in ("none", "off", "false", "unlimited") else parse(value)


_PARSERS: dict[str, _Parser] = {
    "store": _path,
    "socket": _path,
    "allow_other": _switch,
    "accelerator": _switch,
    "no_accelerator": _switch,
    "exclude": _patterns,
    "max_store_size": _quota,
    "keep_turns": _or_none(_whole_number(1, 10**9)),
    "keep_age": _or_none(_age),
    "keep_originals": _age,
    "max_file_size": _or_none(_size),
    "secret_patterns": _patterns,
    "fold_patterns": _patterns,
    "fold_ignored": _switch,
    "secret_contents": _one_of("keep", "skip"),
    "when_full": _one_of("refuse", "unrecorded"),
    "on_restore": _strings,
    "notices": _switch,
    "warm_cache": _switch,
    "guest_uid": _or_none(_whole_number(0, 2**32 - 2)),
    "adopt": _switch,
    "also": _directories,
    "protect": _paths_or_patterns,
    "never_rewound": _patterns,
}
# Between the items of a list in a variable.
_SEPARATORS: dict[_Parser, str] = {
    _patterns: r"[,\n]",
    _paths_or_patterns: r"[,\n]",
    _directories: r"[:,\n]",
    _strings: r"\n",
}


def _name(key: str) -> str:
    return key.strip().lower().replace("-", "_")


def _closest(name: str, names: Iterable[str], cutoff: float = 0.6) -> str | None:
    import difflib

    return next(iter(difflib.get_close_matches(name, list(names), 1, cutoff)), None)


def _parse(key: str, value: object, where: Callable[[], str]) -> dict[str, Any]:
    """`where` is called only for a mistake, as finding a line in the file is slow."""
    name = _name(key)
    if name not in _PARSERS:
        guess = _closest(name, [*_PARSERS, "workspace"])
        hint = f"did you mean {guess}?" if guess else f"the settings are {', '.join(_PARSERS)}"
        raise CowfsError("bad_setting", f"{where()}: there is no setting {key!r}", hint)
    try:
        parsed = _PARSERS[name](value)
    except ValueError as expected:
        raise CowfsError(
            "bad_setting", f"{where()}: {name} cannot be {value!r}", f"give {expected}"
        ) from None
    return {"accelerator": not parsed} if name == "no_accelerator" else {name: parsed}


def from_flags(flags: Mapping[str, object]) -> dict[str, Any]:
    found: dict[str, Any] = {}
    for key, value in flags.items():
        if _name(key) in ("keep_age", "keep_originals") and isinstance(value, int | float):
            value = f"{value:f}s"
        if value is not None:
            found |= _parse(key, value, partial(str, "--" + _name(key).replace("_", "-")))
    return found


def _from_variables() -> dict[str, Any]:
    found: dict[str, Any] = {}
    for variable, text in sorted(os.environ.items()):
        if not variable.startswith("COWFS_") or variable == "COWFS_HOME" or not text.strip():
            continue
        name = _name(variable.removeprefix("COWFS_"))
        if name not in _PARSERS:
            # Not every COWFS_ variable is a setting, so only a near miss is reported as a mistake.
            if guess := _closest(name, _PARSERS, cutoff=0.88):
                message = f"{variable}: there is no such setting"
                raise CowfsError("bad_setting", message, f"did you mean COWFS_{guess.upper()}?")
            continue
        separators = _SEPARATORS.get(_PARSERS[name])
        value = [item.strip() for item in re.split(separators, text)] if separators else text
        found |= _parse(name, value, partial(str, variable))
    return found


def _from_file(workspace: str) -> dict[str, Any]:
    path = config_path()
    if not os.path.lexists(path):
        return {}
    if any(is_within(place, workspace) for place in places_on_the_way(path)):
        raise CowfsError(
            "bad_setting",
            f"{path} is reached through the workspace {workspace}, where an agent could rewrite it",
            "move it out, and set XDG_CONFIG_HOME to a directory outside the workspace",
        )
    return _ConfigFile(path).settings_for(workspace)


def places_on_the_way(path: str) -> set[str]:
    """The real location of each directory and symlink that resolving `path` passes."""
    places: set[str] = set()
    pending = [path]
    while pending:
        parent, name = os.path.split(pending.pop())
        if parent.strip("/"):
            pending.append(parent)
        place = os.path.normpath(os.path.join(os.path.realpath(parent), name))
        if place not in places and os.path.islink(place):
            pending.append(os.path.join(os.path.dirname(place), os.readlink(place)))
        places.add(place)
    return places


class _ConfigFile:
    """The user's config.toml, with its general settings and a table for each workspace."""

    def __init__(self, path: str) -> None:
        import tomllib

        self.path = path
        try:
            with open(path, "rb") as file:
                data = file.read(MAX_CONFIG_SIZE + 1)
            if len(data) > MAX_CONFIG_SIZE:
                raise CowfsError("bad_setting", f"{path} is over {MAX_CONFIG_SIZE >> 10} KiB", "shorten it")
            self.text = data.decode("utf-8-sig")
            self.document = tomllib.loads(self.text)
        except OSError as error:
            raise CowfsError("bad_setting", f"{path}: {error.strerror}", "repair or remove it") from None
        except UnicodeDecodeError as error:
            line = error.object.count(b"\n", 0, error.start) + 1
            raise CowfsError("bad_setting", f"{path}, line {line}: not UTF-8", "save it as UTF-8") from None
        except (ValueError, RecursionError) as error:
            hint = 'write one `name = value` a line, with text in straight quotes: max_store_size = "5 GB"'
            raise CowfsError("bad_setting", f"{path} is not valid TOML: {error}", hint) from None

    def settings_for(self, workspace: str) -> dict[str, Any]:
        """Returns the file's settings for `workspace`.

        The tables of other workspaces are checked too, so that a mistake shows at once.
        """
        general = {key: value for key, value in self.document.items() if _name(key) != "workspace"}
        found = self._table(general, ())
        for directory, keys, table in self._workspace_tables():
            settings = self._table(table, keys)
            if os.path.realpath(directory) == workspace:
                found |= settings
        return found

    def _workspace_tables(self) -> Iterator[tuple[str, tuple[str, ...], dict[str, Any]]]:
        hint = 'head a workspace\'s settings with its absolute path: [workspace."/path/to/project"]'
        for key, tables in self.document.items():
            if _name(key) != "workspace":
                continue
            if not isinstance(tables, dict):
                raise CowfsError("bad_setting", f"{self._where(key)}: {key} is not a table", hint)
            for given, table in tables.items():
                directory = os.path.expanduser(given)
                if not isinstance(table, dict) or not os.path.isabs(directory) or "\0" in given:
                    message = f"{self._where(key, given)}: {given!r} is not a workspace's table"
                    raise CowfsError("bad_setting", message, hint)
                yield directory, (key, given), table

    def _table(self, table: Mapping[str, object], keys: tuple[str, ...]) -> dict[str, Any]:
        found: dict[str, Any] = {}
        for key, value in table.items():
            where = partial(self._where, *keys, key)
            setting = _parse(key, value, where)
            if setting.keys() & found.keys():
                raise CowfsError("bad_setting", f"{where()}: {_name(key)} is set twice", "remove one")
            for path in _strings(value) if _PARSERS[_name(key)] in (_path, _directories) else ():
                if not os.path.isabs(os.path.expanduser(path)):
                    hint = "start it with / or ~"
                    raise CowfsError("bad_setting", f"{where()}: {path!r} is relative", hint)
            found |= setting
        return found

    def _where(self, *keys: str) -> str:
        """Names the line of a key, for an error. tomllib keeps no positions, so this looks for the longest
        start of the file that parses and lacks the key.
        """
        import tomllib

        lines = self.text.split("\n")
        without = 0
        for count in range(1, len(lines)):
            try:
                table = tomllib.loads("\n".join(lines[:count]) + "\n")
                for key in keys:
                    table = table[key]
            except tomllib.TOMLDecodeError:
                continue
            except KeyError:
                without = count
            else:
                break
        return f"{self.path}, line {without + 1}"
