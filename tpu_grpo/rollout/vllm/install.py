"""What must happen before vLLM is imported."""

from tpu_grpo.rollout.vllm import plugin
from tpu_grpo.system import devices, extras


def prepare() -> None:
    """Checks that vLLM can run here. Without a TPU, it sets vLLM up to rehearse on the CPU, off the network."""
    extras.require_vllm()
    devices.require_libtpu()
    devices.stay_offline(vllm=True)
    if not devices.uses_tpu():
        plugin.rehearse()
