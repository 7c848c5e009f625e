"""What must happen before vLLM is imported."""

import importlib.util
import shlex
import sys
from pathlib import Path

from tpu_grpo.errors import MissingExtra
from tpu_grpo.system import devices

TESTED_VERSION = "0.31.0"


def install_command(more: str = "") -> str:
    root = Path(__file__).parents[2]
    if (root / "Makefile").exists() and Path(sys.prefix) == root / ".venv":
        return f"make -C {shlex.quote(str(root))} vllm"
    # vllm-tpu pins an older Qwix than Tunix needs, and pip cannot override a pin.
    return (
        f"echo 'qwix>=0.1.6' | uv pip install --python {shlex.quote(sys.executable)} --override - "
        f"vllm-tpu=={TESTED_VERSION} google-tunix==0.1.8 {more}"
    ).strip()


def prepare() -> None:
    if not all(importlib.util.find_spec(name) for name in ("vllm", "tpu_inference")):
        raise MissingExtra(
            f"Sampling with vLLM needs the vllm extra (Linux only). Install it with:\n  {install_command()}"
        )
    devices.stay_offline(vllm=True)
