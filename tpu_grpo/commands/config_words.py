"""The `[CONFIG] key=value ...` that most commands take."""

import argparse
import os
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from tpu_grpo.config.schema import Config


def add_to(parser: argparse.ArgumentParser) -> None:
    """Declares the words, as `arguments.words`."""
    parser.add_argument(
        "words",
        nargs="*",
        metavar="[CONFIG] key=value",
        help="a YAML file or a shipped config's name (default: quickstart), then settings to override",
    )


def read(words: list[str]) -> "Config":
    """The config that the words describe. A run's own config continues that run, wherever its folder is now."""
    from tpu_grpo.config.loading import load_config

    if not words or ("=" in words[0] and not os.path.isfile(words[0])):
        return load_config(None, words)
    name, *overrides = words
    if os.path.basename(name) == "config.yaml" or os.path.isdir(name):
        from tpu_grpo.runs.folder import RunFolder

        place = name if os.path.isdir(name) else os.path.dirname(name) or "."
        folder = RunFolder(place, leader=False)
        if folder.holds_run():
            return folder.config([f"run.dir={place}", *overrides])
    return load_config(name, overrides)
