"""The extension declares what it uses of libnghttp2. The real header must agree."""

import re
import shutil
import subprocess

import pytest

from tests.support.paths import ROOT

OURS = (ROOT / "npu_serving/transport/http2/native/library.h").read_text()
REAL = "#include <nghttp2/nghttp2.h>\n"
FIELDS = {
    "frame_hd": ["length", "stream_id", "type", "flags"],
    "nv": ["name", "value", "namelen", "valuelen", "flags"],
    "settings_entry": ["settings_id", "value"],
    "data_source": ["fd", "ptr"],
    "data_provider": ["source", "read_callback"],
    "frame": ["hd"],
}
OPAQUE = ["session", "session_callbacks", "option", "priority_spec"]


def complaints(source):
    command = ["cc", "-fsyntax-only", "-xc", "-"]
    done = subprocess.run(command, input=source, capture_output=True, text=True)
    return done.stderr if done.returncode else ""


def comparison(ours):
    claims = [f"(int)NG_{name} == NGHTTP2_{name}" for name in re.findall(r"NG_(\w+) =", ours)]
    for kind, fields in FIELDS.items():
        if kind != "frame":
            claims.append(f"sizeof(ng_{kind}) == sizeof(nghttp2_{kind})")
        for field in fields:
            for measure in ("offsetof({}, {})", "sizeof((({} *)0)->{})"):
                pair = (measure.format(prefix + kind, field) for prefix in ("ng_", "nghttp2_"))
                claims.append(" == ".join(pair))
    return "\n".join(
        [
            REAL + ours,
            *(f'_Static_assert({claim}, "");' for claim in claims),
            # From here on, our signatures are spelled with the real types.
            *(f"#define ng_{kind} nghttp2_{kind}" for kind in [*FIELDS, *OPAQUE]),
            '#define SAME(a, b) _Static_assert(__builtin_types_compatible_p(a, b), "");',
            "#define F(result, name, ...) SAME(__typeof__(nghttp2_##name), result(__VA_ARGS__))",
            "NG_FUNCTIONS(F)",
            "SAME(nghttp2_data_source_read_callback, NG_READER())",
        ]
    )


@pytest.fixture(autouse=True)
def real_header():
    if not shutil.which("cc") or complaints(REAL):
        pytest.skip("needs a C compiler and nghttp2.h (libnghttp2-dev)")


def test_our_declarations_are_the_librarys():
    assert complaints(comparison(OURS)) == ""


@pytest.mark.parametrize(
    ("right", "wrong"),
    [
        ("NG_HEADERS = 1", "NG_HEADERS = 2"),
        ("size_t namelen", "int namelen"),
        ("F(ssize_t, session_mem_recv", "F(int, session_mem_recv"),
        ("on_stream_close, int32_t", "on_stream_close, int64_t"),
    ],
)
def test_a_wrong_declaration_is_noticed(right, wrong):
    assert "assert" in complaints(comparison(OURS.replace(right, wrong)))
