"""Recognise passwords, tokens and keys, by the name that they go under or by their look."""

from __future__ import annotations

import re

MASK = "***"

_SECRET_WORDS = "secrets?|password|passwd|passphrase|pwd|pass|credentials?|creds|apikey|cookie|bearer|webhook|dsn"
_SECRET_NAME = re.compile(
    rf"(^|_)({_SECRET_WORDS})(_|$)|(secret|password|token|apikey)$|(^|_)(auth|authorization|pat|key)$"
    r"|(^|_)(api|access|private|auth)_(key|token)(_|$)|connection_string"
)
# What machine learning calls a token or a key, and a pass over the data.
_HARMLESS_NAME = re.compile(
    r"(^|_)(pad|eos|bos|cls|sep|unk|mask|start|end|stop|special|image|class|per|next|last|first|blank)_token$"
    r"|(^|_)(sort|label|text|image|input|target|output|metric|monitor|data|feature|loss|cache|state|column)_key$"
    r"|(^|_)(forward|backward|single|second|first|low|high|band|num|two)_pass(_|$)|_(path|file|dir|sock)$"
)
_ISSUED = (
    r"hf_\w{20,}", r"api_org_\w{20,}", r"gh[pousr]_\w{20,}", r"github_pat_\w{20,}", r"glpat-[\w-]{20,}",
    r"sk-[\w-]{20,}", r"[sr]k_(?:live|test)_\w{16,}", r"xox[a-z]-[\w-]{10,}", r"(?:AKIA|ASIA)[A-Z0-9]{16}",
    r"AIza[\w-]{30,}", r"wandb_v1_\w{20,}", r"dapi[0-9a-f]{32}", r"eyJ[\w=-]{20,}(?:\.[\w=-]+)*",
)  # fmt: skip
_BY_LOOK = re.compile(
    rf"(?<![A-Za-z0-9])(?:{'|'.join(_ISSUED)})|-----BEGIN [A-Z ]*PRIVATE KEY.*"
    r"|(?<=://)[^\s/@'\"]+(?=@)|(?<=[Bb]earer )[\w.~+/=-]{8,}|(?<=hooks\.slack\.com/)[\w/]+"
)
# W&B's and Comet's keys, among others, are known only by being long and random.
_LONG_WORD = re.compile(r"(?<![A-Za-z0-9])[A-Za-z0-9]{24,}(?![A-Za-z0-9])")
_LEAST_CHANGES = 6
_QUOTED = r"(?:\"[^\"\n]+|'[^'\n]+)"
_NAMED_VALUES = (
    # token="...", "password": "...", password: str = "...", environ["KEY"] = "..."
    re.compile(rf"(?P<name>[\w-]+)[\"'\]]*\s*(?::\s*\w+\s*)?(?:==?|:)\s*[a-zA-Z]?(?P<value>{_QUOTED})"),
    # getenv("KEY", "..."), add_argument("--key", default="..."), login("...")
    re.compile(rf"[\"'](?P<name>[\w-]+)[\"'],\s*(?:[^()]*?default\s*=\s*)?(?P<value>{_QUOTED})(?=[\"']\s*[,)\]])"),
    re.compile(rf"(?P<name>login)\(\s*(?P<value>{_QUOTED})"),
    # auth=("user", "..."), HTTPBasicAuth("user", "...")
    re.compile(rf"(?P<name>[Aa]uth)\s*=?\s*\([^(),]+,\s*(?P<value>{_QUOTED})"),
    # A comment: the password is ..., token: ...
    re.compile(r"#.*?(?P<name>(?i:password|passphrase|secret|api[_-]?key))(?: is|:| ?=) *(?P<value>\S+)"),
    # --api-key=..., --password ..., and a URL's ?token=...
    re.compile(r"--(?P<name>[\w-]+)[= ](?P<value>[^\s\"'`-][^\s\"'`]*)"),
    re.compile(r"[?&](?P<name>[\w-]+)=(?P<value>[^\s\"'`&]+)"),
)
# Of a bare `key=`, which is usually a field's name, a value has to be this long, or hold a digit.
_VAGUE_NAMES, _SHORTEST_VAGUE = ("key", "token"), 12


def is_secret_name(name: str) -> bool:
    words = re.sub(r"(?<=[a-z])(?=[A-Z])|[-.]", "_", name).lower().strip("_")
    return _SECRET_NAME.search(words) is not None and _HARMLESS_NAME.search(words) is None


def is_secret(name: str, value: str) -> bool:
    """For an environment variable. Paths often hold a hash, which is no secret."""
    if is_secret_name(name) and name not in ("PWD", "OLDPWD"):
        return True
    spans = _spans_by_look(value) + _spans_by_name(value)
    return bool(spans or (not re.search(r"[/\\]", value) and _random_words(value)))


def found_in(text: str, is_code: bool) -> list[str]:
    """Outside code, a long random word is more likely a file's name or an item's id."""
    spans = _spans_by_look(text) + (_spans_by_name(text) + _random_words(text) if is_code else [])
    return [text[start:end] for start, end in spans]


def masked(text: str, keeps_length: bool = False) -> str:
    """With `keeps_length`, columns of a source line still count."""
    hidden = [False] * len(text)
    for start, end in _spans_by_look(text) + _spans_by_name(text) + _random_words(text):
        hidden[start:end] = [True] * (end - start)
    parts = []
    for position, character in enumerate(text):
        if not hidden[position]:
            parts.append(character)
        elif keeps_length:
            parts.append(MASK[0])
        elif not (position and hidden[position - 1]):
            parts.append(MASK)
    return "".join(parts)


def masked_arguments(arguments: list[str]) -> list[str]:
    """Also `--token VALUE` as two words, and `NAME=VALUE` as `env` and Hydra take it."""
    result = []
    for before, argument in zip(["", *arguments], arguments, strict=False):
        name, equals, _ = argument.partition("=")
        if before.startswith("-") and "=" not in before and is_secret_name(before) and not argument.startswith("-"):
            result.append(MASK)
        elif equals and is_secret_name(name):
            result.append(f"{name}={MASK}")
        else:
            result.append(argument if "/" in argument and "://" not in argument else masked(argument))
    return result


def _spans_by_look(text: str) -> list[tuple[int, int]]:
    return [found.span() for found in _BY_LOOK.finditer(text)]


def _spans_by_name(text: str) -> list[tuple[int, int]]:
    spans = []
    for found in (found for pattern in _NAMED_VALUES for found in pattern.finditer(text)):
        name, value = found["name"].lower(), found["value"].lstrip("\"'")
        is_field_name = name in _VAGUE_NAMES and len(value) < _SHORTEST_VAGUE and not re.search(r"\d", value)
        if (is_secret_name(found["name"]) or name in ("login", "sig", "x-amz-signature")) and not is_field_name:
            spans.append((found.end("value") - len(value), found.end("value")))
    return spans


def _random_words(text: str) -> list[tuple[int, int]]:
    """A class's name is long too, but changes between letters and digits once or twice, and seldom to a capital."""
    spans = []
    for found in _LONG_WORD.finditer(text):
        digit_runs = len(re.findall(r"[0-9]+", found[0]))
        short_runs = len(re.findall(r"(?<![a-z])[a-z]{1,2}(?![a-z])", found[0]))
        if 2 * digit_runs + short_runs >= _LEAST_CHANGES:
            spans.append(found.span())
    return spans
