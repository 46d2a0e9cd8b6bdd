"""Builds the soak's repository. Every model's right answer can be worked out from its input."""

import json
import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from tests.support import paddle_models
from tests.support.triton import Repository, ensemble, tensor

SOUND_CARD, FAULTY_CARD = 0, 1
POISON, ENDLESS, HUGE = 12345.0, 23456.0, 34567.0
"""Values that crash a run, hang it, and make it take 1 GiB. The first also faults a card."""
HARM = f"""
        if {POISON} in x:
            os._exit(1)
        while {ENDLESS} in x:
            time.sleep(1)
        held = [time.sleep(0.02) or np.ones(1 << 22) for _ in range(32 * ({HUGE} in x))]
"""
"""Lines for a method of a Python model or an op."""
LANGUAGE, PIPELINE = "language", "pipeline"
WORDS = [f"w{number}" for number in range(128)]

_ON_CPU = "instance_group { kind: KIND_CPU }"
_PYTHON = f"""
    def initialize(self, arguments):
        self.name = arguments["model_name"]
        with open(f"{{arguments['model_repository']}}/../../{{self.name}}.pid", "w") as file:
            file.write(str(os.getpid()))

    def execute(self, requests):
        inputs = [get(request, self.name + "_in") for request in requests]
        x = np.concatenate(inputs)
{HARM}
        return [reply(y=x + 7) for x in inputs]
"""
# Each gives `zero`, unless `is_bad` has a true value.
_HARMFUL_NODES = {
    # Where the division does not trap, its result is an index that Gather refuses.
    "crashing": """
        least = Constant<value = int64 {-9223372036854775808}>()
        bad = Cast<to = 7>(is_bad)
        above = Mul(bad, least)
        one = Constant<value = int64 {1}>()
        twice = Add(bad, bad)
        below = Sub(one, twice)
        index = Div(above, below)
        zeros = Constant<value = float[1] {0}>()
        zero = Gather(zeros, index)""",
    "hanging": """
        bad = Cast<to = 7>(is_bad)
        any = ReduceMax<keepdims = 0>(bad)
        many = Constant<value = int64 {1000000000000}>()
        steps = Mul(any, many)
        yes = Constant<value = bool {1}>()
        start = Constant<value = float {0}>()
        zero = Loop(steps, yes, start) <body = step (int64 i, bool go, float s)
            => (bool on, float t) { on = Identity(go)  t = Tanh(s) }>""",
    "ballooning": """
        bad = Cast<to = 7>(is_bad)
        any = ReduceMax<keepdims = 0>(bad)
        many = Constant<value = int64[1] {268435456}>()
        size = Mul(any, many)
        zeros = ConstantOfShape(size)
        zero = ReduceSum<keepdims = 0>(zeros)""",
}
HARMED_BY = {"crashing": POISON, "hanging": ENDLESS, "ballooning": HUGE}


@dataclass(frozen=True)
class Model:
    name: str
    answer: Callable
    width: int = 8
    tolerance: float = 0

    @property
    def input(self):
        """Paddle's requests name no model, so each has an input that no other has."""
        return "x" if self.name == "paddle" else f"{self.name}_in"


MODELS = {
    each.name: each
    for each in [
        Model("both_cards", lambda x: 2 * x),
        Model("faulty_card", lambda x: 3 * x),
        Model("sound_card", lambda x: 4 * x),
        Model("cpu", lambda x: 5 * x),
        Model("wide", lambda x: 6 * x, width=1 << 16),
        Model("paddle", np.vectorize(math.lgamma), width=3, tolerance=1e-5),
        Model("python", lambda x: x + 7),
        *(Model(name, lambda x: 8 * x) for name in HARMED_BY),
        Model(PIPELINE, lambda x: 2 * (x + 3)),
        Model("ensemble", lambda x: 5 * (4 * x + 7)),
    ]
}
USUAL = [model for model in MODELS.values() if model.name not in ("wide", PIPELINE)]
HOMES = {
    "both_cards": [f"npu:{SOUND_CARD}", f"npu:{FAULTY_CARD}"],
    "faulty_card": [f"npu:{FAULTY_CARD}"],
    "sound_card": [f"npu:{SOUND_CARD}"],
    LANGUAGE: [f"npu:{FAULTY_CARD}"],
    **{name: ["cpu"] for name in ("cpu", "wide", "paddle", "python", "lasting_python")},
    **{name: ["cpu"] for name in HARMED_BY},
    "double": [f"npu:{SOUND_CARD}", f"npu:{FAULTY_CARD}"],
}


