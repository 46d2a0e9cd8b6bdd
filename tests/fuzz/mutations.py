"""Changes to an input, from blind ones to those that know its syntax."""

import json
import re
from copy import deepcopy

from google.protobuf.message import DecodeError

NUMBERS = [0, 1, -1, 2, 3, 4, 12, 13, 16, 17, 20, 255, 256, 65536, 2**31 - 1, -(2**31)]
NUMBERS += [2**31, 2**32, 2**62, 2**63 - 1, 2**63, 2**64]
FRACTIONS = [0.5, -0.0, 1e39, 1e308, float("inf"), float("nan")]
TEXTS = ["", " ", "1", "-1", "\0", "\n", "é", "²", "\ud800", "%s{}", "x" * 300, "9" * 4400]
_ATOMS = [*NUMBERS, *FRACTIONS, *TEXTS, None, True, False, [], {}, [[]], [0], [1] * 70]
_WORD = re.compile(rb"[\w.]+|[^\w\s]|\s+")


def mutate_bytes(data, random, words):
    """Works on bytes, words or lines."""
    split = random.choice([_single_bytes, _WORD.findall, lambda text: text.splitlines(True)])
    pieces = split(data) or [b""]
    at = random.randrange(len(pieces))
    new = random.choice(
        [
            b"",
            random.randbytes(1),
            random.choice(words),
            random.choice(words) + pieces[at],
            random.choice(pieces),
            b"%d" % random.choice(NUMBERS),
            pieces[at] * random.choice([2, 2, 17, 70, 1100]),
        ]
    )
    return b"".join([*pieces[:at], new, *pieces[at + 1 :]])


def _single_bytes(data):
    return [data[at : at + 1] for at in range(len(data))]


def mutate_tree(value, random, names):
    """One change somewhere among lists and dicts. `names` serve as keys and as values."""
    if not (isinstance(value, list | dict) and value) or random.random() < 0.08:
        return _other_than(value, random, names)
    value, roll = value.copy(), random.random()
    key = random.choice(list(value) if isinstance(value, dict) else range(len(value)))
    if roll < 0.07:
        del value[key]
    elif roll < 0.2 and isinstance(value, dict):
        value[random.choice(names)] = random.choice([value[key], _other_than(0, random, names)])
    elif roll < 0.2:
        value.append(deepcopy(value[key]))
    else:
        value[key] = mutate_tree(value[key], random, names)
    return value


def _other_than(value, random, names):
    alike = {int: NUMBERS, float: FRACTIONS, str: names}.get(type(value), _ATOMS)
    wrapped = [[value], {random.choice(names): value}]
    return random.choice(random.choice([alike, alike, _ATOMS, wrapped]))


def reshaping_json(names):
    def reshape(data, random):
        try:
            return json.dumps(mutate_tree(json.loads(data), random, names)).encode()
        except RecursionError:
            raise ValueError from None

    return reshape


def mutate_message(message, random, names):
    """Sets, adds to or clears one field, at any depth."""
    present = [field for field, _ in message.ListFields()]
    fields = random.choice([present, message.DESCRIPTOR.fields]) or message.DESCRIPTOR.fields
    if not fields:
        return
    field = random.choice(list(fields))
    value = getattr(message, field.name)
    if random.random() < 0.1:
        message.ClearField(field.name)
    elif field.message_type and field.message_type.GetOptions().map_entry:
        key, item = (field.message_type.fields_by_name[name] for name in ("key", "value"))
        if item.message_type:
            mutate_message(value[_scalar(key, random, names)], random, names)
        else:
            value[_scalar(key, random, names)] = _scalar(item, random, names)
    elif field.message_type:
        if hasattr(value, "add"):
            value = random.choice(value) if value and random.random() < 0.8 else value.add()
        value.SetInParent()
        mutate_message(value, random, names)
    elif not hasattr(value, "append"):
        setattr(message, field.name, _scalar(field, random, names))
    elif value and random.random() < 0.6:
        value[random.randrange(len(value))] = _scalar(field, random, names)
    else:
        value.append(_scalar(field, random, names))


def _scalar(field, random, names):
    """It may be out of the field's range, which protobuf meets with ValueError."""
    if field.enum_type:
        return random.choice([*field.enum_type.values_by_number, 99])
    choices = {
        field.TYPE_STRING: random.choice([names, names, TEXTS]),
        field.TYPE_BYTES: [random.randbytes(random.choice([0, 1, 4, 8, 16])), bytes(8)],
        field.TYPE_BOOL: [False, True],
        field.TYPE_FLOAT: FRACTIONS,
        field.TYPE_DOUBLE: FRACTIONS,
    }
    return random.choice(choices.get(field.type, NUMBERS))


def reshaping_protobuf(kind, names):
    def reshape(data, random):
        try:
            message = kind.FromString(data)
        except DecodeError:
            raise ValueError from None
        mutate_message(message, random, names)
        return message.SerializeToString()

    return reshape
