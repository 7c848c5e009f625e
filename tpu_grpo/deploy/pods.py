"""The parts of a pod that every kind of launch shares."""

from dataclasses import dataclass

from tpu_grpo.protocols import Fields
from tpu_grpo.system.hardware import Slice

type Manifest = Fields
"""A Kubernetes object, or a part of one, as plain data."""

CONTAINER = "trainer"
"""The name of our container, by which failure policies pick out its exit status."""
USER_ID = 1000
"""As in gke/Dockerfile."""
DEFAULT_SECRET = "tpu-grpo"
"""The Secret whose keys become the trainer's variables when no other is named. It need not exist."""
_SECONDS_TO_SAVE = 300
_SPOT = "cloud.google.com/gke-spot"


@dataclass(frozen=True)
class Target:
    """Where a workload runs, and as whom."""

    slice: Slice
    hosts: int
    image: str
    spot: bool = False
    queue: str | None = None
    service_account: str | None = None
    secret: str | None = None
    pvc: str | None = None

    @property
    def volume(self) -> str | None:
        """Where the pod mounts the claim, or None without one."""
        return f"/mnt/{self.pvc}" if self.pvc else None


def literal(text: str) -> str:
    """Kubernetes expands $(NAME) in commands, arguments and variables, and reads $$ as $."""
    return text.replace("$", "$$")


def variables(**values: object) -> list[Manifest]:
    """A container's `env` list, with values that Kubernetes will not expand."""
    return [{"name": name, "value": literal(str(value))} for name, value in values.items()]


def pod(target: Target, container: Manifest) -> Manifest:
    """The spec of a pod of one container. It never restarts in place: its Job decides that."""
    spec = {"restartPolicy": "Never", "containers": [container]}
    if target.service_account:
        spec["serviceAccountName"] = target.service_account
    return spec


def trainer_pod(target: Target, command: list[str], env: list[Manifest]) -> Manifest:
    """A pod of our image, which asks for no particular node yet."""
    container = {
        "name": CONTAINER,
        "image": target.image,
        "command": [literal(word) for word in command],
        "env": env,
        "envFrom": [{"secretRef": {"name": target.secret or DEFAULT_SECRET, "optional": not target.secret}}],
        "securityContext": {"runAsNonRoot": True, "runAsUser": USER_ID, "allowPrivilegeEscalation": False},
        "terminationMessagePolicy": "FallbackToLogsOnError",
    }
    spec = pod(target, container) | {
        "terminationGracePeriodSeconds": _SECONDS_TO_SAVE,
        # As process 1, Python would ignore an early SIGTERM and leave its orphaned descendants as zombies.
        "shareProcessNamespace": True,
    }
    mount(spec, "shm", "/dev/shm", {"emptyDir": {"medium": "Memory"}})
    if target.volume:
        mount(spec, "storage", target.volume, {"persistentVolumeClaim": {"claimName": target.pvc}})
        spec["securityContext"] = {"fsGroup": USER_ID, "fsGroupChangePolicy": "OnRootMismatch"}
    return spec


def mount(spec: Manifest, name: str, path: str, source: Manifest) -> None:
    """Adds a volume to the pod's spec in place, and mounts it at `path` in the first container."""
    spec.setdefault("volumes", []).append({"name": name} | source)
    spec["containers"][0].setdefault("volumeMounts", []).append({"name": name, "mountPath": path})


def on_tpu(spec: Manifest, target: Target) -> Manifest:
    """The pod, with one host's chips for its container."""
    selector = {
        "cloud.google.com/gke-tpu-accelerator": target.slice.chip.accelerator,
        "cloud.google.com/gke-tpu-topology": target.slice.topology,
    }
    tolerations = [{"key": "google.com/tpu", "operator": "Exists", "effect": "NoSchedule"}]
    if target.hosts != target.slice.host_counts[0]:  # both pods would also fit the one-host form's node
        selector["node.kubernetes.io/instance-type"] = target.slice.machine_type(target.hosts)
    if target.spot:
        selector[_SPOT] = "true"
        tolerations.append({"key": _SPOT, "operator": "Equal", "value": "true", "effect": "NoSchedule"})
    chips = {"google.com/tpu": target.slice.chips // target.hosts}
    container = spec["containers"][0] | {"resources": {"requests": chips, "limits": chips}}
    return spec | {"containers": [container], "nodeSelector": selector, "tolerations": tolerations}
