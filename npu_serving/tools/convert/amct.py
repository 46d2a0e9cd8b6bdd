"""int8 on a card, by the route that Huawei documents: `atc` calls AMCT to calibrate as it compiles.

The file's keys are from the `--compression_optimize_conf` page of the ATC manual. This has not run
with a real `atc`.
"""

from dataclasses import replace
from pathlib import Path

import numpy as np

from npu_serving.compiler import atc_options
from npu_serving.compiler.atc_options import PLAIN_NAME
from npu_serving.compiler.examples import read_examples
from npu_serving.compiler.gears import spelled
from npu_serving.core.errors import bad_setup
from npu_serving.core.spec import ModelSpec
from npu_serving.core.tensors import OPEN

NEEDS = "atc calibrates int8 with Huawei's AMCT (acl) package, on a card in this host"
_MOST_ROWS = 32
"""They run as one batch, and the manual warns that a large one fails."""


def calibrating(spec: ModelSpec, chip: str, scratch: Path) -> ModelSpec:
    """With the `atc` options that quantise it. `scratch` needs a path that `atc` can take."""
    assert spec.signature
    options = spec.options
    if not options.accuracy_inputs:
        raise bad_setup("int8 needs real samples to calibrate on; give --inputs FILE.npz")
    if options.shape_gears or len(options.batch_gears) > 1 or options.keep_fp32:
        raise bad_setup(
            "int8 on a card has one shape, that of --inputs at a batch of 1 or of one "
            "--batch_gears, and no fp32 nodes; leave out the other gears and keep_fp32"
        )
    samples = read_examples(options.accuracy_inputs, spec.signature)[:_MOST_ROWS]
    rows, files, calibrated, compiled = max(options.batch_gears, default=1), [], {}, {}
    for index, tensor in enumerate(spec.signature.inputs):
        if not (PLAIN_NAME.fullmatch(tensor.name) and tensor.shape):
            raise bad_setup(
                f"AMCT needs a plain name and a known rank, and {tensor.name!r} lacks one"
            )
        taken = samples if tensor.shape[0] == OPEN else samples[:1]
        values = np.concatenate([sample[tensor.name] for sample in taken])
        files.append(scratch / f"calibration_{index}.bin")
        values.tofile(files[-1])
        calibrated[tensor.name] = values.shape
        batch = rows if tensor.shape[0] == OPEN else tensor.shape[0]
        compiled[tensor.name] = (batch, *values.shape[1:])
    config = scratch / "compression.cfg"
    config.write_text(
        "calibration:\n{\n"
        f"    input_data_dir: {','.join(map(str, files))}\n"
        f"    input_shape: {spelled(calibrated)}\n"
        f"    infer_soc: {chip}\n"
        "}\n"
    )
    ours = {"compression_optimize_conf": str(config), "input_shape": spelled(compiled)}
    words = atc_options.flag_words({**ours, **atc_options.user_flags(options)})
    return replace(spec, options=replace(options, atc_options=tuple(words)))
