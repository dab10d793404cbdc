"""The type of a call to the daemon's methods, and the check of arguments that a plugin or a model sent."""

from collections.abc import Callable, Mapping
from typing import Any

from cowfs.errors import CowfsError

Call = Callable[[str, dict[str, Any]], Any]

_TYPES: dict[str, tuple[type, str]] = {
    "string": (str, "a string"),
    "integer": (int, "a whole number"),
    "boolean": (bool, "true or false"),
    "array": (list, "a list of strings"),
    "object": (dict, "an object"),
}


def checked(owner: str, schema: Mapping[str, Any], given: Mapping[str, Any]) -> dict[str, Any]:
    """`given` without its nulls, if it fits a flat JSON schema.

    An unknown name is refused: a misspelt `dry_run` must not turn a preview into a restore.
    """
    properties = schema["properties"]
    takes = f"{owner} takes {', '.join(properties) or 'no arguments'}"
    values = {name.replace("-", "_"): value for name, value in given.items() if value is not None}
    for name in schema.get("required", ()):
        if name not in values:
            raise CowfsError("usage", f"{owner} needs {name}", takes)
    for name, value in values.items():
        if name not in properties:
            raise CowfsError("usage", f"{owner} has no argument {name[:80]!r}", takes)
        if name == "ref" and type(value) is int:
            value = values[name] = str(value)
        expected, wording = _TYPES[properties[name]["type"]]
        items = value if isinstance(value, list) else []
        if type(value) is not expected or not all(isinstance(item, str) for item in items):
            raise CowfsError("usage", f"{name} must be {wording}", takes)
        if "minimum" in properties[name] and value < properties[name]["minimum"]:
            raise CowfsError("usage", f"{name} must be at least {properties[name]['minimum']}", takes)
    return values
