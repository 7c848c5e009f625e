"""The options of `tpu-grpo launch`, apart from its code so that `--help` is instant."""

import argparse


def add_to(parser: argparse.ArgumentParser) -> None:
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
