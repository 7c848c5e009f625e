"""Times tpu_grpo beside stock Tunix 0.1.8, on the same weights, tokens and dtype. See docs/performance.md."""

import argparse
import contextlib
import json
import statistics
import subprocess
import sys
import tempfile
import timeit
from pathlib import Path
from typing import Any

from benchmarks.results import Results
from tpu_grpo.system import devices, quiet

PHASES = ("sample", "update", "step")


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.speed", description=__doc__)
    parser.add_argument("--json", type=Path, metavar="FILE", help="also write the results here")
    parser.add_argument("--engine", choices=["jax", "vllm"], default="jax", help="the sampler of both sides")
    parser.add_argument("--dtype", choices=["float32", "bfloat16"], help="default: bfloat16 on TPU, else float32")
    parser.add_argument("--layers", type=int, default=6, help="SmolLM2-135M has 30 (default: 6)")
    parser.add_argument("--groups", type=int, default=4, help="of 8 samples (default: 4)")
    parser.add_argument("--repeats", type=int, default=2)
    parser.add_argument("--only", choices=["short", "long"], help="one workload, and no side measurements")
    arguments = parser.parse_args()
    arguments.dtype = arguments.dtype or ("bfloat16" if devices.uses_tpu() else "float32")
    quiet.quiet_libraries(verbose=False)
    devices.stay_offline(vllm=arguments.engine == "vllm")
    devices.configure_jax(1, arguments.dtype)
    with tempfile.TemporaryDirectory() as folder:
        run(folder, arguments, Results(arguments.json))


def run(folder: str, arguments: argparse.Namespace, results: Results) -> None:
    from benchmarks import measures, ours, workload
    from tpu_grpo.models import toy

    toy.write_random_model(Path(folder), workload.smollm2_shape(arguments.layers), pad_token="<eos>")
    load = workload.make_workload(arguments.only or "short", arguments.groups)
    settings = ours.settings(folder, load, arguments.engine, arguments.dtype)
    if arguments.only:
        run_here(settings, load, arguments, results)
        return
    # Only one process at a time can hold a TPU, so this one never opens it.
    results.add("first_step_seconds", measures.first_step_seconds(settings))
    results.add("packing_seconds", measures.packing_seconds())
    speedup: dict[str, Any] = {}
    for name in workload.PROMPT_TOKENS:
        found = run_apart(name, arguments, Path(folder, f"{name}-results"))
        speedup |= found.pop("speedup")
        results.keep(found)
    results.add("speedup", speedup)


def run_apart(name: str, arguments: argparse.Namespace, file: Path) -> dict[str, Any]:
    """One workload in a process of its own, whose end frees the chips.

    An engine sizes its pool from the memory that is free, and Tunix keeps every sampler alive until the exit.
    """
    options = [f"--{key}={value}" for key, value in setup_of(arguments).items()]
    command = [sys.executable, "-m", "benchmarks.speed", *options, f"--only={name}", f"--json={file}"]
    status = subprocess.run(command).returncode
    if status:
        sys.exit(f"The {name} workload ended with status {status}.")
    return json.loads(file.read_text())


def run_here(settings: list[str], load: Any, arguments: argparse.Namespace, results: Results) -> None:
    import jax

    from benchmarks import measures
    from benchmarks.ours import Ours
    from benchmarks.stock import Stock

    rate = measures.matmul_rate(arguments.dtype)
    host = {"devices": f"{jax.device_count()} x {jax.devices()[0].device_kind}", "matmul_flops_a_second": rate}
    results.add("setup", setup_of(arguments) | host)
    ours = Ours(settings, load)
    with contextlib.closing(ours.parts.cluster), contextlib.closing(Stock(ours, load)) as stock:
        found = compare(ours, stock, load, arguments.repeats, rate)
        results.add(arguments.only, found)
    results.add("speedup", {arguments.only: {phase: found["stock"][phase] / found["ours"][phase] for phase in PHASES}})


def setup_of(arguments: argparse.Namespace) -> dict[str, Any]:
    return {key: value for key, value in vars(arguments).items() if key not in ("json", "only")}


def compare(ours: Any, stock: Any, load: Any, repeats: int, rate: float) -> dict[str, Any]:
    import jax
    import numpy as np

    from benchmarks import measures

    # This check is also both sides' warm-up.
    gradients = [np.concatenate([np.ravel(x) for x in jax.tree.leaves(side.gradient())]) for side in (ours, stock)]
    error = float(np.linalg.norm(gradients[0] - gradients[1]) / np.linalg.norm(gradients[1]))
    if not error < (1e-4 if ours.config.model.dtype == "float32" else 0.05):
        sys.exit(f"The two gradients differ by {error:.1e} of their norm, so the timings would mean nothing.")
    del gradients
    stock.warm_up()
    half = ours.config.train.prompts_per_step // 2
    ours.update(half)
    ours.sync()

    state = sum(x.addressable_shards[0].data.nbytes for x in jax.tree.leaves(ours.parts.updater.state))
    found = {"ours": time_steps(ours, repeats, state), "stock": time_steps(stock, repeats, state) | stock.settings}
    skipping = timeit.timeit(lambda: ours.update(half), number=1)
    floor = measures.forward_flops(ours.parts.model.architecture, load) / rate
    return found | {
        "gradient_relative_error": error,
        "time_over_floor": {"sample": found["ours"]["sample"] / floor, "update": found["ours"]["update"] / (3 * floor)},
        "peak_memory_ratio": found["ours"]["peak_bytes"] and found["ours"]["peak_bytes"] / found["stock"]["peak_bytes"],
        "update_speedup_from_skipping_half_the_groups": found["ours"]["update"] / skipping,
    }


def time_steps(side: Any, repeats: int, state_bytes: int) -> dict[str, Any]:
    """Median seconds of each phase, and the peak memory with the weights and the optimiser's state."""
    from benchmarks import measures

    peak, rounds = measures.watch_memory(), []
    for _ in range(repeats):
        seconds = {phase: timeit.timeit(getattr(side, phase), number=1) for phase in ("sample", "update", "sync")}
        rounds.append(seconds | {"step": sum(seconds.values())})
        print(type(side).__name__, {phase: round(value, 2) for phase, value in rounds[-1].items()}, file=sys.stderr)
    medians = {phase: statistics.median(seconds[phase] for seconds in rounds) for phase in PHASES}
    rise = peak()
    return medians | {"peak_bytes": None if rise is None else state_bytes + rise}


if __name__ == "__main__":
    main()
