"""A prepared graph, read as the emulated atc reads it, gives what the model itself gives."""

from itertools import product

import numpy as np
import onnx
import onnx.parser
import onnxruntime
import pytest
from onnx import numpy_helper

from npu_serving.compiler.preparation.preparing import NotForCard, prepare, with_plain_nodes
from tests.emulator.ascend.atc.errors import AtcError
from tests.emulator.ascend.atc.parser import parse

TOOLKITS = {18: "8.1.RC1", 13: "6.0.1"}
OPEN_SIZES = {"N": 3, "L": 7, "H": 5, "W": 9}


def model_of(graph, opset, functions="", **weights):
    """`weights` gives the shape of each random one."""
    header = f'<ir_version: 10, opset_import: ["": {opset}, "own": 1]>'
    model = onnx.parser.parse_model(f"{header} model {graph} {functions}")
    random = np.random.default_rng(0)
    for name, shape in weights.items():
        values = random.normal(0, 0.7, shape).astype(np.float32)
        model.graph.initializer.append(numpy_helper.from_array(values, name))
    if not functions:
        del model.opset_import[1]
    return model


def copy_of(model):
    return onnx.ModelProto.FromString(model.SerializeToString())


def inputs_for(model):
    random, inputs = np.random.default_rng(1), {}
    for value in model.graph.input:
        tensor = value.type.tensor_type
        shape = [axis.dim_value or OPEN_SIZES[axis.dim_param] for axis in tensor.shape.dim]
        dtype = onnx.helper.tensor_dtype_to_np_dtype(tensor.elem_type)
        inputs[value.name] = random.normal(0, 2 if dtype.kind == "f" else 9, shape).astype(dtype)
    return inputs


def run(model, tensors):
    session = onnxruntime.InferenceSession(model.SerializeToString())
    results = session.run(None, {each.name: tensors[each.name] for each in session.get_inputs()})
    return {each.name: values for each, values in zip(session.get_outputs(), results, strict=True)}


def as_atc_reads_it(model, tensors, newest_opset=18):
    model = copy_of(model)
    parse(model, TOOLKITS[newest_opset])
    return run(model, tensors)


def agree(got, expected):
    return all(
        got[name].shape == values.shape and np.allclose(got[name], values, 1e-4, 1e-4)
        for name, values in expected.items()
    )


def prepared(model, newest_opset=18):
    return prepare(with_plain_nodes(copy_of(model)), newest_opset)


def assert_right_once_prepared(model, expected=None, inputs=None):
    inputs = inputs or inputs_for(model)
    expected = expected or run(model, inputs)
    for newest in TOOLKITS:
        result = prepared(model, newest)
        assert result.tail is None
        assert agree(as_atc_reads_it(result.front, inputs, newest), expected)


def is_misread(model):
    inputs = inputs_for(model)
    try:
        return not agree(as_atc_reads_it(model, inputs), run(model, inputs))
    except (AtcError, onnxruntime.capi.onnxruntime_pybind11_state.Fail):
        return True


def one_node(call, opset, shape="N, 4, 6, 6", kind="float", constants="", result=None, **weights):
    stored = f"<{constants}>" if constants else ""
    graph = f"({kind}[{shape}] x) => ({result or kind}[] y) {stored} {{ y = {call} }}"
    return model_of(graph, opset, **weights)


MISREAD = {
    "Shape": one_node("Shape<start = 1, end = -1>(x)", 18, result="int64"),
    "Gelu": one_node("Gelu(x)", 20),
    "Gelu by tanh": one_node('Gelu<approximate = "tanh">(x)', 20),
    "GroupNormalization": one_node("GroupNormalization<num_groups = 2>(x, s, b)", 21, s=4, b=4),
    "RMSNormalization": one_node("RMSNormalization(x, s)", 23, s=6),
    "Attention": one_node("Attention(x, x, x)", 23),
    "Swish": one_node("Swish(x)", 24),
    "ReduceL2": one_node("ReduceL2(x, axes)", 18, constants="int64[1] axes = {2}"),
    "a reduction over nothing": one_node("ReduceMean<noop_with_empty_axes = 1>(x)", 18),
    "any": one_node("ReduceMax(x, axes)", 20, kind="bool", constants="int64[1] axes = {1}"),
    "Mod": one_node("Mod(x, by)", 13, kind="int64", constants="int64[6] by = {3, -3, 4, -4, 5, 1}"),
    "AveragePool": one_node('AveragePool<auto_pad = "SAME_LOWER", kernel_shape = [2, 2]>(x)', 13),
    "a cubic Resize": one_node(
        'Resize<mode = "cubic", cubic_coeff_a = -0.5, exclude_outside = 1>(x, "", scales)',
        13,
        constants="float[4] scales = {1, 1, 1.5, 2}",
    ),
    "an antialiased Resize of named axes": one_node(
        'Resize<mode = "linear", antialias = 1, axes = [3, 2]>(x, "", "", sizes)',
        18,
        constants="int64[2] sizes = {3, 4}",
    ),
    "DeformConv": model_of(
        """(float[N, 4, 6, 6] x, float[N, 36, 3, 6] offsets, float[N, 18, 3, 6] mask)
        => (float[] y) {
            y = DeformConv<group = 2, offset_group = 2, strides = [2, 1], dilations = [1, 2],
                pads = [1, 2, 1, 2]>(x, w, offsets, b, mask)
        }""",
        19,
        w=(6, 2, 3, 3),
        b=6,
    ),
    "a function of its own": model_of(
        "(float[N, 4] x) => (float[N, 4] y) { y = own.Twice(x) }",
        20,
        '<domain: "own", opset_import: ["": 20]> Twice (a) => (b) { g = Gelu(a) b = Add(g, g) }',
    ),
    "a Gelu in a branch": model_of(
        """(float[2, 4] x) => (float[2, 4] y) <bool yes = {1}> {
            y = If(yes) <
                then_branch = a () => (float[2, 4] p) { p = Gelu(x) },
                else_branch = b () => (float[2, 4] q) { q = Neg(x) }
            >
        }""",
        20,
    ),
}


