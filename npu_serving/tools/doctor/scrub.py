"""Takes keys and payloads out of text that is going into a bug report."""

import re
from collections.abc import Mapping

REMOVED = "[removed]"

_SECRET_NAME = r"key|token|secret|passw(?:or)?d|passphrase|credential|auth(?:orization)?|cookie"
_SHORTEST_SECRET = 6
_NUMBER = r"(?:0x[0-9a-f]+|[-+]?\d+(?:\.\d+)?(?:e[-+]?\d+)?)"
# Each keeps its first group, and loses the rest of the match.
_PATTERNS = [
    re.compile(pattern, re.IGNORECASE)
    for pattern in (
        rf"((?:{_SECRET_NAME})s?[\"']?[ \t]*[=:\[][ \t]*).+",
        rf"(--[\w-]{{0,40}}(?:{_SECRET_NAME})s?[ \t]+|\bbearer[ \t]+)\S+",
        r"(://)[^/\s@]{1,400}(?=@)",
        r"(\b(?:payload|body|prompt|feed)[ \t]*[=:][ \t]*).+",
        r"()\{[ \t]*[\"'].+",
        # More numbers than any shape has.
        rf"()(?<![\w.]){_NUMBER}(?:[, \[\]]{{1,6}}{_NUMBER}){{8,}}",
        r"()[a-z0-9+/=]{60,}",
    )
]


def scrub(text: str, env: Mapping[str, str]) -> str:
    """Also removes the value of each variable in `env` that is named like a secret."""
    secrets = (value for name, value in env.items() if re.search(_SECRET_NAME, name, re.I))
    for secret in sorted(secrets, key=len, reverse=True):
        if len(secret) >= _SHORTEST_SECRET:
            text = text.replace(secret, REMOVED)
    for pattern in _PATTERNS:
        text = pattern.sub(rf"\1{REMOVED}", text)
    return text
