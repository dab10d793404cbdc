"""Labels are prompts and commands, which carry credentials. Every result passes through here."""

from cowfs.text.secrets import mask


def mask_labels(result: object) -> None:
    """Masks each `label` in place, and marks the object whose label that changed."""
    if isinstance(result, list):
        # A list holds one kind of object, so a hundred thousand changes are passed over at a glance.
        if result and isinstance(result[0], dict) and ("label" in result[0] or "ref" in result[0]):
            for each in result:
                mask_labels(each)
    elif isinstance(result, dict):
        for value in result.values():
            if isinstance(value, list | dict):
                mask_labels(value)
        label = result.get("label")
        if isinstance(label, str) and (masked := mask(label)) != label:
            result.update(label=masked, masked=True)