@pytest.mark.parametrize("name", MISREAD)
def test_what_atc_would_refuse_or_misread_is_right_once_prepared(name):
    assert is_misread(MISREAD[name])
    assert_right_once_prepared(MISREAD[name])


def test_an_uneven_split_and_a_hardmax_are_written_out():
    split = (
        "(float[N, L] x) => (float[] a, float[] b) { a, b = Split<axis = 1, num_outputs = 2>(x) }"
    )
    for model in (
        model_of(split, 18),
        one_node("Hardmax<axis = 1>(x)", 11),
        one_node("Hardmax(x)", 13),
    ):
        assert prepared(model).rewritten == [model.graph.node[0].op_type]
        assert_right_once_prepared(model)


@pytest.mark.parametrize("target", ["scales", "sizes"])
@pytest.mark.parametrize("rounding", ["round_prefer_floor", "round_prefer_ceil", "floor", "ceil"])
def test_each_nearest_resize_picks_the_same_pixels_at_any_size(rounding, target):
    modes = ["half_pixel", "pytorch_half_pixel", "asymmetric", "align_corners"]
    given = {
        "scales": ['"", s', "float[4] s = {1, 1, 2, 4}", "float[4] s = {1, 1, 0.5, 1.25}"],
        "sizes": ['"", "", s', "int64[4] s = {3, 2, 10, 18}", "int64[4] s = {3, 2, 2, 4}"],
    }
    inputs, *constants = given[target]
    for mode, constant in product(modes, constants):
        settings = f'nearest_mode = "{rounding}", coordinate_transformation_mode = "{mode}"'
        model = one_node(f"Resize<{settings}>(x, {inputs})", 13, "N, 2, H, W", constants=constant)
        assert_right_once_prepared(model)


@pytest.mark.parametrize(
    ("call", "opset", "constant"),
    [
        ('Resize<axes = [1, 2]>(x, "", "", s)', 18, "int64[2] s = {224, 224}"),
        ("Resize(x, none, s)", 11, "float[0] none = {}, float[4] s = {1, 1.5, 1.5, 1}"),
    ],
)
def test_a_nearest_resize_may_have_its_channels_last(call, opset, constant):
    assert_right_once_prepared(one_node(call, opset, "N, H, W, 3", constants=constant))


def test_the_resize_that_exporters_write_for_nearest_upsampling_is_left_to_the_card():
    call = 'Resize<nearest_mode = "floor", coordinate_transformation_mode = "asymmetric">(x, "", s)'
    model = one_node(call, 13, "N, 2, H, W", constants="float[4] s = {1, 1, 2, 2}")
    assert prepared(model).rewritten == []


def recurrent(kind, settings, length=5, direction="bidirectional", layout=0):
    gates, ways = {"LSTM": 4, "GRU": 3, "RNN": 1}[kind], 1 + (direction == "bidirectional")
    weights = {"w": (ways, gates * 4, 2), "r": (ways, gates * 4, 4), "b": (ways, gates * 8)}
    weights["h"] = (3, ways, 4) if layout else (ways, 3, 4)
    more, outputs = "", "y, last"
    if kind == "LSTM":
        weights["p"], more, outputs = (ways, 12), ", h, p", "y, last, cell"
    shape = f"3, {length}, 2" if layout else f"{length}, 3, 2"
    own = ", ".join(filter(None, [settings, f'hidden_size = 4, direction = "{direction}"']))
    graph = f"""(float[{shape}] x) => ({", ".join(f"float[] {n}" for n in outputs.split(", "))})
        <int32[3] lengths = {{5, 2, 4}}>
        {{ {outputs} = {kind}<{own}, layout = {layout}>(x, w, r, b, lengths, h{more}) }}"""
    return model_of(graph, 14, **weights)


