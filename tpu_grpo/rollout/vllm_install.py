"""What must happen before vLLM is imported."""

from tpu_grpo.system import devices, extras


def prepare() -> None:
    """Checks that vLLM is installed, and keeps it off the network on a host without a TPU."""
    extras.require_vllm()
    devices.stay_offline(vllm=True)
