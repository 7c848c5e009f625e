"""Our plugin in vLLM's `vllm.platform_plugins` entry points, which lets its TPU engine start on a CPU.

By itself vLLM takes the TPU platform only if libtpu is installed. Every vLLM in the environment loads this module,
so it imports nothing heavy, and changes nothing until we rehearse.
"""

import os

_REHEARSING = "TPU_GRPO_VLLM_ON_CPU"  # a variable, so that the processes which vLLM starts see it too


def rehearse() -> None:
    """Makes vLLM take its TPU platform. Call it before vLLM is imported."""
    os.environ[_REHEARSING] = "1"


def choose() -> str | None:
    """The entry point: the name of the platform's class, or None to leave the choice to vLLM."""
    return "vllm.platforms.tpu.TpuPlatform" if os.environ.get(_REHEARSING) == "1" else None
