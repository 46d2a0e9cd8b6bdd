"""Draws ensembles at random over a few Python models, and spoils some of them."""

from dataclasses import dataclass, field, replace
from typing import NamedTuple

from npu_serving.models.contract import fits
from tests.support.triton import ensemble, tensor

# One script for every member. The parameter that has a member's name tells it how to fail.
SCRIPT = """
    def initialize(self, arguments):
        self.name = arguments["model_name"]

    def execute(self, requests):
        if not self.name.startswith("many"):
            return [self.answer(each, get(each), 0) for each in requests]
        for each in requests:
            sender, told = each.get_response_sender(), json.loads(each.parameters())
            replies = [self.answer(each, get(each) + n, n) for n in range(told["replies"])]
            last = replies.pop() if replies and told["ends_on_a_reply"] else None
            for response in replies:
                sender.send(response)
            sender.send(last, flags=pb.TRITONSERVER_RESPONSE_COMPLETE_FINAL)

    def answer(self, request, x, number):
        told = json.loads(request.parameters())
        fault = told.get(self.name, "")
        if fault == "error" and number >= told["from"]:
            code = getattr(pb.TritonError, told["code"])
            return pb.InferenceResponse(error=pb.TritonError("no", code))
        if self.name == "probe":
            seen = [request.request_id(), request.correlation_id(), request.flags(), told]
            x = x + __import__("zlib").crc32(json.dumps(seen, sort_keys=True).encode()) % 1000
        w = pb.get_input_tensor_by_name(request, "w")
        y = 2 * (x.swapaxes(1, 2) if x.ndim == 3 else x) + (w.as_numpy().sum() if w else 0)
        outputs = {"y": np.ascontiguousarray(y, np.float32), "z": -x}
        if fault == "empty":
            outputs["z"] = x[..., :0]
        return reply(**{name: a for name, a in outputs.items() if fault != f"no {name}"})
"""


class Form(NamedTuple):
    """How a config declares a tensor."""

    is_batched: bool
    dims: tuple[int, ...]

    def joins(self, other):
        whole = [(-1,) * each.is_batched + each.dims for each in (self, other)]
        return fits(self.dims, other.dims) or fits(*whole)


class Member(NamedTuple):
    name: str
    inputs: dict[str, Form]
    """`x`, and perhaps `w`, which is optional."""
    outputs: dict[str, Form]
    forks: int = 0
    """How many decoupled steps it has."""
    models: frozenset[str] = frozenset()
    """The Python models in it."""
    exposed: frozenset[tuple[str, str]] = frozenset()
    """Each model's output that is the output of an ensemble too."""


def add_members(repository):
    """Only `y` has labels. `square` reshapes, and `probe` adds a digest of the options."""
    members = []
    for name, rows, dims in [
        *[("rows", 8, [-1]), ("flat", 0, [-1]), ("table", 0, [-1, -1]), ("square", 8, [4])],
        *[("probe", 0, [-1]), ("many", 0, [-1]), ("many_rows", 8, [-1])],
    ]:
        more = "reshape { shape: [2, 2] }" * (name == "square")
        config = f"max_batch_size: {rows}\ninstance_group {{ kind: KIND_CPU }}\n"
        config += tensor("input", "x", dims=dims, more=more)
        config += tensor("input", "w", dims=dims, more="optional: true")
        config += tensor("output", "y", dims=dims, more=f'{more} label_filename: "labels.txt"')
        config += tensor("output", "z", dims=dims, more=more)
        config += "dynamic_batching {}" * (name == "rows")
        config += "model_transaction_policy { decoupled: true }" * name.startswith("many")
        write_labels(repository.python(name, SCRIPT, config).parents[1], name)
        form = Form(rows > 0, tuple(dims))
        ends = dict.fromkeys("xw", form), dict.fromkeys("yz", form)
        members.append(Member(name, *ends, name.startswith("many"), frozenset([name])))
    return members


def write_labels(folder, prefix):
    (folder / "labels.txt").write_text("".join(f"{prefix} {n}\n" for n in range(4)))


@dataclass
class Ensemble:
    name: str
    rows: int
    inputs: dict[str, Form]
    outputs: dict[str, Form]
    steps: list[tuple[Member, dict[str, str], dict[str, str]]]
    more: dict[str, str] = field(default_factory=dict)
    """Further fields of an input or an output, by its name."""

    @property
    def is_nested(self):
        return any(member.name not in member.models for member, _, _ in self.steps)

    @property
    def may_fail(self):
        """Triton 2.51 can hang if a nested ensemble fails while another step is under way."""
        return not self.is_nested or (len(self.steps) == 1 and not self.member.forks)

    @property
    def member(self):
        """As a later ensemble's step sees it."""
        inside = [step[0] for step in self.steps]
        models = frozenset().union(*(each.models for each in inside))
        forks = sum(each.forks for each in inside)
        exposed = frozenset().union(*(each.exposed for each in inside))
        for each, _, gives in self.steps:
            exposed |= {(each.name, own) for own, name in gives.items() if name in self.outputs}
        return Member(self.name, self.inputs, self.outputs, forks, models, exposed)

    @property
    def config(self):
        text = f"max_batch_size: {self.rows}\n"
        for side, forms in (("input", self.inputs), ("output", self.outputs)):
            for name, form in forms.items():
                more = self.more.get(name, "") + " optional: true" * (name == "w")
                text += tensor(side, name, dims=form.dims, more=more)
        return text + ensemble(*[(member.name, *maps) for member, *maps in self.steps])


