"""Which modules a pod can import: those of the image, and those of `launch --pip`.

After a change of pins, `python -m tpu_grpo.deploy.image requirements/vllm.txt` writes the image's list again. It needs
those packages installed, as `make vllm` does.
"""

import functools
import importlib.metadata
import sys
from collections.abc import Sequence
from pathlib import Path

from packaging.utils import canonicalize_name

from tpu_grpo.deploy import local_imports
from tpu_grpo.deploy.packages import name_of

MODULES_FILE = Path(__file__).with_name("image_modules.txt")
"""The top-level modules of the image's pins, one a line."""
_BESIDE_THE_PINS = {"libtpu", "pip", "uv"}  # see gke/Dockerfile


def pod_has(module: str, requirements: Sequence[str]) -> bool:
    """Whether the image has it, or one of the packages does, as far as its name or its copy on this machine tells."""
    top = module.partition(".")[0]
    if local_imports.is_provided(top) or top in _BESIDE_THE_PINS or top in MODULES_FILE.read_text().split():
        return True
    names = set(map(name_of, requirements))
    return bool(names) and (canonicalize_name(top) in names or top in _modules_of(names))


def pinned_modules(pins: Path) -> list[str]:
    """The top-level modules of the packages in a pin file, which must be installed."""
    names = {name_of(line) for line in pins.read_text().splitlines()}
    for name in names:
        importlib.metadata.distribution(name)  # raises for one that is not
    return sorted(_modules_of(names))


def _modules_of(packages: set[str]) -> set[str]:
    return {module for module, owners in _installed().items() if packages.intersection(map(canonicalize_name, owners))}


@functools.cache
def _installed() -> dict[str, list[str]]:
    found = importlib.metadata.packages_distributions()
    return {module: owners for module, owners in found.items() if module.isidentifier() and module[:2] != "__"}


if __name__ == "__main__":
    MODULES_FILE.write_text("\n".join(pinned_modules(Path(sys.argv[1]))) + "\n")
