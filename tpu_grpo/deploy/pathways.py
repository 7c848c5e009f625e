"""The JobSet in which one trainer on a CPU node drives all the hosts of a slice through Pathways."""

from tpu_grpo.deploy import jobs, pods
from tpu_grpo.deploy.pods import Manifest, Target, literal, variables

HEAD, WORKER = "pathways-head", "pathways-worker"
"""The JobSet's two Jobs: the trainer with Pathways' servers beside it, and a pod on each TPU host."""
JAX_VERSION = "0.11.0"
"""The servers must match the image's JAX."""
_IMAGES = "us-docker.pkg.dev/cloud-tpu-v2-images/cloud-pathways"
_PROXY_PORT, _MANAGER_PORT, _WORKER_PORT = 29000, 29001, 29005
_PLAIN_GRPC = variables(IFRT_PROXY_USE_INSECURE_GRPC_CREDENTIALS="true")

CLIENT_VARIABLES = _PLAIN_GRPC + variables(
    JAX_PLATFORMS="proxy,cpu",  # vLLM stages weights on the CPU backend
    JAX_BACKEND_TARGET=f"grpc://127.0.0.1:{_PROXY_PORT}",
    ENABLE_PATHWAYS_PERSISTENCE=1,
    VLLM_ENABLE_V1_MULTIPROCESSING=0,
)
"""What makes the trainer's JAX use the Pathways proxy in its pod, in place of local chips."""


def job_set(name: str, target: Target, trainer: Manifest, scratch: str) -> Manifest:
    """The whole workload around the `trainer` pod. `scratch` is a bucket's folder for Pathways' own files."""
    head = jobs.first_host(name, HEAD)
    find_manager = f"--resource_manager_address={head}:{_MANAGER_PORT}"

    def server(role: str, image: str, port: int, flags: list[str], env: list[Manifest]) -> Manifest:
        return {
            "name": role,
            "image": f"{_IMAGES}/{image}:jax-{JAX_VERSION}",
            "args": [f"--server_port={port}", f"--gcs_scratch_location={literal(scratch)}", *flags],
            "env": env + variables(PATHWAYS_HEAD=head),
            "ports": [{"containerPort": port}],
        }

    shape = f"tpu{target.slice.chip.name}:{target.slice.topology}"
    manager = server(
        "pathways-rm",
        "server",
        _MANAGER_PORT,
        ["--node_type=resource_manager", "--instance_count=1", f"--instance_type={shape}"],
        variables(JOBSET_NAME=name, REPLICATED_JOB_NAME=HEAD, HOST_ADDRESS=head, TPU_SKIP_MDS_QUERY="true"),
    )
    proxy = server("pathways-proxy", "proxy_server", _PROXY_PORT, [find_manager], _PLAIN_GRPC)
    worker = server(
        WORKER,
        "server",
        _WORKER_PORT,
        [find_manager],
        variables(JOBSET_NAME=name, REPLICATED_JOB_NAME=WORKER, XCLOUD_ENVIRONMENT="GCP")
        + variables(MEGASCALE_NUM_SLICES=1, MEGASCALE_SLICE_ID=0, MEGASCALE_COORDINATOR_ADDRESS=head),
    )
    head_pod = trainer | {
        "initContainers": [_sidecar(manager, cpus=8, memory="32G"), _sidecar(proxy, cpus=16, memory="100G")],
        "nodeSelector": {"cloud.google.com/gke-nodepool": "cpu-np"},
    }
    workers = jobs.replicated_job(
        WORKER,
        pods.on_tpu(pods.pod(target, worker), target),
        target.hosts,
        # Workers may exit when the head does, and that must not overrule the trainer's own exit status.
        backoffLimit=4 * target.hosts,
        podFailurePolicy={"rules": [{"action": "FailJob"} | jobs.DISRUPTED]},
    )
    workers["template"] = {"metadata": {"annotations": jobs.WHOLE_SLICE}} | workers["template"]
    return jobs.job_set(
        name,
        target,
        [jobs.replicated_job(HEAD, head_pod, 1), workers],
        startupPolicy={"startupPolicyOrder": "InOrder"},
        successPolicy={"operator": "All", "targetReplicatedJobs": [HEAD]},
    )


def _sidecar(container: Manifest, cpus: int, memory: str) -> Manifest:
    """An init container that always restarts runs beside the trainer, and stops when the trainer does."""
    return container | {"restartPolicy": "Always", "resources": {"limits": {"cpu": cpus, "memory": memory}}}
