"""The TPU slices that we know: the one table for the update's memory and for GKE. No JAX."""

import math
import re
from dataclasses import dataclass

from tpu_grpo.errors import InputError

GIB = 1 << 30
"""Bytes in a gibibyte."""


@dataclass(frozen=True)
class Chip:
    """One generation of TPU, and the names that GKE has for it."""

    name: str
    kind: str  # as JAX names it
    hbm_bytes: int  # what a program can use; the runtime keeps the rest
    accelerator: str  # the node label cloud.google.com/gke-tpu-accelerator
    machine: str  # the machine type, less its chip count
    peak_flops: float  # a second, in bfloat16


CHIPS = (
    Chip("v5e", "TPU v5 lite", int(15.75 * GIB), "tpu-v5-lite-podslice", "ct5lp-hightpu", 197e12),
    Chip("v6e", "TPU v6 lite", int(31.25 * GIB), "tpu-v6e-slice", "ct6e-standard", 918e12),
)
"""The generations that can be planned for and launched on."""
_SHAPES = ((1, 1), (2, 2), (2, 4), (4, 4), (4, 8), (8, 8), (8, 16), (16, 16))
_IRONWOOD = re.compile(r"ironwood|^(tpu[ _-]?v?|v)7(?!\d)|^7x", re.IGNORECASE)
"""JAX calls its devices TPU7x and TPU7, and Google Cloud its slices tpu7x-8 and so on."""


@dataclass(frozen=True)
class Slice:
    """A grid of chips of one generation, which is rented as a whole."""

    chip: Chip
    shape: tuple[int, int]

    @property
    def chips(self) -> int:
        """How many chips it has, over all its hosts."""
        return math.prod(self.shape)

    @property
    def name(self) -> str:
        """As `--slice` takes it, such as `v5e-8`."""
        return f"{self.chip.name}-{self.chips}"

    @property
    def topology(self) -> str:
        """The grid as GKE's node label spells it, such as `2x4`."""
        return "x".join(map(str, self.shape))

    @property
    def host_counts(self) -> tuple[int, ...]:
        """The default first. A host has 4 chips, but 8 chips also come as one host."""
        return (1, 2) if self.chips == 8 else (max(self.chips // 4, 1),)

    def machine_type(self, hosts: int) -> str:
        """The machine type of each node when the slice has this many hosts, such as `ct5lp-hightpu-4t`."""
        return f"{self.chip.machine}-{self.chips // hosts}t"


_ALL_SLICES = [Slice(chip, shape) for chip in CHIPS for shape in _SHAPES]
SLICES = {each.name: each for each in _ALL_SLICES}
"""Every slice by its name, each generation's from small to large."""


def chip_of(kind: str) -> Chip:
    """The generation of a JAX device of this kind. Any other device, such as a CPU, stands for the smallest."""
    return next((chip for chip in CHIPS if chip.kind == kind), CHIPS[0])


def refuse_ironwood(device_kind: str) -> None:
    """Raises InputError if this kind of JAX device, or this name of a slice, is Ironwood's."""
    if _IRONWOOD.search(device_kind):
        raise InputError(
            f"{device_kind} is Ironwood (TPU v7), which is not supported. Each of its chips is two JAX devices, and "
            "its slices have three dimensions; our meshes, memory plan and manifests assume one device a chip, on a "
            "flat grid. Use a v5e or v6e slice."
        )


def find_slice(name: str) -> Slice:
    """The slice of this name, in any case. Google Cloud's `v5litepod` is read as `v5e`."""
    refuse_ironwood(name)
    found = SLICES.get(name.lower().replace("v5litepod", "v5e"))
    if found is None:
        raise InputError(f"There is no slice {name!r}. Choose from: {', '.join(SLICES)}.")
    return found
