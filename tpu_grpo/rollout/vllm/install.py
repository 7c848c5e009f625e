"""The way in to vLLM: the version check that every patch stands behind, and the patches of an engine's start."""

import contextlib
import importlib.metadata
from collections.abc import Iterator

from tpu_grpo.errors import InputError
from tpu_grpo.rollout.vllm import cpu, plugin
from tpu_grpo.system import devices, extras


def prepare() -> None:
    """Checks that vLLM can run here, before it is imported. Without a TPU, it is set up to rehearse off the network."""
    extras.require_vllm()
    for package in ("vllm-tpu", "tpu-inference"):
        version = importlib.metadata.version(package)
        if version != extras.VLLM_VERSION:
            raise InputError(
                f"tpu_grpo patches vLLM's internals, and is tested with {package} {extras.VLLM_VERSION} only, "
                f"not {version}. Install that with:\n  {extras.install_command()}"
            )
    devices.require_libtpu()
    devices.stay_offline(vllm=True)
    if not devices.uses_tpu():
        plugin.rehearse()


def load() -> None:
    """Imports vLLM, ready to start an engine on this host's devices."""
    prepare()
    import vllm.platforms

    _ = vllm.platforms.current_platform  # resolving it first avoids an import cycle
    cpu.patch_if_on_cpu()


@contextlib.contextmanager
def our_engine() -> Iterator[None]:
    """An engine that starts inside this block gets our runner and our schedulers."""
    load()
    from tpu_inference.core.sched import dp_scheduler
    from tpu_inference.worker import tpu_worker
    from vllm.config import VllmConfig

    from tpu_grpo.rollout.vllm import runner, scheduler

    stock_runner, choose_stock_schedulers = tpu_worker.TPUModelRunner, dp_scheduler.update_vllm_config_for_dp_scheduler

    def choose_schedulers(vllm_config: VllmConfig) -> None:
        choose_stock_schedulers(vllm_config)
        scheduler.use_our_schedulers(vllm_config)

    runner.divert_sampling()
    tpu_worker.TPUModelRunner, dp_scheduler.update_vllm_config_for_dp_scheduler = runner.Runner, choose_schedulers
    try:
        yield
    finally:
        tpu_worker.TPUModelRunner = stock_runner
        dp_scheduler.update_vllm_config_for_dp_scheduler = choose_stock_schedulers
