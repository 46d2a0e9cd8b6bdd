"""Reading API keys or admin tokens from text, so that nothing else in it becomes one."""

import re

from npu_serving.core.errors import ServingError, bad_setup
from npu_serving.wire.secrets import Digests, digest

_SHORTEST = 16
_RULE = f"secrets of {_SHORTEST} or more ASCII characters, one a line"
_NOTE = re.compile(r"(?:^|[\s,])#.*")
_GENERATED = re.compile(r"(?=[A-Za-z]{0,19}\d)[A-Za-z\d]{20}|-[\da-f]{4}-[\da-f]{12}")
_WORDS = re.compile(r"[A-Za-z]+(?:[-_.](?:[A-Za-z]+|\d{1,4}))+")
_NOT_SECRETS = {
    "an email or web address": r"[\w.+-]+@[\w-]+(\.[\w-]+)*\.[A-Za-z]+|https?://.*",
    "a title or a ruled line": r".*:|\[.*\]|<.*>|\W+|_+|(\W)\1\1.*",
    "a note that does not start with #": r"(//|;|/\*).*",
    "quotes": r"([\"'`]).*\1",
    "a name joined to a secret": r".+[:;=|][0-9a-fA-F]{32,}|[0-9a-fA-F]{32,}[:;|#].*|[A-Z_]+=\w.*",
}


def digests_in_variable(text: str, name: str) -> Digests:
    """Commas or white space part the secrets."""
    return _digests(_lines(text), f"${name}")


def digests_in_file(text: str, source: object) -> Digests:
    """A file is stricter than a variable, since people write names and titles in it."""
    lines = _lines(text)
    digests = _digests(lines, source)
    has_generated = _GENERATED.search(" ".join(map(" ".join, lines)))
    for number, secrets in enumerate(lines, 1):
        # Secrets from one generator are alike, and a secret and its owner's name are not.
        if len({(len(each), any(map(str.isdigit, each))) for each in secrets}) > 1:
            raise _refusal(source, number, "values of different forms, and one may be a name")
        if has_generated and any(map(_WORDS.fullmatch, secrets)):
            raise _refusal(source, number, "plain words, which may be a name or a title")
    return digests


def _lines(text: str) -> list[list[str]]:
    return [_NOTE.sub("", line).replace(",", " ").split() for line in text.split("\n")]


def _digests(lines: list[list[str]], source: object) -> Digests:
    numbered = [(number, each) for number, line in enumerate(lines, 1) for each in line]
    if not numbered:
        raise bad_setup(f"{source} must hold {_RULE}; make one with: openssl rand -hex 32")
    for number, secret in numbered:
        if len(secret) < _SHORTEST:
            raise _refusal(source, number, "a shorter word")
        if not (secret.isascii() and secret.isprintable()):
            raise _refusal(source, number, "another kind of character")
        for what, pattern in _NOT_SECRETS.items():
            if re.fullmatch(pattern, secret):
                raise _refusal(source, number, what)
    return frozenset(digest(secret.encode()) for _, secret in numbered)


def _refusal(source: object, line: int, what: str) -> ServingError:
    """The message never shows the line, which may hold a secret."""
    return bad_setup(
        f"{source} must hold {_RULE}, but line {line} has {what}; start a note with ' #', "
        "and make a secret with: openssl rand -hex 32"
    )
