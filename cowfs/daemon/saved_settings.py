"""Reads the settings that a daemon saved, in the store or for its successor."""

from collections.abc import Mapping
from typing import Any

# Version 0.1.0 saved its defaults as if they had been chosen. Kept as choices, these two would show files
# that are secret today, and leave a harness's settings out of an undo.
_DEFAULTS_OF_0_1 = {
    "secret_patterns": [
        *(".env", ".env.*", "*.pem", "*.key", "*.p12", "*.pfx", "*.ppk"),
        *("id_rsa", "id_dsa", "id_ecdsa", "id_ecdsa_sk", "id_ed25519", "id_ed25519_sk"),
    ],
    "never_rewound": [
        *("~/.cache", "$XDG_CACHE_HOME", "~/.npm", "~/.claude", "~/.claude.json*", "$CLAUDE_CONFIG_DIR"),
        *("~/.codex", "$CODEX_HOME", "~/.gemini", "~/.local/s*/opencode", "~/.dsh"),
    ],
}
_ADDED_IN_0_2 = "keep_originals"


def migrated(saved: Mapping[str, Any]) -> dict[str, Any]:
    """Leaves out each value that was an earlier version's default, so that today's default applies."""
    earlier = {} if _ADDED_IN_0_2 in saved else _DEFAULTS_OF_0_1
    return {name: value for name, value in saved.items() if name not in earlier or value != earlier[name]}
