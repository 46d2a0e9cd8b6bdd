"""--input_shape and the gear flags: which shapes a model is compiled for."""

import re
from typing import NamedTuple

from .errors import AtcError, bad_value
from .flags import GEAR_FLAGS

OPEN = -1


class Plan(NamedTuple):
    mechanism: str
    bounds: dict
    """For each input, the least and the most of each axis. The most may be OPEN."""
    gears: list
    """For each gear, its values and each input's shape. A static model has one, a range none."""

    def declared(self, name):
        return [least if least == most else OPEN for least, most in self.bounds[name]]


def plan_shapes(flags, own_shapes):
    given = _given_bounds(flags, own_shapes)
    for name, shape in own_shapes.items():
        if name not in given and (shape is None or min(shape, default=1) < 1):
            raise bad_value("input_shape", "", f"input [{name}] has an open axis and no shape.")
    bounds = {
        name: given.get(name, [(n, n) for n in own_shapes[name] or ()]) for name in own_shapes
    }
    plan = Plan("range", bounds, [])
    shapes = {name: plan.declared(name) for name in {**given, **own_shapes}}
    has_open_axis = any(OPEN in shape for shape in shapes.values())
    flag = next((flag for flag in GEAR_FLAGS if flag in flags), None)
    if flag is None:
        return plan if has_open_axis else Plan("static", bounds, [([], shapes)])
    if "~" in flags.get("input_shape", "") or "input_shape_range" in flags:
        raise bad_value(flag, flags[flag], "it cannot be used with a shape range.")
    if not has_open_axis:
        raise AtcError("E10031", f"With --{flag}, some axis in --input_shape must be -1.")
    gears = [(values, _filled(flag, values, shapes)) for values in _gear_values(flag, flags[flag])]
    return Plan(GEAR_FLAGS[flag], bounds, gears)


def _given_bounds(flags, own_shapes):
    text = flags.get("input_shape") or re.sub(r"[][]", "", flags.get("input_shape_range", ""))
    given = {}
    for entry in filter(None, text.split(";")):
        name, has_colon, axes = entry.rpartition(":")
        found = [re.fullmatch(r" *(?:-1|(\d+)(?:~(\d+))?) *", a) for a in axes.split(",") if axes]
        if not has_colon or not all(found):
            raise AtcError("E10002", f"Value [{entry}] for --input_shape must be like a:1,3;b:1.")
        if (name := name.strip()) not in own_shapes:
            raise AtcError("E10016", f"Opname [{name}] in --input_shape is not found in the model.")
        bounds = [(int(m[1]), int(m[2] or m[1])) if m[1] else (1, OPEN) for m in found]
        if any(least < 1 or OPEN != most < least for least, most in bounds):
            raise bad_value("input_shape", entry, "a size must be above 0, and a range must rise.")
        if own_shapes[name] is not None and len(bounds) != len(own_shapes[name]):
            raise bad_value("input_shape", entry, f"the input has {len(own_shapes[name])} axes.")
        given[name] = bounds
    return given


def _gear_values(flag, text):
    entries = text.rstrip(",;").split("," if flag == "dynamic_batch_size" else ";")
    if not all(re.fullmatch(r"[1-9]\d*(,[1-9]\d*)*", entry) for entry in entries):
        raise bad_value(flag, text, "gears are whole numbers above 0.")
    if len(entries) < 2:
        raise AtcError("E10035", f"--{flag} has {len(entries)} gear, fewer than the minimum, 2.")
    if len(entries) > 100:
        raise AtcError("E10036", f"--{flag} has {len(entries)} gears, more than the maximum, 100.")
    if len(set(entries)) < len(entries):
        raise bad_value(flag, text, "a gear is repeated.")
    return [[int(value) for value in entry.split(",")] for entry in entries]


def _filled(flag, values, shapes):
    open_counts = [shape.count(OPEN) for shape in shapes.values()]
    if flag == "dynamic_batch_size":
        # github.com/hicann/ge, compiler/api/aclgrph/option_utils.cc. The manual allows a scalar.
        if [] in shapes.values():
            raise AtcError("E10012", "With --dynamic_batch_size, a shape needs at least one axis.")
        if any(OPEN in shape[1:] for shape in shapes.values()):
            raise AtcError("E10018", "With --dynamic_batch_size, only the first axis may be -1.")
        values = values * sum(open_counts)
    elif flag == "dynamic_image_size":
        if len(values) != 2 or any(OPEN in s and s[2:] != [OPEN] * 2 for s in shapes.values()):
            raise AtcError("E10019", "With --dynamic_image_size, only H and W may be -1, and both.")
        values = values * sum(map(bool, open_counts))
    if len(values) != sum(open_counts):
        raise bad_value(
            flag, values, f"each gear needs {sum(open_counts)} values, one for each -1."
        )
    rest = iter(values)
    return {name: [next(rest) if n == OPEN else n for n in shape] for name, shape in shapes.items()}
