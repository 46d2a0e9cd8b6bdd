"""Every protocol's tensors, as far as the arrays that an engine would get."""

from tests.fuzz.targets import tensor_bounds, tensors_kserve, tensors_paddle, tensors_pipeline

_PARTS = (tensors_paddle, tensors_kserve, tensors_pipeline, tensor_bounds)
FORMS = [form for part in _PARTS for form in part.FORMS]
WORDS = [
    *(f'"{name}"' for part in _PARTS for name in part.NAMES),
    *("NaN", "-Infinity", "null", "true", "1e999", "\\ud800", "\\\\", '\\"', "\ufeff", "[]", "{}"),
    *("'<f4'", "'|O'", "'<U0'", "'|V3'", "'<M8[s]'", "[('a','<i2',(2,))]", "('<i2',(2,))", "True"),
]
COVERS = [
    "core/*scan.py",
    "core/json_text.py",
    "core/checks.py",
    "fast_path/request_template.py",
    "protocols/paddle/binding.py",
    "protocols/paddle/*_codec.py",
    "protocols/kserve/*_codec.py",
    "protocols/kserve/generate.py",
    "protocols/kserve/json_tensors.py",
    "protocols/pipeline/codec.py",
    "protocols/pipeline/tensors.py",
]
