"""Writes the example manifests again: python gke/render.py [FOLDER]"""

import contextlib
import io
import os
import sys
from pathlib import Path

from tpu_grpo import cli
from tpu_grpo.deploy import jobs, pods
from tpu_grpo.deploy.manifests import to_yaml
from tpu_grpo.system.hardware import find_slice

IMAGE = "registry.example.com/tpu-grpo:0.2.0"
_GSM8K = "v5e-8-qwen3-1.7b-gsm8k run.dir=gs://BUCKET/runs/gsm8k"
_LAUNCHES = {
    "job-v5e-8": f"{_GSM8K} --slice v5e-8",
    "job-v5e-1-volume": "quickstart run.dir=/mnt/runs/quickstart --slice v5e-1 --pvc runs",
    "jobset-v6e-16-spot": f"{_GSM8K} rollout.engine=jax --slice v6e-16 --spot --queue tpu",
    "pathways-v5e-32": f"{_GSM8K} rollout.chips=16 --slice v5e-32",
}
_BENCHMARKS = (
    "python -m benchmarks.decode --groups 128 --tokens 257",
    "python -m benchmarks.speed --engine vllm --layers 30 --groups 8",
)


def examples() -> dict[str, str]:
    texts = {}
    for name, words in _LAUNCHES.items():
        command = f"launch {words} --service-account tpu-grpo --image {IMAGE}"
        with contextlib.redirect_stdout(io.StringIO()) as output:
            status = cli.main(command.split())
        if status:
            sys.exit(status)
        texts[f"{name}.yaml"] = f"# tpu-grpo {command}\n{output.getvalue()}"
    target = pods.Target(find_slice("v5e-8"), 1, IMAGE)
    script = "; ".join([*(f"{each} || failed=1" for each in _BENCHMARKS), "exit ${failed:-0}"])
    # No compile cache, since the time to the first step is among the measurements.
    pod = pods.on_tpu(pods.trainer_pod(target, ["sh", "-c", script], []), target)
    benchmark = to_yaml([jobs.job("tpu-grpo-benchmark", target, pod, restarts=0)])
    texts["benchmark-v5e-8.yaml"] = f"# Times tpu_grpo beside stock Tunix. The results are in its log.\n{benchmark}"
    return texts


if __name__ == "__main__":
    os.environ["HF_HUB_OFFLINE"] = "1"  # `launch` would fetch the model's config, which changes no manifest
    folder = Path(sys.argv[1]) if sys.argv[1:] else Path(__file__).parent / "examples"
    for file_name, text in examples().items():
        (folder / file_name).write_text(text)
