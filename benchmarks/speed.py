"""Times tpu_grpo beside stock Tunix 0.1.8, on the same weights, tokens and dtype. See docs/performance.md."""

import argparse
import json
import statistics
import sys
import tempfile
import timeit
from pathlib import Path
from typing import Any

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
        results = run(folder, arguments)
    print(json.dumps(results, indent=2))
    if arguments.json:
        arguments.json.write_text(json.dumps(results, indent=2) + "\n")


def run(folder: str, arguments: argparse.Namespace) -> dict[str, Any]:
    import jax

    from benchmarks import measures, ours, workload
    from tpu_grpo.models import toy

    toy.write_random_model(Path(folder), workload.smollm2_shape(arguments.layers), pad_token="<eos>")
    names = [arguments.only] if arguments.only else list(workload.PROMPT_TOKENS)
    loads = {name: workload.make_workload(name, arguments.groups) for name in names}
    settings = {name: ours.settings(folder, load, arguments.engine, arguments.dtype) for name, load in loads.items()}
    results: dict[str, Any] = {}
    if not arguments.only:  # first, since only one process at a time can hold a TPU
        results["first_step_seconds"] = measures.first_step_seconds(settings["short"])
        results["packing_seconds"] = measures.packing_seconds()
    rate = measures.matmul_rate(arguments.dtype)
    details = {name: compare(settings[name], load, arguments.repeats, rate) for name, load in loads.items()}
    setup = {key: value for key, value in vars(arguments).items() if key not in ("json", "only")}
    setup |= {"devices": f"{jax.device_count()} x {jax.devices()[0].device_kind}", "matmul_flops_a_second": rate}
    speedup = {
        name: {phase: found["stock"][phase] / found["ours"][phase] for phase in PHASES}
        for name, found in details.items()
    }
    return {"setup": setup, **details, **results, "speedup": speedup}


def compare(settings: list[str], load: Any, repeats: int, rate: float) -> dict[str, Any]:
    import jax
    import numpy as np

    from benchmarks import measures
    from benchmarks.ours import Ours
    from benchmarks.stock import Stock

    ours = Ours(settings, load)
    stock = Stock(ours, load)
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
    ours.parts.cluster.close()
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
