"""`tpu-grpo launch`."""

import argparse
import re
import sys

from tpu_grpo.commands import config_words
from tpu_grpo.deploy.pods import Target
from tpu_grpo.errors import InputError
from tpu_grpo.system import terminal
from tpu_grpo.system.hardware import find_slice

SUMMARY = "Print the Kubernetes manifests that run a config on a GKE TPU slice."

_NAME = re.compile(r"[a-z0-9]([-a-z0-9]*[a-z0-9])?(\.[a-z0-9]([-a-z0-9]*[a-z0-9])?)*")
_DURATION_PART = re.compile(r"(\d{1,9}(?:\.\d+)?)([dhms])", re.ASCII)
_UNIT_SECONDS = {"d": 86_400, "h": 3600, "m": 60, "s": 1}
_MOST_DAYS = 365


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Declares the config, and where on the cluster it runs."""
    config_words.add_to(parser)
    add = parser.add_argument
    add("--image", required=True, help="the image that you built from gke/Dockerfile")
    add("--slice", default="v5e-8", help="such as v5e-8 (the default) or v6e-16")
    add("--hosts", type=int, help="for 8 chips, which come as 1 host (the default) or 2")
    add("--spot", action="store_true", help="run on spot TPU nodes")
    add("--queue", metavar="NAME", help="the Kueue LocalQueue to wait in")
    add("--service-account", metavar="NAME", help="the Kubernetes service account that may write to the bucket")
    add(
        "--secret",
        metavar="NAME",
        help="a Secret whose keys, such as HF_TOKEN, become environment variables (default: tpu-grpo, if it exists)",
    )
    add("--pvc", metavar="CLAIM", help="a PersistentVolumeClaim to mount at /mnt/CLAIM")
    add(
        "--include",
        metavar="PATH",
        action="append",
        default=[],
        help="a further file or folder that your code reads; may be repeated",
    )
    add(
        "--pip",
        metavar="NAME",
        action="append",
        default=[],
        help="a package that your code imports, such as rapidfuzz==3.9.0, to install in the pod; may be repeated",
    )
    add("--deadline", metavar="TIME", help="stop after this long, such as 12h or 90m")
    add("--preflight", action="store_true", help="run `tpu-grpo preflight` on the slice, in place of training")


def run(arguments: argparse.Namespace) -> None:
    """Prints the manifests to standard output, which kubectl reads, and all else to standard error."""
    config = config_words.read(arguments.words)
    from tpu_grpo.deploy.launch import prepare_launch
    from tpu_grpo.deploy.manifests import Work
    from tpu_grpo.deploy.packages import check_requirement

    for requirement in arguments.pip:
        check_requirement(requirement)
    deadline = None if arguments.deadline is None else _seconds(arguments.deadline)
    work = Work(arguments.preflight, arguments.verbose, tuple(arguments.pip), deadline)
    manifests, lines = prepare_launch(config, _target(arguments), work, arguments.include)
    sys.stdout.write(manifests)
    print(terminal.printable("\n".join(lines)), file=sys.stderr)


def _seconds(deadline: str) -> int:
    seconds = round(sum(float(number) * _UNIT_SECONDS[unit] for number, unit in _DURATION_PART.findall(deadline)))
    if _DURATION_PART.sub("", deadline) or not 1 <= seconds <= _MOST_DAYS * _UNIT_SECONDS["d"]:
        raise InputError(
            f"--deadline {deadline!r} is not a length of time from 1s to {_MOST_DAYS}d. Write it as 12h, 90m or 1h30m."
        )
    return seconds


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
