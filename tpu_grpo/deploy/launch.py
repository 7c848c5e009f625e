"""`tpu-grpo launch`: refuses what would fail on the cluster, then prints the manifests. Imports no JAX."""

import argparse
import json
import posixpath
import re
import sys
from pathlib import PurePosixPath

from tpu_grpo.config.schema import Config
from tpu_grpo.deploy.bundle import make_bundle
from tpu_grpo.deploy.hardware import find_slice
from tpu_grpo.deploy.manifests import needs_pathways, to_yaml, training_manifests
from tpu_grpo.deploy.pods import Manifest, Target
from tpu_grpo.errors import InputError
from tpu_grpo.system import terminal

_NAME = re.compile(r"[a-z0-9]([-a-z0-9]*[a-z0-9])?(\.[a-z0-9]([-a-z0-9]*[a-z0-9])?)*")
_ANNOTATION_BYTES = 256 << 10


def launch(config: Config, arguments: argparse.Namespace) -> None:
    target = _target(arguments)
    try:
        config.device_split(target.slice.chips)
    except InputError as error:
        raise InputError(
            f"The mesh does not match {target.slice.name}: {error} Change it, or --slice; mesh.fsdp=null fills a slice."
        ) from None
    _check_run_dir(config, target)
    bundle = make_bundle(config, arguments.include, target.volume)
    config_map, workload = training_manifests(config, target, bundle)
    sys.stdout.write(to_yaml([config_map, workload]))

    warnings = list(bundle.warnings)
    if _overflows_annotation(config_map):
        warnings.append("The files are too large for a plain kubectl apply. Use kubectl apply --server-side -f -")
    if target.spot and not config.run.checkpoint_every:
        warnings.append("A spot node may stop before a save ends, and run.checkpoint_every=0 makes no other.")
    summary = (
        f"{workload['kind']} {workload['metadata']['name']}: {target.slice.name} as {target.hosts} x "
        f"{target.slice.machine_type(target.hosts)}{' through Pathways' * needs_pathways(config, target)}, "
        f"with {', '.join(bundle.files)}."
    )
    for line in (summary, *(f"Warning: {warning}" for warning in warnings)):
        print(terminal.printable(line), file=sys.stderr)  # terminal.warn may choose stdout, which kubectl reads


def _target(arguments: argparse.Namespace) -> Target:
    found = find_slice(arguments.slice)
    hosts = found.host_counts[0] if arguments.hosts is None else arguments.hosts
    if hosts not in found.host_counts:
        raise InputError(f"--hosts must be {' or '.join(map(str, found.host_counts))} for {found.name}, not {hosts}.")
    if not re.fullmatch(r"\w[\w.:/@-]*", arguments.image, re.ASCII) or "://" in arguments.image:
        raise InputError(f"--image {arguments.image!r} is not an image's name. Write it as REGISTRY/NAME:TAG.")
    names = {key: getattr(arguments, key) for key in ("queue", "service_account", "secret", "pvc")}
    for key, name in names.items():
        limit = 63 if key == "queue" else 253  # the queue goes into a label
        if name is not None and not (_NAME.fullmatch(name) and len(name) <= limit):
            raise InputError(
                f"--{key.replace('_', '-')} {name!r} is not the name of a Kubernetes object. Those have up to "
                f"{limit} lower-case letters, digits, dots and hyphens."
            )
    return Target(found, hosts, arguments.image, arguments.spot, **names)


def _check_run_dir(config: Config, target: Target) -> None:
    folder = config.run.dir
    if re.match("gs://[^/]", folder):
        return
    if needs_pathways(config, target):
        raise InputError(
            f"run.dir is {folder}, but on several hosts vLLM and rollout.chips need Pathways, which saves to a "
            "bucket only. Add run.dir=gs://BUCKET/RUN."
        )
    if not (target.volume and PurePosixPath(posixpath.normpath(folder)).is_relative_to(target.volume)):
        on_volume = f"run.dir={target.volume}/RUN" if target.volume else "--pvc CLAIM run.dir=/mnt/CLAIM/RUN"
        raise InputError(
            f"run.dir is {folder}, which would vanish with the pod, and the checkpoints with it. "
            f"Add run.dir=gs://BUCKET/RUN, or {on_volume}."
        )


def _overflows_annotation(manifest: Manifest) -> bool:
    """A client-side apply copies the whole object into an annotation, as JSON with <, > and & escaped."""
    text = json.dumps(manifest)
    return len(text) + 5 * sum(map(text.count, "<>&")) > _ANNOTATION_BYTES - 1024