@pytest.mark.parametrize(
    ("kind", "settings", "direction"),
    [
        ("GRU", "linear_before_reset = 1", "bidirectional"),
        ("GRU", "clip = 0.7", "reverse"),
        ("LSTM", "clip = 0.7", "bidirectional"),
        ("LSTM", "input_forget = 1", "forward"),
        (
            "LSTM",
            'activations = ["HardSigmoid", "LeakyRelu", "Tanh"], activation_alpha = [0.3, 0.1], '
            "activation_beta = [0.4]",
            "forward",
        ),
        ("RNN", "", "bidirectional"),
    ],
)
def test_a_recurrent_node_that_atc_would_misread_is_written_out_step_by_step(
    kind, settings, direction
):
    model = recurrent(kind, settings, direction=direction)
    assert is_misread(model)
    assert_right_once_prepared(model)


def test_a_recurrent_node_with_the_batch_first_is_turned_round():
    """ONNX Runtime has no such layout, so the answers come from the same node the usual way."""
    model, usual = recurrent("GRU", "", "L", layout=1), recurrent("GRU", "", "L")
    state = numpy_helper.to_array(model.graph.initializer[-1]).transpose(1, 0, 2)
    usual.graph.initializer[-1].CopyFrom(numpy_helper.from_array(state, "h"))
    inputs = inputs_for(model)
    plain = run(usual, {"x": inputs["x"].transpose(1, 0, 2)})
    expected = {"y": plain["y"].transpose(2, 0, 1, 3), "last": plain["last"].transpose(1, 0, 2)}

    assert_right_once_prepared(model, expected, inputs)


@pytest.mark.parametrize(
    ("model", "reason"),
    [
        (recurrent("GRU", "linear_before_reset = 1", "L"), "its GRU node .* linear_before_reset"),
        (
            model_of(
                """(float[N, 4] x) => (float[N, 4] y) <float s = {0.1}> {
                    same = Identity(x)
                    q = QuantizeLinear(same, s)
                    d = DequantizeLinear(q, s)
                    y = MatMul(d, w)
                }""",
                20,
                w=(4, 4),
            ),
            "its QuantizeLinear node .* has no parser in atc",
        ),
        (
            one_node('Pad<mode = "wrap">(x, p)', 19, "N, 4", constants="int64[4] p = {0, 1, 0, 1}"),
            "its Pad node .* mode that opset 18 lacks",
        ),
    ],
)
def test_what_cannot_be_rewritten_is_refused_by_the_name_of_its_own_operator(model, reason):
    with pytest.raises(NotForCard, match=reason):
        prepared(model)


TAILS = {
    "NonMaxSuppression": """
        boxes = Reshape(h, as_boxes)
        scores = Reshape(h, as_scores)
        picked = NonMaxSuppression(boxes, scores, most, overlap)
        y = Cast<to = 1>(picked)""",
    "NonZero": """
        high = Greater(h, overlap)
        places = NonZero(high)
        y = Cast<to = 1>(places)""",
    "CumProd": """
        rows = Shape(h)
        running = CumProd(h, one)
        y = Reshape(running, rows)""",
}


@pytest.mark.parametrize("operator", TAILS)
def test_a_tail_that_the_card_cannot_take_is_left_to_the_host(operator):
    model = model_of(
        f"""(float[N, 4] x) => (float[] y, float[N, 8] h, int64[1] width)
        <int64[3] as_boxes = {{0, 2, 4}}, int64[3] as_scores = {{0, 4, 2}}, int64 most = {{9}},
            float overlap = {{0.5}}, int64 one = {{1}}> {{
            product = MatMul(x, w)
            h = Gelu(product)
            width = Shape<start = 1>(product)
            {TAILS[operator]}
        }}""",
        26,
        w=(4, 8),
    )
    inputs, result = inputs_for(model), prepared(model)
    on_card = as_atc_reads_it(result.front, inputs)

    assert agree(on_card | run(result.tail, inputs | on_card), run(model, inputs))
    assert result.cut.reason.startswith(f"its {operator} node")
    assert all(len(values) == OPEN_SIZES["N"] for values in on_card.values())


def test_an_input_that_only_scales_the_boxes_never_reaches_the_card():
    model = model_of(
        """(float[N, 6, 8] x, float[N, 1] scale_factor) => (int64[] picked)
        <int64 most = {9}, int64[1] last = {2}> {
            small = MatMul(x, w)
            factor = Unsqueeze(scale_factor, last)
            boxes = Div(small, factor)
            scores = Transpose<perm = [0, 2, 1]>(small)
            picked = NonMaxSuppression(boxes, scores, most)
        }""",
        13,
        w=(8, 4),
    )
    result = prepared(model)

    assert [value.name for value in result.front.graph.input] == ["x"]
    assert result.cut.tensors == {"small": "float32", "scores": "float32"}


def test_a_shape_that_depends_on_data_stays_on_the_card_if_most_of_the_model_follows_it():
    graph = """(float[N, 4] x) => (float[] y) {
        places = NonZero(x)
        pairs = Transpose(places)
        numbers = Cast<to = 1>(pairs)
        y = MatMul(numbers, w)
    }"""
    result = prepared(model_of(graph, 13, w=(2, 2)))

    assert (result.tail, result.is_sized_by_data) == (None, True)


def test_an_opset_that_is_too_old_for_atc_is_raised():
    model = one_node("Relu(x)", 9)
    assert is_misread(model)
    assert_right_once_prepared(model)
