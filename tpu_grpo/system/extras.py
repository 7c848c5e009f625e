"""The optional vLLM and MaxText packages: whether they are there, and the command that installs them."""

import importlib.util
import shlex
import sys
from pathlib import Path

from tpu_grpo.errors import MissingExtra

VLLM_VERSION = "0.31.0"
"""The release of vllm-tpu that we test."""


def install_command(more: str = "") -> str:
    """The shell command that installs vLLM, and `more` packages, into the running Python."""
    root = Path(__file__).parents[2]
    if (root / "Makefile").exists() and Path(sys.prefix) == root / ".venv":
        return f"make -C {shlex.quote(str(root))} vllm"
    # vllm-tpu pins an older Qwix than Tunix needs, and pip cannot override a pin.
    return (
        f"echo 'qwix>=0.1.6' | uv pip install --python {shlex.quote(sys.executable)} --override - "
        f"vllm-tpu=={VLLM_VERSION} google-tunix==0.1.8 {more}"
    ).strip()


def require_vllm() -> None:
    """Raises MissingExtra unless vLLM is installed. It does not import it."""
    if not all(importlib.util.find_spec(name) for name in ("vllm", "tpu_inference")):
        raise MissingExtra(
            f"Sampling with vLLM needs the vllm extra (Linux only). Install it with:\n  {install_command()}"
        )


def require_maxtext() -> None:
    """Raises MissingExtra unless MaxText is installed. It does not import it."""
    if importlib.util.find_spec("maxtext") is None:
        extra = "maxtext==0.2.7 aqtp drjax pathwaysutils tiktoken tokamax"
        raise MissingExtra(f"model.maxtext needs the maxtext extra. Install it with:\n  {install_command(extra)}")
