"""Every command's arguments, and the variables that are the product's own."""

import argparse
import inspect
import re
from dataclasses import fields

from npu_serving.cli.main import _COMMANDS, _module
from npu_serving.core.spec import default_cache_dir
from npu_serving.settings.command_line import _SYNONYMS
from npu_serving.settings.flags import Settings
from tests.support.paths import ROOT

_DEFAULTS = {each.name: each.default for each in fields(Settings)}


def arguments():
    """(command, argparse's action)"""
    for command in _COMMANDS:
        parser = argparse.ArgumentParser(add_help=False)
        _module(command).add_arguments(parser)
        yield from ((command, action) for action in parser._actions)


def flags():
    yield from _COMMANDS
    yield from (f"serve --{theirs} is --{ours}" for theirs, ours in _SYNONYMS.items())
    places = dict.fromkeys(_COMMANDS, 0)
    for command, action in arguments():
        places[command] += not action.option_strings
        name = " ".join(action.option_strings) or f"argument {places[command]}"
        yield f"{command} {name}: {_takes(action)}{_default(action)}"


def _takes(action):
    if action.nargs == 0:
        return "switch"
    reader = getattr(action.type, "__qualname__", "str").partition(".")[0].lstrip("_")
    # A reader such as `whole(1, 64)` keeps its bounds or its choices in its closure.
    held = inspect.getclosurevars(action.type).nonlocals if inspect.isfunction(action.type) else {}
    bounds = [f"{name}={value}" for name, value in held.items() if isinstance(value, int | tuple)]
    words = [f"one of {list(action.choices)}" if action.choices else reader, *sorted(bounds)]
    words += [f"nargs={action.nargs}"] if action.nargs else []
    words += ["repeated"] if isinstance(action, argparse._AppendAction) else []
    return " ".join(words + (["required"] if action.required and action.option_strings else []))


def _default(action):
    default = _DEFAULTS.get(action.dest) if action.default is argparse.SUPPRESS else action.default
    if default == default_cache_dir():
        return ", default the user's cache"
    is_unset = default in (None, "", (), []) or (action.nargs == 0 and not default)
    return "" if is_unset else f", default {default}"


def variables():
    for file in (ROOT / "npu_serving").rglob("*.py"):
        yield from re.findall(r'"((?:NPU_)?SERVING_[A-Z0-9_]+)"', file.read_text())
