"""Sets JAX up for this host. Without a TPU, that keeps the TPU libraries off the network."""

import importlib.util
import math
import os
from pathlib import Path

import jax
from jax._src import hardware_utils, xla_bridge

from tpu_grpo.errors import InputError, MissingExtra
from tpu_grpo.system import extras

_SHUTDOWN_SECONDS = 30
"""How long an exiting process waits for the others, which may be dead."""

_MAX_SIMULATED = 512  # each has threads of its own

_LIBTPU_OFFLINE = {
    "TPU_SKIP_MDS_QUERY": "1",
    "TPU_ACCELERATOR_TYPE": "v5litepod-8",
    "TPU_NAME": "local",
    "TPU_WORKER_ID": "0",
    "TPU_WORKER_HOSTNAMES": "localhost",
}
_NO_USAGE_REPORTS = ("VLLM_NO_USAGE_STATS", "DO_NOT_TRACK")
_VLLM_OFFLINE = {
    "JAX_PLATFORMS": "cpu",
    "NO_GCE_CHECK": "true",
    "VLLM_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
}


def uses_tpu() -> bool:
    """Answers without starting a backend, since starting libtpu is what queries the metadata server."""
    if jax.config.jax_platforms:
        return jax.config.jax_platforms.split(",")[0] in ("tpu", "proxy")
    return hardware_utils.num_available_tpu_chips_and_device_id()[0] > 0


def lacks_libtpu() -> bool:
    """Whether this host is to use its own TPU chips, and has no runtime for them."""
    own_build = os.path.isfile(os.environ.get("TPU_LIBRARY_PATH", ""))  # JAX takes that in place of the package
    return uses_tpu() and not uses_pathways() and not (extras.has_libtpu() or own_build)


def require_libtpu() -> None:
    """Raises MissingExtra where JAX would pass over the TPU chips, and silently compute on the CPU."""
    if lacks_libtpu():
        raise MissingExtra(
            f"This host is set to use a TPU, but its runtime, libtpu, is not installed. Install it with:\n"
            f"  {extras.libtpu_command()}\nTo run on the CPU instead, set JAX_PLATFORMS=cpu."
        )


def stay_offline(*, vllm: bool = False) -> None:
    """Call before libtpu or vLLM loads. On a TPU host it only stops usage reports. The user's settings stand."""
    for name in _NO_USAGE_REPORTS if vllm else ():
        os.environ.setdefault(name, "1")
    if uses_tpu():
        return
    for name, value in (_LIBTPU_OFFLINE | (_VLLM_OFFLINE if vllm else {})).items():
        os.environ.setdefault(name, value)
    if not jax.config.jax_platforms and (vllm or importlib.util.find_spec("jax_plugins") is None):
        jax.config.update("jax_platforms", "cpu")


def configure_jax(min_devices: int, dtype: str) -> None:
    """On a CPU it also simulates the devices that the mesh needs, unless JAX has started."""
    require_libtpu()
    if dtype == "float32":  # vLLM's matrix products would otherwise round to bfloat16 on a TPU
        jax.config.update("jax_default_matmul_precision", "highest")
    if jax.config.jax_compilation_cache_dir is None:
        cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "tpu-grpo/jax"
        jax.config.update("jax_compilation_cache_dir", str(cache))
    os.environ.setdefault("VLLM_XLA_CACHE_PATH", jax.config.jax_compilation_cache_dir)  # vLLM overwrites JAX's folder
    chosen = "host_platform_device_count" in os.environ.get("XLA_FLAGS", "") or jax.config.jax_num_cpu_devices > 0
    if jax.config.jax_platforms != "cpu":
        return
    simulated = math.ceil(min_devices / process_count())  # a laptop rehearses a slice on simulated devices
    if simulated > _MAX_SIMULATED and not chosen:
        raise InputError(
            f"The mesh needs {simulated:,} devices, above the limit of {_MAX_SIMULATED} that a CPU simulates. "
            "Lower mesh.fsdp, mesh.tp, rollout.tp or rollout.chips."
        )
    if not xla_bridge.backends_are_initialized():
        if not chosen:
            jax.config.update("jax_num_cpu_devices", simulated)
    elif jax.device_count() < min_devices:
        raise InputError(
            f"The mesh needs {min_devices} devices, and JAX has started with {jax.device_count()}. In a new "
            f"process, first call jax.config.update('jax_num_cpu_devices', {simulated})."
        )


def host_cpu() -> jax.Device:
    """The device that stands for this host's own memory."""
    try:
        return jax.local_devices(backend="cpu")[0]
    except RuntimeError as error:
        raise InputError(
            f"JAX_PLATFORMS={jax.config.jax_platforms} hides the CPU, on which an export is made. "
            "Add ,cpu to it, or use `tpu-grpo export`."
        ) from error


def process_count() -> int:
    """How many processes share this run, read from the environment. Pathways drives all hosts from one."""
    if uses_pathways():
        return 1
    if "JAX_COORDINATOR_ADDRESS" in os.environ and "JAX_NUM_PROCESSES" in os.environ:
        return _whole_number("JAX_NUM_PROCESSES")
    return len(os.environ.get("TPU_WORKER_HOSTNAMES", "").split(",")) if uses_tpu() else 1


def join_slice() -> int:
    """Connects to the other hosts, if there are any, and returns this process's index."""
    if uses_pathways():
        if importlib.util.find_spec("pathwaysutils") is None:
            raise MissingExtra("JAX_PLATFORMS=proxy needs Pathways' client: pip install pathwaysutils")
        importlib.import_module("pathwaysutils").initialize()
    if process_count() == 1:
        return 0
    if jax.distributed.is_initialized():  # by an earlier run of this program, or by the program itself
        return jax.process_index()
    jax.config.update("jax_enable_preemption_service", False)  # it would take SIGTERM from our handler
    if "JAX_NUM_PROCESSES" in os.environ:
        address = os.environ.get("JAX_COORDINATOR_ADDRESS", "")
        jax.distributed.initialize(
            num_processes=process_count(),
            process_id=_whole_number("JAX_PROCESS_ID"),
            cluster_detection_method="deactivate",
            shutdown_timeout_seconds=_SHUTDOWN_SECONDS,
            coordinator_bind_address=address if address.startswith(("127.", "localhost:")) else None,
        )
    else:
        jax.distributed.initialize(shutdown_timeout_seconds=_SHUTDOWN_SECONDS)
    return jax.process_index()


def uses_pathways() -> bool:
    """Whether this one process drives a whole slice through Pathways' proxy."""
    return "proxy" in (jax.config.jax_platforms or "")


def _whole_number(name: str) -> int:
    if not os.environ.get(name, "").isdigit():
        raise InputError(f"On several hosts, the variable {name} must be a whole number, not {os.environ.get(name)!r}.")
    return int(os.environ[name])
