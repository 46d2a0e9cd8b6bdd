"""Describe a model without loading it, and say what in it will not compile."""

import argparse
import json
from pathlib import Path
from typing import TYPE_CHECKING

from npu_serving.core.errors import bad_setup
from npu_serving.core.spec import EngineOptions, default_cache_dir

if TYPE_CHECKING:
    from npu_serving.tools.inspect.subject import InspectedModel
    from npu_serving.tools.inspect.verdict import TargetVerdict


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", metavar="MODEL", help="a folder, a model file or a hub name")
    form = parser.add_mutually_exclusive_group()
    form.add_argument("--json", action="store_true", help="print a JSON object")
    form.add_argument("--config", action="store_true", help="print only the starter config.pbtxt")
    parser.add_argument(
        "--capability",
        choices=("ascend", "tensorrt"),
        help="name the nodes that will not compile for this, and exit 1 if there are any",
    )
    parser.add_argument(
        "--soc_version",
        "--soc-version",
        metavar="CHIP",
        help="the chip for atc, such as Ascend310P3 (default: this host's card)",
    )
    parser.add_argument(
        "--cache_dir",
        "--cache-dir",
        type=Path,
        default=default_cache_dir(),
        help="where --capability keeps what it converts and compiles (default: %(default)s)",
    )


def run(args: argparse.Namespace) -> int:
    from npu_serving.tools.inspect import report
    from npu_serving.tools.inspect.describing import describe
    from npu_serving.tools.inspect.subject import find_model

    if args.soc_version and args.capability != "ascend":
        raise bad_setup("--soc_version goes with --capability ascend")
    if args.config and args.capability:
        raise bad_setup("--config prints only the config; leave out it or --capability")
    subject = find_model(args.model, EngineOptions(cache_dir=args.cache_dir))
    model = describe(subject)
    verdict = _judge(subject, args.capability, args.soc_version) if args.capability else None
    if args.config:
        print(model.config, end="")
    elif args.json:
        print(json.dumps(report.as_json(model, verdict), indent=2))
    else:
        print(report.as_text(model, verdict))
    return 1 if verdict and verdict.obstacles else 0


def _judge(subject: "InspectedModel", target: str, chip: str | None) -> "TargetVerdict":
    from npu_serving.tools.inspect import ascend, tensorrt

    return ascend.judge(subject, chip) if target == "ascend" else tensorrt.judge(subject)
