"""Counts the sampler's iterations on scripted lengths, and times episodes that wait. See docs/performance.md."""

import argparse
import contextlib
import json
import tempfile
from pathlib import Path

from tpu_grpo.system import devices, quiet

PARTS = ("refill", "minibatches", "dynamic", "episodes")


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.sampling", description=__doc__)
    parser.add_argument("--json", type=Path, metavar="FILE", help="also write the results here")
    parser.add_argument("--engine", choices=["jax", "vllm"], default="jax")
    parser.add_argument("--only", choices=PARTS, action="append", help="may be given several times")
    parser.add_argument("--steps", type=int, default=6, help="to average over (default: 6)")
    parser.add_argument("--shrink", type=int, default=1, help="divides every length (default: 1)")
    parser.add_argument("--shards", type=int, default=1, help="data shards that share the lanes (default: 1)")
    arguments = parser.parse_args()
    quiet.quiet_libraries(verbose=False)
    devices.stay_offline(vllm=arguments.engine == "vllm")
    devices.configure_jax(arguments.shards, "float32")
    from benchmarks.scripted import Bench

    results = {"setup": {key: getattr(arguments, key) for key in ("engine", "steps", "shrink", "shards")}}
    with tempfile.TemporaryDirectory() as folder, contextlib.closing(Bench(Path(folder), **results["setup"])) as bench:
        for part in arguments.only or PARTS:
            results[part] = getattr(bench, part)()
            print(part, json.dumps(results[part], indent=2), flush=True)
    if arguments.json:
        arguments.json.write_text(json.dumps(results, indent=2) + "\n")


if __name__ == "__main__":
    main()
