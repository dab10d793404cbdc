"""Recognises credentials by their form: in prompts and commands, and in the contents of files.

The patterns are compiled on first use, because most commands that import this module mask nothing.
"""

import re
from functools import lru_cache

MASK = "***"

# Matches the start of a word in `KEY` and `apiKey`, but not in `monkey`.
_WORD_START = r"(?:(?<![a-z])|(?-i:(?<=[a-z])(?=[A-Z]))|(?<=api)|(?<=ssh)|(?<=db)|(?<=access)|(?<=private))"
_NAME = rf"""(?: token | secrets? | passw(?:or)?d | passphrase | credentials? | secretkey | (?<=_)pwd?
               | {_WORD_START} (?:keys?|pass|auth) )
             (?![_-](?:file|path|dir|name|stdin)\b) (?:[_-][\w-]{{0,40}}|\d+|value)?"""
# The closing quote is optional, because a long label may have been truncated.
_QUOTED = r"""\\"[^"]*"? | "(?:[^"\\]|\\.)*"? | '[^']*'?"""
_WORD = r"""[^\s"']*[^\s"';,]"""
_NO_VARIABLE = r"""(?!"?\$(?:[({]|(?-i:[A-Z_][A-Z\d_]*)(?:["'\s;]|$)))"""
_VALUE = rf"{_NO_VARIABLE} (?:{_QUOTED}|{_WORD})"
# Each pair is a pattern for the text before a credential, and one for the credential itself.
_INTRODUCED = [
    (r"-----BEGIN[A-Z ]{1,30}PRIVATE\ KEY[A-Z ]{0,10}-----", r".+?(?=-----END|$)"),
    (r"\bauthorization [\"']? \s*[:=]\s* [\"']? (?:(?:bearer|basic|token|digest)\s+)?+", _VALUE),
    (r"\bbearer\s+", rf"(?!(?:tokens?|auth\w*)\b) {_VALUE}"),
    (r"\bcookie:\s*", r"[\w.-]+=[^\"'\n]+"),
    (r"://[^\s/:@]*:", r"[^\s/]+(?=@)"),
    (rf"{_NAME} \\?[\"']? \s* (?:=>|:=|=|:) \s*", rf"(?![=:>]|\*\*\*) {_VALUE}"),
    (rf"(?<![\w-]) --?[\w-]{{0,40}}? {_NAME} \s+", rf"(?!-) {_VALUE}"),
    # In prose, a value can be recognised only if it contains a digit or is quoted.
    (rf"{_NAME} \s+ (?:(?:is|to)\s+)?", r"""(?=[^\s/]*\d)(?=\S*[a-z])[^\s"'/]{6,}(?![^\s"'])"""),
    (rf"{_NAME} \s+ (?:is|to)\s+", rf"{_QUOTED} | `[^`]*`?"),
    (r"\bcurl\b[^|;&\n]{0,500}? \s(?:-u|--user)[\s=]* [\"']?[^\s:\"']*:", _VALUE),
    (r"\b(?:mysql\w*|mariadb)\b[^|;&\n]{0,500}? \s(?-i:-p)", _VALUE),
    (r"\b(?:sshpass|(?:docker|podman)\ login)\b[^|;&\n]{0,500}? (?-i:(?<=\s)-p)\s*", _VALUE),
]
# Tokens that are recognised by the prefix that their issuer gives them.
_ISSUED = r"""(?<![\w-]) (?:
      (?: sk- | [sr]k_(?:live|test)_ | whsec_ | gh[pousr]_ | github_pat_ | gl(?:pat|dt|rt|ptt)- | xox[a-z]-
        | xapp- | hf_ | npm_ | pypi- | do[opr]_v1_ | shp(?:at|ca|pa|ss)_ | sq0(?:atp|csp)- | dckr_pat_ | gsk_
        | xai- | pplx- | r8_ | sbp_ | lin_api_ | ntn_ | glsa_ | sntry[su]_ | tskey- | pul- | PMAK- | GOCSPX-
        | ATATT | AGE-SECRET-KEY- | hv[sb]\. | ya29\. | dp\.(?:pt|st)\. )
      (?=[\w-]{0,200}[A-Z\d]) [\w-]{16,}
    | A[KS]IA[A-Z\d]{16} | AIza[\w-]{30,} | eyJ[\w-]{8,}\.[\w.-]{8,} | SG\.[\w-]{16,}\.[\w-]{16,}
    | (?:SK|dapi|key-)[\da-f]{32}\b | \d{8,10}:AA[\w-]{33} )
    | (?<=hooks\.slack\.com/services/) [\w/]{20,} | (?<=discord\.com/api/webhooks/) [\w/-]{20,}"""
_LONG_RUN = r"[A-Za-z\d+/_-]{24,}={0,2}"
_SYLLABLE = r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])|\d+"
_FLAGS = re.IGNORECASE | re.VERBOSE

