"""Install the converter for Paddle 3 (PIR) models, in a folder of its own."""

import argparse
from pathlib import Path

from npu_serving.core.spec import default_cache_dir


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--cache_dir",
        "--cache-dir",
        type=Path,
        default=default_cache_dir(),
        help="the cache to put it in (default: %(default)s)",
    )


def run(args: argparse.Namespace) -> int:
    from npu_serving.compiler import converters

    folder = converters.install_pir_converter(args.cache_dir)
    print(f"{converters.PIR_CONVERTER} is in {folder}")
    return 0