def continuation(word, count):
    """What the language model says after that word."""
    return [WORDS[(WORDS.index(word) + step) % len(WORDS)] for step in range(1, count + 1)]


def build(folder):
    repository = Repository(folder)
    _scale(repository, "both_cards", 2, _on_cards(SOUND_CARD, FAULTY_CARD))
    _scale(repository, "faulty_card", 3, _on_cards(FAULTY_CARD))
    _scale(repository, "sound_card", 4, _on_cards(SOUND_CARD))
    _scale(repository, "cpu", 5, _ON_CPU)
    _scale(repository, "wide", 6, _ON_CPU)
    for name in HARMED_BY:
        _harmful(repository, name)
    repository.copy("paddle", paddle_models.unconvertible_model(), _ON_CPU)
    for name in ("python", "lasting_python"):
        repository.python(name, _PYTHON, f"{_ends(name)} dynamic_batching {{}} {_ON_CPU}")
    steps = ensemble(
        ("sound_card", {"sound_card_in": "ensemble_in"}, {"y": "first"}),
        ("lasting_python", {"lasting_python_in": "first"}, {"y": "second"}),
        ("cpu", {"cpu_in": "second"}, {"y": "y"}),
    )
    repository.add("ensemble", _ends("ensemble") + steps)
    context = 'parameters { key: "max_context" value { string_value: "64" } }'
    _save_counter(repository.add(LANGUAGE, f'backend: "llm" {context} {_on_cards(FAULTY_CARD)}'))
    return repository.root


def _on_cards(*cards):
    return f"instance_group {{ kind: KIND_NPU gpus: {list(cards)} }}"


def _ends(name):
    inputs, outputs = tensor("input", f"{name}_in", dims=[8]), tensor("output", "y", dims=[8])
    return f"max_batch_size: 16 {inputs} {outputs}"


def _scale(repository, name, factor, place):
    shape, x = f"float[N, {MODELS[name].width}]", MODELS[name].input
    graph = f"({shape} {x}) => ({shape} y) <float k = {{{factor}.0}}> {{ y = Mul({x}, k) }}"
    repository.onnx(name, graph, f"max_batch_size: 16 {place}")


def _harmful(repository, name):
    graph = f"""(float[N, 8] {name}_in) => (float[N, 8] y)
        <float k = {{8.0}}, float mark = {{{HARMED_BY[name]}}}> {{
        is_bad = Equal({name}_in, mark) {_HARMFUL_NODES[name]}
        scaled = Mul({name}_in, k)
        y = Add(scaled, zero) }}"""
    repository.onnx(name, graph, f"max_batch_size: 16 {_ON_CPU}")


def _save_counter(folder):
    """A Llama whose one layer adds nothing, and whose head picks the word after the last."""
    from safetensors.numpy import save_file
    from tokenizers import Tokenizer, models, pre_tokenizers

    size = len(WORDS)
    identity, layer = np.eye(size, dtype=np.float32), "model.layers.0"
    matrices = [f"self_attn.{role}" for role in "qkvo"] + ["mlp.gate", "mlp.up", "mlp.down"]
    norms = [f"{layer}.input_layernorm", f"{layer}.post_attention_layernorm", "model.norm"]
    weights = {
        "model.embed_tokens.weight": identity,
        "lm_head.weight": np.roll(identity, 1, axis=0),
        **{f"{layer}.{name}_proj.weight": 0 * identity for name in matrices},
        **{f"{name}.weight": np.ones(size, np.float32) for name in norms},
    }
    save_file(weights, folder / "model.safetensors")
    config = {
        "model_type": "llama",
        **dict.fromkeys(["hidden_size", "intermediate_size", "vocab_size"], size),
        "num_hidden_layers": 1,
        "num_attention_heads": 2,
        "max_position_embeddings": 64,
        "rms_norm_eps": 1e-5,
    }
    (folder / "config.json").write_text(json.dumps(config))
    tokenizer = Tokenizer(models.WordLevel({word: at for at, word in enumerate(WORDS)}, WORDS[0]))
    tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    tokenizer.save(str(folder / "tokenizer.json"))
    template = "{% for message in messages %}{{ message.content }} {% endfor %}"
    (folder / "tokenizer_config.json").write_text(json.dumps({"chat_template": template}))
