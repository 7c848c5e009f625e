"""Jobs and JobSets, and when they restart."""

from tpu_grpo.deploy.pods import CONTAINER, Manifest, Target

MAX_RESTARTS = 5
"""After failures. Pre-emptions do not count."""
WHOLE_SLICE = {"alpha.jobset.sigs.k8s.io/exclusive-topology": "cloud.google.com/gke-nodepool"}
"""The annotation that gives a Job's pods one node pool, and so one slice, to themselves."""
DISRUPTED = {"onPodConditions": [{"type": "DisruptionTarget", "status": "True"}]}
"""In a failure policy, matches a pod that the cluster took away, as by pre-emption."""
_WRONG_INPUT, _TERMINATED = 2, 143


def metadata(name: str, queue: str | None = None) -> Manifest:
    """An object's name and labels. With a `queue`, Kueue decides when it starts."""
    labels = {"app.kubernetes.io/name": "tpu-grpo"}
    if queue:
        labels["kueue.x-k8s.io/queue-name"] = queue
    return {"name": name, "labels": labels}


def job(name: str, target: Target, pod: Manifest, restarts: int = MAX_RESTARTS) -> Manifest:
    """A Job of one pod. It restarts after a failure or a pre-emption, but not after wrong input."""
    spec = {"backoffLimit": restarts, "podFailurePolicy": _pod_failure_policy("Ignore"), "template": {"spec": pod}}
    return {"apiVersion": "batch/v1", "kind": "Job", "metadata": metadata(name, target.queue), "spec": spec}


def replicated_job(name: str, pod: Manifest, pods: int, **changes: object) -> Manifest:
    """Hosts cannot rejoin a run one by one, so any failure ends the Job, and the JobSet decides what follows."""
    spec = {
        "completionMode": "Indexed",
        "completions": pods,
        "parallelism": pods,
        "backoffLimit": 0,
        "podFailurePolicy": _pod_failure_policy("FailJob"),
    }
    return {"name": name, "replicas": 1, "template": {"spec": spec | changes | {"template": {"spec": pod}}}}


def job_set(name: str, target: Target, jobs: list[Manifest], **more: object) -> Manifest:
    """A JobSet that restarts all its Jobs together, except after wrong input. `more` joins its spec."""
    by_policy = {"onJobFailureReasons": ["PodFailurePolicy"]}
    failure_policy = {
        "maxRestarts": MAX_RESTARTS,
        # An old pod that is still saving holds the run folder's lock, and a new one would give up with status 2.
        "restartStrategy": "BlockingRecreate",
        "rules": [
            # Every rule of a Job gives the same reason, so only the message tells them apart.
            {"name": "wrongInput", "action": "FailJobSet"}
            | by_policy
            | {"onJobFailureMessagePatterns": [f"exit code {_WRONG_INPUT} "]},
            {"name": "preempted", "action": "RestartJobSetAndIgnoreMaxRestarts"} | by_policy,
        ],
    }
    network = {"enableDNSHostnames": True, "publishNotReadyAddresses": True}
    return {
        "apiVersion": "jobset.x-k8s.io/v1alpha2",
        "kind": "JobSet",
        "metadata": metadata(name, target.queue),
        "spec": {"failurePolicy": failure_policy, "network": network, **more, "replicatedJobs": jobs},
    }


def never_retry(workload: Manifest) -> None:
    """Changes a Job or JobSet in place, so that only a pre-emption restarts it."""
    if workload["kind"] == "Job":
        workload["spec"]["backoffLimit"] = 0
    else:
        workload["spec"]["failurePolicy"]["maxRestarts"] = 0


def set_deadline(workload: Manifest, seconds: int) -> None:
    """Changes a Job or JobSet in place, so that it fails for good when the trainer's Job is this old.

    A JobSet has no deadline of its own, and each of its restarts makes new Jobs, whose time starts again.
    """
    spec = workload["spec"]
    if workload["kind"] == "JobSet":
        rule = {"name": "deadline", "action": "FailJobSet", "onJobFailureReasons": ["DeadlineExceeded"]}
        spec["failurePolicy"]["rules"].append(rule)
        spec = spec["replicatedJobs"][0]["template"]["spec"]  # Pathways' workers must outlast the trainer's save
    spec["activeDeadlineSeconds"] = seconds


def first_host(job_set_name: str, job_name: str) -> str:
    """The DNS name that JobSet gives to a replicated job's first pod."""
    return f"{job_set_name}-{job_name}-0-0.{job_set_name}"


def _pod_failure_policy(when_preempted: str) -> Manifest:
    def exits(status: int) -> Manifest:
        return {"onExitCodes": {"containerName": CONTAINER, "operator": "In", "values": [status]}}

    # The first match counts, and a pod that loses its node may exit with any status.
    rules = [(when_preempted, DISRUPTED), ("FailJob", exits(_WRONG_INPUT)), (when_preempted, exits(_TERMINATED))]
    return {"rules": [{"action": action} | condition for action, condition in rules]}