# A plain `key` with a short value is a dictionary key or a keyboard key, not a credential.
_NO_LOOKUP_KEY = r"""(?! (?-i:(?<![\w-])keys?) ["']?[ ]*[:=][ ]*["']? [^"'\n]{0,11} (?:["']|$) )"""
# In a file a value ends with its line, and an empty string or a reference to a variable is no credential.
_ASSIGNED = rf"{_NO_LOOKUP_KEY} {_NAME} [\"']? \]? (?: :[ ]*&?[a-z]+[ ]*(?==) )? [ \t]* (?:=>|:=|=|:) [ \t]*"
_REFERENCE = r"""(?: \$[({A-Z_] | \{\{ | \*\*\* )"""
_STRING = rf"""(?<=") (?!(?-i:{_REFERENCE})) (?:[^"\\\n]|\\.)+ | (?<=') (?!(?-i:{_REFERENCE})) [^'\n]+"""
_IN_ANY_FILE = [
    (r"://[^\s/:@]{0,200}:", rf"(?!(?-i:{_REFERENCE})|\{{) [^\s/]{{1,200}}(?=@)"),
    (r"\b(?:bearer|basic)[ ]", r"(?=[\w.+/=-]{0,200}[\d=]) [\w.+/=-]{8,}"),
    (rf"{_ASSIGNED} [bru]?[\"']", _STRING),
    (rf"{_NAME} [\"'] [ ]* (?:value=|,[ ]*\"value\":[ ]*) [\"']", _STRING),
    (rf"<[\w.-]{{0,40}}?{_NAME}>", r"[^<\n$]+(?=</)"),
]
# In a program, `token = name` names a variable. Anywhere else it gives the token.
_OUTSIDE_PROGRAMS = [
    (_ASSIGNED, rf"""(?!(?-i:{_REFERENCE}) | (?:true|false|null|none)\b) [^\s"'=:>|{{\[] [^\r\n]*"""),
    (r"\b(?:login|machine)[ \t]+\S+[ \t]+password[ \t]+ | ^[ \t]*password[ \t]+(?=\S+\r?$)", r"\S+"),
    (rf"(?<![\w-]) --[\w-]{{0,40}}? {_NAME} [ ]+", rf"(?![-*]) {_NO_VARIABLE} [\"']? {_WORD} [\"']?"),
]
_PROGRAM = (
    r"\.(?:pyi?|[cm]?[jt]sx?|vue|svelte|go|rs|rb|php|java|kts?|scala|swift|[ch](?:pp)?|cc|cs|dart|lua|exs?)$"
)
_PRIVATE_KEY = r"(-----BEGIN[A-Z ]{1,30}PRIVATE KEY[A-Z ]{0,10}-----)(.*?)(?=-----END|\Z)"
_KEY_LINE = r"(?m)^([ \t]*+)(?=.*[a-z])(?=.*[A-Z])(?=.*\d)[A-Za-z\d+/]{60,}={0,2}(?=\r?$)"


def _looks_random(run: str) -> bool:
    """Generated keys mix both cases and digits in short bursts. Names, paths and hexadecimal ids do not."""
    upper, lower = sum(map(str.isupper, run)), sum(map(str.islower, run))
    is_mixed = min(upper, lower) * 5 >= len(run) and any(map(str.isdigit, run))
    return is_mixed and len(run) < 3.7 * len(re.findall(_SYLLABLE, run))


def mask_tokens(text: str) -> str:
    """Masks only what has a known issuer's prefix, so it is safe for file names and any other text."""
    return re.sub(_ISSUED, MASK, text, flags=re.VERBOSE)


@lru_cache(maxsize=1024)
def mask(text: str) -> str:
    """A prompt or a command, with whatever looks like a credential replaced by `MASK`."""
    for lead, value in _INTRODUCED if text else ():
        text = re.sub(f"({lead})(?:{value})", rf"\1{MASK}", text, flags=_FLAGS | re.DOTALL)
    return re.sub(_LONG_RUN, lambda run: MASK if _looks_random(run[0]) else run[0], mask_tokens(text))


def mask_contents(text: str, path: str = "") -> str:
    """Lines of the file `path`, with their credentials masked. The number of lines stays the same."""

    def key_body(block: re.Match[str]) -> str:
        return block[1] + re.sub(r"[A-Za-z\d+/]{16,}=*|[A-Za-z\d+/]{1,15}=+(?!\S)", MASK, block[2])

    def long_run(run: re.Match[str]) -> str:
        is_checksum = re.match(r"sha\d+-", run[0])
        return MASK if not is_checksum and _looks_random(run[0]) else run[0]

    text = re.sub(_PRIVATE_KEY, key_body, text, flags=re.DOTALL)
    # A hunk or a page may hold the middle of a key, without the line that announces it.
    text = re.sub(_KEY_LINE, rf"\1{MASK}", text)
    for lead, value in _IN_ANY_FILE + ([] if re.search(_PROGRAM, path) else _OUTSIDE_PROGRAMS):
        text = re.sub(f"({lead})(?:{value})", rf"\1{MASK}", text, flags=_FLAGS | re.MULTILINE)
    return re.sub(_LONG_RUN, long_run, mask_tokens(text))


def mask_patch(patch: str) -> str:
    """A patch in git's format, with the credentials in its hunks masked."""
    masked, path = [], ""
    parts = re.split(r"(?m)^(diff --git .*\n(?:(?!@@|diff --git ).*\n)*|@@ .*\n|# .*\n)", patch)
    for number, part in enumerate(parts):
        if number % 2:
            path = part.partition("\n")[0].rstrip('"') if part.startswith("diff") else path
            masked.append(mask_tokens(part))
        elif part:
            lines = part.removesuffix("\n").split("\n")
            bare = mask_contents("\n".join(line[1:] for line in lines), path).split("\n")
            masked += [f"{line[:1]}{rest}\n" for line, rest in zip(lines, bare, strict=True)]
    return "".join(masked)