def draw_ensemble(rng, name, members, streams):
    """One that Triton loads. Its requests may still fail, where shapes meet badly."""
    rows = rng.choice([0, 8])
    own = [Form(rows > 0, dims) for dims in [(-1,), (4,), *[(-1, -1)] * (not rows)]]
    given = rng.choice(own)
    uses = {"x": [given], "w": [given]}  # Each tensor's declarations must all agree.
    usable, steps = ["x", "w"], []

    def joining(form):
        return [each for each in usable if all(map(form.joins, uses[each]))]

    for number in range(rng.randint(1, 4)):
        forks = streams and rng.random() < 0.4
        able = [each for each in members if bool(each.forks) == forks]
        member = rng.choice(rng.choice([able, [m for m in able if m.name in m.models]]))
        if not (sources := [each for each in joining(member.inputs["x"]) if each != "w"]):
            continue
        takes = {"x": rng.choice([sources[-1], rng.choice(sources)])}
        if "w" in member.inputs and joining(member.inputs["w"]) and rng.random() < 0.6:
            takes["w"] = rng.choice(joining(member.inputs["w"]))
        gives = {output: f"{output}{number}" for output in member.outputs}
        for key, used in takes.items():
            uses[used].append(member.inputs[key])
        uses |= {gives[output]: [form] for output, form in member.outputs.items()}
        usable = [*([] if forks else usable), *gives.values()]
        steps.append((member, takes, gives))
    ends = [(each, form) for form in own for each in joining(form) if each not in ("x", "w")]
    if not ends:
        return draw_ensemble(rng, name, members, streams)
    outputs = dict([max(ends, key=lambda end: end[0][1:]), *rng.choices(ends, k=rng.randint(0, 2))])
    steps, needed = _only_needed(steps, outputs)
    rng.shuffle(steps)
    made = Ensemble(name, rows, {each: given for each in "xw" if each in needed}, outputs, steps)
    if rng.random() < 0.2:
        made.more[rng.choice(list(outputs))] = 'label_filename: "labels.txt"'
    return _reshaped(rng, made) if rng.random() < 0.3 else made


def _only_needed(steps, outputs):
    kept, needed = [], set(outputs)
    for member, takes, gives in reversed(steps):
        if gives := {output: name for output, name in gives.items() if name in needed}:
            kept.append((member, takes, gives))
            needed.update(takes.values())
    return kept, needed


def _reshaped(rng, made):
    """Its clients see four values as two by two."""
    for forms in (made.inputs, made.outputs):
        for name, form in forms.items():
            if form.dims == (4,) and rng.random() < 0.7:
                forms[name] = form._replace(dims=(2, 2))
                made.more[name] = made.more.get(name, "") + " reshape { shape: [4] }"
    return made


def odd_configs(members):
    """Configs with one mistake or oddity each, by its name."""
    flat, rows, table, many = (
        next(each for each in members if each.name == name)
        for name in ("flat", "rows", "table", "many")
    )
    form, only = flat.inputs["x"], (flat, {"x": "x"}, {"y": "y"})
    base = Ensemble("", 0, {"x": form}, {"y": form}, [only])
    plain, fork = base.config, (many, {"x": "x"}, {"y": "t"})

    def with_steps(*steps, **changes):
        return replace(base, steps=list(steps), **changes).config

    return {
        "made twice": with_steps(only, only),
        "never made": with_steps((flat, {"x": "x"}, {"y": "t"})),
        "fed by nothing": with_steps((flat, {"x": "x", "w": "t"}, {"y": "y"})),
        "required input not mapped": with_steps((flat, {"w": "x"}, {"y": "y"})),
        "unknown input": with_steps((flat, {"x": "x", "q": "x"}, {"y": "y"})),
        "unknown output": with_steps((flat, {"x": "x"}, {"q": "y"})),
        "two outputs as one": with_steps((flat, {"x": "x"}, {"y": "y", "z": "y"})),
        "no output map": with_steps(only, (flat, {"x": "x"}, {})),
        "no steps": with_steps(),
        "cycle": with_steps((flat, {"x": "x", "w": "y"}, {"y": "y"})),
        "missing member": with_steps((flat._replace(name="absent"), *only[1:])),
        "missing version": plain.replace("model_version: -1", "model_version: 2"),
        "first version": plain.replace("model_version: -1", "model_version: 1"),
        "no version": plain.replace("model_version: -1", ""),
        "other type": plain.replace("FP32", "INT32"),
        "other rank": with_steps((table, *only[1:])),
        "larger batch": with_steps((rows, *only[1:]), rows=9),
        "unused input": with_steps(only, inputs={"x": form, "v": form}),
        "unused tensor": with_steps((flat, {"x": "x"}, {"y": "y", "z": "t"})),
        "input as output": with_steps(only, outputs={"y": form, "x": form}),
        "instances": plain + "instance_group { kind: KIND_CPU }",
        "optimization": plain + "optimization { priority: PRIORITY_MAX }",
        "warm-up": plain + 'model_warmup { name: "w" }',
        "two schedulers": plain + "dynamic_batching {}",
        "no platform": plain.replace('platform: "ensemble"', ""),
        "a backend": plain + 'backend: "python"',
        "says decoupled": plain + "model_transaction_policy { decoupled: true }",
        "limited": plain.replace("scheduling {", "scheduling { max_inflight_requests: 1"),
        "joined across a fork": with_steps(fork, (flat, {"x": "t", "w": "x"}, {"y": "y"})),
        "forks side by side": with_steps(
            fork, (many, {"x": "x"}, {"y": "u"}), (flat, {"x": "t", "w": "u"}, {"y": "y"})
        ),
    }
