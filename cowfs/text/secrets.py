"""Credentials in prompts and commands, and the backups that editors make of files that hold them."""

import re
from functools import lru_cache

MASK = "***"

# `KEY` and `apiKey`, but not `monkey`.
_WORD_START = r"(?:(?<![a-z])|(?-i:(?<=[a-z])(?=[A-Z]))|(?<=api)|(?<=ssh)|(?<=db)|(?<=access)|(?<=private))"
_NAME = rf"""(?: token | secrets? | passw(?:or)?d | passphrase | credentials? | secretkey | (?<=_)pwd
               | {_WORD_START} (?:keys?|pass|auth) )
             (?![_-](?:file|path|dir|name|stdin)\b) (?:[_-][\w-]{{0,40}}|\d+|value)?"""
# A label may be cut inside its quotes.
_QUOTED = r"""\\"[^"]*"? | "(?:[^"\\]|\\.)*"? | '[^']*'?"""
_WORD = r"""[^\s"']*[^\s"';,]"""
_NO_VARIABLE = r"""(?!"?\$(?:[({]|(?-i:[A-Z_][A-Z\d_]*)(?:["'\s;]|$)))"""
_VALUE = rf"{_NO_VARIABLE} (?:{_QUOTED}|{_WORD})"
# Each is what leads up to a credential, and then the credential.
_INTRODUCED = [
    (r"-----BEGIN[A-Z ]{1,30}PRIVATE\ KEY[A-Z ]{0,10}-----", r".+?(?=-----END|$)"),
    (r"\bauthorization [\"']? \s*[:=]\s* [\"']? (?:(?:bearer|basic|token|digest)\s+)?+", _VALUE),
    (r"\bbearer\s+", rf"(?!(?:tokens?|auth\w*)\b) {_VALUE}"),
    (r"\bcookie:\s*", r"[\w.-]+=[^\"'\n]+"),
    (r"://[^\s/:@]*:", r"[^\s/]+(?=@)"),
    (rf"{_NAME} \\?[\"']? \s* (?:=>|:=|=|:) \s*", rf"(?![=:>]|\*\*\*) {_VALUE}"),
    (rf"(?<![\w-]) --?[\w-]{{0,40}}? {_NAME} \s+", rf"(?!-) {_VALUE}"),
    # In a sentence only what is quoted, or is no word, can be told from the rest.
    (rf"{_NAME} \s+ (?:(?:is|to)\s+)?", r"""(?=[^\s/]*\d)(?=\S*[a-z])[^\s"'/]{6,}(?![^\s"'])"""),
    (rf"{_NAME} \s+ (?:is|to)\s+", rf"{_QUOTED} | `[^`]*`?"),
    (r"\bcurl\b[^|;&\n]{0,500}? \s(?:-u|--user)[\s=]* [\"']?[^\s:\"']*:", _VALUE),
    (r"\b(?:mysql\w*|mariadb)\b[^|;&\n]{0,500}? \s(?-i:-p)", _VALUE),
    (r"\b(?:sshpass|(?:docker|podman)\ login)\b[^|;&\n]{0,500}? (?-i:(?<=\s)-p)\s*", _VALUE),
]
# By the prefixes that their issuers give them.
_ISSUED = re.compile(
    r"""(?<![\w-]) (?: (?:sk-|[sr]k_(?:live|test)_|gh[pousr]_|github_pat_|glpat-|xox[a-z]-|hf_|npm_|pypi-)
                       (?=[\w-]*[A-Z\d]) [\w-]{16,}
                     | A[KS]IA[A-Z\d]{16} | AIza[\w-]{30,} | eyJ[\w-]{8,}\.[\w.-]{8,} )""",
    re.VERBOSE,
)
_LONG_RUN = re.compile(r"[A-Za-z\d+/_-]{24,}={0,2}")
_SYLLABLE = re.compile(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])|\d+")
_BACKUP_ENDING = re.compile(
    r"(?:\.~\d+~|~|[._-](?:bak|backup|old|orig|save|tmp|copy)\d*|\.\d+| copy| \(\d+\))$"
)
_EDITORS_COPY = re.compile(r"#(.+)#|\.(.+)\.sw[a-p]")


def _looks_random(run: str) -> bool:
    """Generated keys mix both cases and digits in short bursts. Names, paths and hexadecimal ids do not."""
    upper, lower = sum(map(str.isupper, run)), sum(map(str.islower, run))
    is_mixed = min(upper, lower) * 5 >= len(run) and any(map(str.isdigit, run))
    return is_mixed and len(run) < 3.7 * len(_SYLLABLE.findall(run))


@lru_cache(maxsize=1024)
def mask(text: str) -> str:
    """`text` with whatever looks like a credential replaced by `MASK`."""
    for lead, value in _INTRODUCED if text else ():
        text = re.sub(
            f"({lead})(?:{value})", rf"\1{MASK}", text, flags=re.IGNORECASE | re.VERBOSE | re.DOTALL
        )
    text = _ISSUED.sub(MASK, text)
    return _LONG_RUN.sub(lambda run: MASK if _looks_random(run[0]) else run[0], text)


def backed_up(path: str) -> str | None:
    """The file that `path` is named as a backup of, such as `.env` for `.env~`. Give it in lower case."""
    directory, slash, name = path.rpartition("/")
    copy = _EDITORS_COPY.fullmatch(name)
    original = (copy[1] or copy[2]) if copy else _BACKUP_ENDING.sub("", name)
    return directory + slash + original if original and original != name else None
