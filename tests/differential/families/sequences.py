"""Sequences: both strategies, each control input, each kind of id, and more than fit at once."""

from dataclasses import dataclass

import numpy as np

from tests.differential.driver import Case, Difference
from tests.differential.peer import UNARY
from tests.support.triton import ensemble, tensor

FLAGS = ()
# A running sum for each id. It also tells what the server gave it beside `x`.
_SUM = """
    def initialize(self, arguments):
        self.sums = {}

    def execute(self, requests):
        return [self.answer(each) for each in requests]

    def answer(self, request):
        key, flags, x = request.correlation_id(), request.flags(), get(request)
        if not key:
            return reply()  # It fills an idle row.
        total = self.sums[key] = x.sum() + (0 if flags & 1 else self.sums.get(key, -1000))
        if flags & 2:
            del self.sums[key]
        if x.flat[0] < 0:
            return pb.InferenceResponse(error=pb.TritonError("negative"))
        given = {each.name(): each.as_numpy() for each in request.inputs()}
        seen = repr([key, flags, sorted((n, a.dtype.name, a.tolist()) for n, a in given.items())])
        shape = (1,) * x.ndim
        return reply(y=np.full(shape, total, np.int32), seen=np.full(shape, seen, object))
"""
_VALUES = ("int32_false_true: [3, 7]", "fp32_false_true: [0, 1]", "bool_false_true: [false, true]")
_NUMBERS = (1, 2, 77, 2**31, 2**32 + 1, 2**63 - 1)
_TEXTS = ("a", "1", "77", "序列", "s" * 128)
_LONGEST_TEXTS = tuple(each * 128 for each in "abcde")
"""Triton 2.51 can put no shorter id into a control input."""


@dataclass(frozen=True)
class _Model:
    name: str
    rows: int
    slots: int
    id_type: str
    """Of the control input, if it has one."""


def generate(rng, repository, count):
    id_types = ["", "STRING", "UINT64", rng.choice(["INT64", "INT32", "UINT32"])]
    strategies = rng.sample(["direct", "oldest"] * 2, 4)
    models = [
        _add_model(rng, repository, f"{strategy}{number}", strategy, id_type)
        for number, (strategy, id_type) in enumerate(zip(strategies, id_types, strict=True))
    ]
    for model in models[:]:
        steps = ensemble((model.name, {"x": "x"}, {"y": "y", "seen": "seen"}))
        repository.add(name := f"around_{model.name}", _ends(model.rows) + steps)
        models.append(_Model(name, model.rows, model.slots, model.id_type))
    makers = rng.choices([_in_turn, _on_a_stream, _odd_request], [4, 2, 3], k=count)
    return [make(rng, rng.choice(models)) for make in makers]


def _ends(rows):
    outputs = tensor("output", "y", "INT32", [1]) + tensor("output", "seen", "STRING", [1])
    return f"max_batch_size: {rows}\n{tensor('input', 'x', 'INT32', [-1])}{outputs}"


def _add_model(rng, repository, name, strategy, id_type):
    rows = rng.choice([0, 1, 2, 3])
    if (strategy, id_type) == ("direct", "STRING"):
        rows = min(rows, 1)  # An idle row has an empty id, so Triton 2.51 fails its whole batch.
    each = max(rows, 1) if strategy == "direct" else rng.randint(2, 3)
    instances = 1 + (each == 1)
    controls = {kind: rng.choice(_VALUES) for kind in rng.sample(["START", "END", "READY"], 2)}
    controls |= {"CORRID": f"data_type: TYPE_{id_type}"} if id_type else {}
    listed = "".join(
        f'control_input {{ name: "{kind}" control {{ kind: CONTROL_SEQUENCE_{kind} {how} }} }}\n'
        for kind, how in controls.items()
    )
    settings = f"max_candidate_sequences: {each}" * (strategy == "oldest")
    batching = f"max_sequence_idle_microseconds: 600000000 {strategy} {{ {settings} }}\n{listed}"
    group = f"instance_group {{ kind: KIND_CPU count: {instances} }}"
    repository.python(name, _SUM, f"{_ends(rows)}sequence_batching {{ {batching} }}\n{group}")
    return _Model(name, rows, each * instances, id_type)


def _ids(rng, model, count):
    choices = {"": _NUMBERS + _TEXTS, "STRING": _LONGEST_TEXTS}.get(model.id_type, _NUMBERS)
    return rng.sample(choices, min(count, len(choices)))


