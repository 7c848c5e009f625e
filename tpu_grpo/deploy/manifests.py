"""A run's ConfigMap and workload, and their YAML."""

import base64
import hashlib
import json
import posixpath
import re
from dataclasses import dataclass

import yaml

from tpu_grpo.config.schema import Config
from tpu_grpo.deploy import jobs, packages, pathways, pods
from tpu_grpo.deploy.bundle import Bundle
from tpu_grpo.deploy.pods import Manifest, Target, variables

FILES = "/etc/tpu-grpo"
"""Where the pod finds the bundle."""
_HOSTS_JOB = "train"
_COORDINATOR_PORT = 8476
_NAME_LETTERS = 24
"""JobSet appends to the name, and a pod's name must stay within 63 characters."""


@dataclass(frozen=True)
class Work:
    """What the pod does with the config."""

    preflight: bool = False  # in place of training
    verbose: bool = False
    pip: tuple[str, ...] = ()
    deadline_seconds: int | None = None


def needs_pathways(config: Config, target: Target) -> bool:
    """Whether one process must drive several hosts, as vLLM and a sampler on its own chips require."""
    return target.hosts > 1 and (config.rollout.engine == "vllm" or bool(config.rollout.chips))


def run_manifests(config: Config, target: Target, work: Work, bundle: Bundle) -> list[Manifest]:
    """Named after their content: a Job cannot be changed, and a restarted pod must find the files that it had."""
    digest = hashlib.sha256(json.dumps(_manifests("", config, target, work, bundle)).encode()).hexdigest()
    words = re.findall("[a-z0-9]+", posixpath.basename(config.run.dir.rstrip("/")).lower())
    if work.preflight:
        words.insert(0, "preflight")
    elif not words or words[0][0].isdigit():
        words.insert(0, "run")
    stem = "-".join(words)[:_NAME_LETTERS].rstrip("-")
    return _manifests(f"{stem}-{digest[:8]}", config, target, work, bundle)


def log_command(config: Config, target: Target, name: str) -> str:
    """The command that follows the output of the workload of this name."""
    if needs_pathways(config, target):
        return f"kubectl logs -f job/{name}-{pathways.HEAD}-0 -c {pods.CONTAINER}"
    if target.hosts > 1:  # the slice decides which host leads, and so prints, whatever the pods' indices are
        return f"kubectl logs -f -l job-name={name}-{_HOSTS_JOB}-0 --tail=-1 --prefix --max-log-requests={target.hosts}"
    return f"kubectl logs -f job/{name}"


def to_yaml(manifests: list[Manifest]) -> str:
    """ASCII, so that no terminal's or pipe's encoding can change a file."""
    return yaml.dump_all(manifests, Dumper=_ManifestDumper, sort_keys=False, width=120)


def _manifests(name: str, config: Config, target: Target, work: Work, bundle: Bundle) -> list[Manifest]:
    cache = _beside_run(config.run.dir, "compile-cache")
    env = variables(JAX_COMPILATION_CACHE_DIR=cache, VLLM_XLA_CACHE_PATH=cache)
    if needs_pathways(config, target):
        env += pathways.CLIENT_VARIABLES
    elif target.hosts > 1:
        coordinator = f"{jobs.first_host(name, _HOSTS_JOB)}:{_COORDINATOR_PORT}"
        index = {"fieldRef": {"fieldPath": "metadata.annotations['batch.kubernetes.io/job-completion-index']"}}
        env += variables(JAX_COORDINATOR_ADDRESS=coordinator, JAX_NUM_PROCESSES=target.hosts)
        env.append({"name": "JAX_PROCESS_ID", "valueFrom": index})
    pod = pods.trainer_pod(target, _command(work, f"{FILES}/{bundle.config_name}"), env)
    config_map, items = _config_map(name, bundle)
    pods.mount(pod, "files", FILES, {"configMap": {"name": name, "items": items}})
    if bundle.working_dir:
        pod["containers"][0]["workingDir"] = posixpath.normpath(f"{FILES}/{bundle.working_dir}")

    if needs_pathways(config, target):
        workload = pathways.job_set(name, target, pod, _beside_run(config.run.dir, "pathways-scratch"))
    elif target.hosts > 1:
        workload = jobs.job_set(name, target, [jobs.replicated_job(_HOSTS_JOB, pods.on_tpu(pod, target), target.hosts)])
        workload["metadata"]["annotations"] = jobs.WHOLE_SLICE
    else:
        workload = jobs.job(name, target, pods.on_tpu(pod, target))
    if work.preflight:
        jobs.never_retry(workload)
    if work.deadline_seconds:
        jobs.set_deadline(workload, work.deadline_seconds)
    return [config_map, workload]


def _command(work: Work, config_file: str) -> list[str]:
    if work.preflight:
        words = ["-m", "tpu_grpo", "preflight", config_file, "--json", "-"]
    else:
        words = ["-m", "tpu_grpo.train", config_file]
    return packages.python_command(work.pip, [*words, "--verbose"] if work.verbose else words)


def _beside_run(run_dir: str, name: str) -> str:
    """A folder that neighbouring runs share. It never leaves the run's bucket or volume."""
    parts = run_dir.rstrip("/").split("/")
    kept = max(len(parts) - 1, 3)  # gs://BUCKET and /mnt/CLAIM both split into three
    return "/".join([*parts[:kept], name])


def _config_map(name: str, bundle: Bundle) -> tuple[Manifest, list[Manifest]]:
    """Also returns the volume's items, which give each key its path again: a key has no slashes or spaces."""
    content: Manifest = {}
    items: list[Manifest] = []
    for number, (path, data) in enumerate(bundle.files.items()):
        key = re.sub(r"[^\w.-]", "_", posixpath.basename(path), flags=re.ASCII)[-200:]
        while key.startswith("..") or any(item["key"] == key for item in items):
            key = f"{number}-{key}"
        item: Manifest = {"key": key, "path": path}
        if path in bundle.executables:
            item["mode"] = 0o755
        items.append(item)
        try:
            section, value = "data", data.decode()
        except UnicodeDecodeError:
            section, value = "binaryData", base64.b64encode(data).decode()
        content.setdefault(section, {})[key] = value
    header = {"apiVersion": "v1", "kind": "ConfigMap", "metadata": jobs.metadata(name), "immutable": True}
    return header | content, items


class _ManifestDumper(yaml.SafeDumper):
    def ignore_aliases(self, data: object) -> bool:
        return True


def _text(dumper: yaml.SafeDumper, text: str) -> yaml.ScalarNode:
    # kubectl reads y, n and 1e3 as booleans and numbers, where PyYAML sees text and would leave off the quotes.
    ambiguous = re.fullmatch(r"[yYnN]|[-+.]?\d[\w.+-]*", text)
    style = None
    if "\n" in text:
        style = "|"
    elif ambiguous:
        style = "'"
    return dumper.represent_scalar("tag:yaml.org,2002:str", text, style)


_ManifestDumper.add_representer(str, _text)
