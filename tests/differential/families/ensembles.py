"""Ensembles: shapes, optional and missing tensors, labels, streams, and configs to refuse."""

from dataclasses import replace

import numpy as np

from tests.differential.driver import Case, Difference
from tests.differential.ensemble_graphs import (
    add_members,
    draw_ensemble,
    odd_configs,
    write_labels,
)
from tests.differential.peer import UNARY, Answer

FLAGS = ("--exit-on-error=false", "--strict-readiness=false")
_FINAL = "triton_final_response"
_CODES = ("INTERNAL", "INVALID_ARG", "NOT_FOUND", "UNAVAILABLE", "UNSUPPORTED")


def generate(rng, repository, count):
    members, ensembles, cases = add_members(repository), [], []
    for number, (oddity, config) in enumerate(odd_configs(members).items()):
        repository.add(name := f"odd{number}", config)
        cases.append(_odd_case(name, oddity))
    for number in range(count // 5 + 1):
        made = draw_ensemble(rng, f"drawn{number}", members, streams=rng.random() < 0.4)
        write_labels(repository.add(made.name, made.config).parent, made.name)
        ensembles.append(made)
        if 1 in (len(made.steps), len(made.outputs)) and not made.is_nested:
            members.append(made.member)
    cases += [_request_case(rng, rng.choice(ensembles)) for _ in range(count - len(cases))]
    return cases[:count]


def _odd_case(name, oddity):
    def run(peer):
        x, told = {"x": np.float32([1, 2])}, {"replies": 2, "ends_on_a_reply": False}
        is_ready = peer.call("grpc", "is_model_ready", name).value
        return is_ready, peer.infer("http", name, x, parameters=told)

    return Case(oddity, run)


def _request_case(rng, made):
    member = made.member
    names = [name for name in made.inputs if rng.random() < (0.6 if name == "w" else 0.97)]
    rows = [rng.choice([1, 1, 1, 3, 8, 9]) if made.may_fail else 1] * bool(made.rows)
    inputs = {name: _values(rng, rows, made.inputs[name].dims, made.may_fail) for name in names}
    asked = rng.sample(list(made.outputs), rng.randint(0, len(made.outputs)))
    outputs = {name: rng.choice([0, 0, 1, 5]) for name in asked}
    replies = rng.choice([n for n in range(4) if n**member.forks < 100])
    told = {"replies": replies, "ends_on_a_reply": rng.random() < 0.5}
    if made.may_fail and rng.random() < 0.5:
        model = rng.choice(sorted(member.models))
        # Triton 2.51 crashes if an ensemble lacks an output. Later releases leave it out.
        gaps = [f"no {output}" for output in "yz" if (model, output) not in member.exposed]
        told[model] = rng.choice(["error", *gaps, *gaps, *["empty"] * (model != "square")])
        if told[model] == "empty":  # It also crashes on the classes of an empty tensor.
            outputs = dict.fromkeys(outputs, 0)
        # Which of two errors comes first is chance, and a bad shape gives INVALID_ARG.
        is_alone = len(made.steps) == len(member.models) == 1
        told["code"] = rng.choice(_CODES) if is_alone else "INVALID_ARG"
        told["from"] = rng.choice([0, 0, 1])
    options = {"parameters": told, "request_id": rng.choice(["", "mine"])}
    if rng.random() < 0.3:
        # Triton crashes if a nested ensemble answers with a sequence whose id is a string.
        options["sequence_id"] = rng.choice([7, 7 if made.is_nested else "seven"])
        options |= {"sequence_start": rng.random() < 0.5, "sequence_end": rng.random() < 0.5}
    transport = rng.choice([*UNARY, *["stream"] * (20 if member.forks else 1)])
    may_prune = 0 < len(asked) < len(made.outputs)

    def run(peer):
        call = (made.name, inputs, outputs)
        if transport != "stream":
            answer = peer.infer(transport, *call, **options)
            if may_prune and answer.is_ok:  # Triton often fails these, so check them another way.
                everything = dict.fromkeys(made.outputs, 0) | outputs
                whole = peer.infer(transport, made.name, inputs, everything, **options)
                assert not whole.is_ok or answer.outputs == {n: whole.outputs[n] for n in outputs}
            return answer
        answers = peer.stream(*call, **options, enable_empty_final_response=True)
        return _replies_of(answers) if member.forks else answers

    sent = {name: each.tolist() for name, each in inputs.items()}
    facts = {"transport": transport, "inputs": sent, "outputs": outputs, **options}
    return Case(made.name, run, facts | {"may_prune": may_prune, "config": made.config})


def _values(rng, rows, dims, is_free):
    """No two are alike, so that the order of classes is fixed."""
    usual = zip(dims, (1, 4)[-len(dims) :], strict=True)
    sizes = [rng.choice([n, n, 1, 4] if is_free else [n]) if d < 0 else d for d, n in usual]
    shape = [*rows, *sizes]
    return np.float32(rng.sample(range(1, 500), int(np.prod(shape)))).reshape(shape)


def _replies_of(answers):
    """In Triton, it is chance whether the final flag comes with the last reply or after it."""
    has_ended = bool(answers) and (not answers[-1].is_ok or answers[-1].value["parameters"][_FINAL])
    replies = []
    for each in answers:
        if not each.is_ok:
            replies.append(each)
        elif each.outputs:
            parameters = {k: v for k, v in each.value["parameters"].items() if k != _FINAL}
            replies.append(replace(each, value=each.value | {"parameters": parameters}))
    return [*replies, "the end" if has_ended else "no end"]


def _answers(seen):
    listed = seen if isinstance(seen, list) else [seen]
    return [each for each in listed if isinstance(each, Answer)]


def _says(seen, words):
    return any(words in each.message for each in _answers(seen))


def _only_we_load(oddity):
    def covers(case, tritons, ours):
        return case.name == oddity and (tritons[0], ours[0]) == (False, True)

    return covers


def _triton_skips_a_needed_step(case, tritons, ours):
    """A stream then just ends."""
    is_stuck = _says(tritons, "unexpected deadlock") or tritons == ["the end"]
    return case.facts.get("may_prune") and is_stuck and _answers(ours)


def _triton_lets_an_optional_input_stand_in(case, tritons, ours):
    is_unchecked = _says(tritons, "'NoneType' object") or tritons == ["the end"]
    return is_unchecked and _says(ours, "got input(s) ['w'], but missing required")


def _triton_sends_a_damaged_tensor(case, tritons, ours):
    tensors = [each for answer in _answers(tritons) for each in answer.outputs.values()]
    is_whole = all(t.bits is not None for each in _answers(ours) for t in each.outputs.values())
    may_hide_it = any(0 in each.shape or each.datatype == "BYTES" for each in tensors)
    if may_hide_it and _says(ours, "reshape does not fit"):
        return True
    return is_whole and any(each.bits is None for each in tensors)


def _triton_loses_a_sequences_flags(case, tritons, ours):
    """`probe` sees the loss, so values differ too."""

    def shapes(seen):
        return [(a.status, {n: t.shape for n, t in a.outputs.items()}) for a in _answers(seen)]

    has_flags = case.facts.get("sequence_start") or case.facts.get("sequence_end")
    has_gap = has_flags and {"no y", "no z"} & set(case.facts["parameters"].values())
    return has_gap and shapes(tritons) == shapes(ours)


def _labels_may_be_shifted(case, tritons, ours):
    is_answered = all(each.is_ok for each in _answers(tritons))
    return is_answered and _says(ours, "has 4 lines, but the model has")


def _triton_drops_replies_before_an_error(case, tritons, ours):
    theirs, own = _answers(tritons), _answers(ours)
    are_failed = theirs and own and not (theirs[-1].is_ok or own[-1].is_ok)
    return are_failed and len(theirs) < len(own) and theirs[:-1] == own[: len(theirs) - 1]


def _triton_crashes(case, tritons, ours):
    """We avoid the causes that we know. In the others, a step has failed."""
    return not all(each.is_ok for each in _answers(ours))


LISTED = [
    Difference("shows that they may be shifted", _labels_may_be_shifted),
    Difference("No failure of a step ends the server", _triton_crashes, is_a_crash=True),
    Difference("A step with no `model_version` uses the latest", _only_we_load("no version")),
    Difference("An ensemble needs no `platform`", _only_we_load("no platform")),
    Difference("A step may give a tensor that nothing uses", _only_we_load("unused tensor")),
    Difference("may also take tensors from before it", _only_we_load("joined across a fork")),
    Difference("release 2.51 does not know `max_inflight_requests`", _only_we_load("limited")),
    Difference("Any subset of the outputs can be asked for", _triton_skips_a_needed_step),
    Difference("even if an optional one was sent", _triton_lets_an_optional_input_stand_in),
    Difference("The flags reach every step", _triton_loses_a_sequences_flags),
    Difference("An output's data always fills its shape", _triton_sends_a_damaged_tensor),
    Difference("the replies before an error all arrive", _triton_drops_replies_before_an_error),
]