def _step(model, sequence, values, starts=False, ends=False):
    x = np.int32([values] if model.rows else values)
    flags = {"sequence_start": starts, "sequence_end": ends}
    return {"model": model.name, "inputs": {"x": x}, "sequence_id": sequence, **flags}


def _values(rng):
    return [rng.choice([*range(1, 12), -1]), *[1] * rng.randint(0, 2)]


def _case(name, model, steps, run):
    described = [{**each, "inputs": each["inputs"]["x"].tolist()} for each in steps]
    return Case(name, run, {"model": model, "steps": described})


def _in_turn(rng, model):
    """No more sequences than slots, with starts that are missing or come again."""
    ids = _ids(rng, model, rng.randint(1, min(model.slots, 3)))
    steps = [
        _step(model, rng.choice(ids), _values(rng), rng.random() < 0.4, rng.random() < 0.2)
        for _ in range(rng.randint(2, 9))
    ]
    steps += [_step(model, each, [0], ends=True) for each in ids]
    transports = rng.choices(UNARY, k=len(steps))

    def run(peer):
        return [peer.infer(how, **step) for how, step in zip(transports, steps, strict=True)]

    return _case("in turn", model, steps, run)


def _on_a_stream(rng, model):
    """Whole sequences, interleaved and sent at once. Some may have to wait for a slot."""
    waiting = {}
    for each in _ids(rng, model, rng.randint(1, model.slots + 2)):
        last = rng.randint(0, 3)
        waiting[each] = [
            _step(model, each, [rng.randint(1, 9)], at == 0, at == last) for at in range(last + 1)
        ]
    turns = [each for each, own in waiting.items() for _ in own]
    rng.shuffle(turns)
    steps = [waiting[each].pop(0) | {"request_id": str(at)} for at, each in enumerate(turns)]

    def run(peer):
        return sorted(
            peer.stream_all(steps), key=lambda each: each.value["id"] if each.is_ok else ""
        )

    return _case("on a stream", model, steps, run)


def _odd_request(rng, model):
    """It comes in the middle of a sequence, which must go on unharmed."""
    [own], transport = _ids(rng, model, 1), rng.choice(UNARY)
    whole = _step(model, 5 if type(own) is int else "5" * 128, [1], True, True)
    changes = {
        "no id": whole | {"sequence_id": 0},
        "empty id": whole | {"sequence_id": ""},
        "id of the other kind": whole | {"sequence_id": "5" if type(own) is int else 5},
        "short id": whole | {"sequence_id": 5 if type(own) is int else "5"},
        "long id": whole | {"sequence_id": "s" * 129},
        "end with no start": whole | {"sequence_start": False},
        "same digits of the other kind": _step(model, str(own) if type(own) is int else 77, [1]),
        "wrong shape with an end": _step(model, own, [[1]], ends=True),
        "wrong shape with a start": _step(model, own, [[1]], starts=True),
        "two rows": _step(model, own, [1]) | {"inputs": {"x": np.int32([[1], [2]])}},
        "a control input of its own": _step(model, own, [1]),
    }
    name, odd = rng.choice(list(changes.items()))
    if name == "a control input of its own":
        odd["inputs"]["START"] = odd["inputs"]["x"]
    steps = [_step(model, own, [2], starts=True), odd, _step(model, own, [3], ends=True)]
    return _case(name, model, steps, lambda peer: [peer.infer(transport, **each) for each in steps])


def _only_the_odd_request(name, id_types, tritons_status, our_status):
    def covers(case, tritons, ours):
        if case.name != name or case.facts["model"].id_type not in id_types:
            return False
        pairs = ((tritons[1], tritons_status), (ours[1], our_status))
        has_statuses = all(
            a.is_ok if status == 200 else a.failed_with(status) for a, status in pairs
        )
        return has_statuses and tritons[::2] == ours[::2]

    return covers


_ID_TYPES = ("STRING", "UINT64", "INT64", "UINT32", "INT32")
LISTED = [
    Difference(
        "A caller's mistake always gets 400",
        _only_the_odd_request("long id", ("", *_ID_TYPES), 501, 400),
    ),
    Difference(
        "A control input holds a string id of any length",
        _only_the_odd_request("short id", ["STRING"], 400, 200),
    ),
    Difference(
        "An id of the other kind than its control input is refused",
        _only_the_odd_request("id of the other kind", _ID_TYPES, 200, 400),
    ),
]
