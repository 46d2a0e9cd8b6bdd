"""A request template must read what the full decoder reads."""

from functools import lru_cache
from random import Random
from zlib import crc32

from npu_serving.fast_path.request_template import make_template
from tests.fuzz.mutations import mutate_bytes
from tests.fuzz.oracles import CALLERS_FAULT, described, unless_refused

_FILLERS = [b"true", b"null", b'"1"', b"1e39", b"-0", b"0.1", b"NaN", b",", b"[", b"{", b'"', b" "]


def against_templates(decode, seeds):
    """A check of bodies. Each is tried on the seeds' templates, and some get their own."""

    @lru_cache(maxsize=len(seeds) + 8)
    def template_of(body):
        return make_template(body, decode(body), decode)

    def check(body):
        inputs = unless_refused(CALLERS_FAULT, decode, body)
        for seed in seeds:
            _compare(template_of(seed), decode, seed, body)
        if inputs and crc32(body) % 4 == 0 and (template := template_of(body)):
            random = Random(body)
            _compare(template, decode, body, _refilled(template, body, random))
        return inputs is not None

    assert any(map(template_of, seeds))
    return check


def _refilled(template, body, random):
    if not (match := template.match(body)):
        return body
    start, end = match.span(random.randint(1, len(match.groups())))
    as_text = mutate_bytes(body[start:end], random, _FILLERS)
    return body[:start] + random.choice([as_text, random.randbytes(end - start)]) + body[end:]


def _compare(template, decode, *bodies):
    """They are read together, as a group is, so that one cannot spill into another."""
    matches = [template and template.match(body) for body in bodies]
    if all(matches) and (stacked := template.read([match.groups() for match in matches])):
        for at, body in enumerate(bodies):
            own = {name: each[at] for name, each in stacked.items()}
            assert described(own) == described(decode(body))
