"""Reads API keys and admin tokens, and reloads them and certificates when their files change."""

import hashlib
import logging
import re
import threading
import time
import weakref
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Generic, TypeVar

from npu_serving.core.errors import ServingError, bad_setup

log = logging.getLogger(__name__)

_Value = TypeVar("_Value")
_SECONDS_BETWEEN_LOOKS = 1.0

Digests = frozenset[bytes]
_SHORTEST = 16
_RULE = f"secrets of {_SHORTEST} or more ASCII characters, one a line"
_NOTE = re.compile(r"(?:^|[\s,])#.*")
_DATE_OR_ABBREVIATION = re.compile(
    r"(?:19|20)\d\d(?:-?[01]\d-?[0-3]\d(?:T[\d:]+Z?)?)?(?![A-Za-z\d])"
    r"|^\+\d+|(?<![^-_./:])(?:[a-z\d]{1,3}|[A-Z\d]{1,3}|[a-z]{4,5}|[A-Z]{4,5}|\d+|x+|X+)(?![^-_./:])"
)
_PART = re.compile(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])|\d+")
_NO_NAME = re.compile(
    r"(?:\d[A-Za-z]+\d*){3}|[A-Z\d]{29}|[a-z\d]{29}|^\d+$|[\da-fA-F]{8}(?:-[\da-fA-F]{4}){3}-"
)
_NO_WORD = re.compile(r".{,2}|[a-f]+|(.)\1+")
# In characters that are no part of a word. Beside generated secrets, a line is held to more.
_LEAST_RANDOM, _LEAST_BESIDE_GENERATED, _GENERATED = 7, 12, 20
_NOT_SECRETS = {
    "an email or web address": r"[\w.+-]+@[\w-]+(\.[\w-]+)*\.[A-Za-z]+|https?://.*",
    "a title or a ruled line": r".*:|\[.*\]|<.*>|\W+|_+|(\W)\1\1.*",
    "a note that does not start with #": r"(//|;|/\*).*",
    "quotes": r"([\"'`]).*\1",
    "a name joined to a secret": r".+[:;=|][0-9a-fA-F]{32,}|[0-9a-fA-F]{32,}[:;|#].*|[A-Z_]+=\w.*",
}


def digest(secret: bytes) -> bytes:
    """Digests are compared, so that the time taken tells nothing of a secret."""
    return hashlib.sha256(secret).digest()


class FromFiles(Generic[_Value]):
    """Holds a value that is reloaded from its files. While they are invalid, the old one stays."""

    def __init__(self, read: Callable[[], _Value], paths: Iterable[Path | None]) -> None:
        self._read = read
        self._paths = [path for path in paths if path]
        self._stamps = self._invalid_stamps = self._stamps_now()
        self.value = read()
        if self._paths:
            threading.Thread(
                target=_watch, args=[weakref.ref(self)], name="npu_serving-secrets", daemon=True
            ).start()

    def _refresh(self) -> None:
        if (stamps := self._stamps_now()) == self._stamps:
            return
        try:
            self.value = self._read()
        except ServingError as error:
            if stamps != self._invalid_stamps:
                log.warning("%s; what was read before stays in force", error)
            self._invalid_stamps = stamps
        else:
            self._stamps = stamps
            log.info("read %s again", ", ".join(map(str, self._paths)))

    def _stamps_now(self) -> list[object]:
        return list(map(_stamp, self._paths))


def _watch(reference: "weakref.ref[FromFiles[_Value]]") -> None:
    """In a thread, so that no request waits for the disk."""
    while watched := reference():
        try:
            watched._refresh()
        except OSError as error:
            log.debug("cannot look at the keys or certificates: %s", error)
        del watched
        time.sleep(_SECONDS_BETWEEN_LOOKS)


def _stamp(path: Path) -> object:
    try:
        facts = path.stat()
    except OSError:
        return None
    return facts.st_ino, facts.st_size, facts.st_ctime_ns


def digests_in_variable(text: str, name: str) -> Digests:
    """Commas or white space part the secrets."""
    return _digests(_lines(text), f"${name}")


def digests_in_file(text: str, source: object) -> Digests:
    """A file is stricter than a variable, since people write names and titles in it."""
    lines = _lines(text)
    digests = _digests(lines, source)
    generated = {len(each) for line in lines for each in line if _randomness(each) >= _GENERATED}
    are_passphrases = _are_all_passphrases(text, lines)
    for number, secrets in enumerate(lines, 1):
        # Secrets from one generator are alike, and a secret and its owner's name are not.
        if len({(len(each), any(map(str.isdigit, each))) for each in secrets}) > 1:
            raise _refusal(source, number, "values of different forms, and one may be a name")
        for each in () if are_passphrases else secrets:
            stands_out = generated and len(each) not in generated
            if _randomness(each) < (_LEAST_BESIDE_GENERATED if stands_out else _LEAST_RANDOM):
                raise _refusal(source, number, "text that reads as words, and may be a name")
    return digests


def _are_all_passphrases(text: str, lines: list[list[str]]) -> bool:
    """Words are names only beside something that looks more like a secret, even a withdrawn one."""
    secrets = [each for line in lines for each in line]
    return (
        all(_randomness(each) < _LEAST_RANDOM for each in secrets)
        and all(_randomness(word) < _GENERATED for word in text.split())
        and len({any(map(str.isdigit, each)) for each in secrets}) == 1
    )


def _randomness(text: str) -> int:
    """How many of its letters and digits are not words, abbreviations or dates."""
    if _NO_NAME.search(text):
        return len(text)
    parts = _PART.findall(_DATE_OR_ABBREVIATION.sub(" ", text))
    return sum(len(part) for part in parts if not _is_word(part.lower()))


def _is_word(part: str) -> bool:
    has_vowels = 6 * sum(map(part.count, "aeiouy")) >= len(part)
    return has_vowels and not _NO_WORD.fullmatch(part)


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
