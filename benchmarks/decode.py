"""Sets our vLLM rollout beside stock Tunix's, on the real engine with Qwen3's vocabulary. See docs/performance.md."""

import argparse
import contextlib
import dataclasses
import gc
import statistics
import sys
import tempfile
import timeit
from pathlib import Path
from typing import Any

import jax
import numpy as np

from benchmarks.results import Results
from benchmarks.workload import GROUP, QWEN3_1P7B
from tpu_grpo.rollout.vllm import fused, install
from tpu_grpo.system import devices, quiet

REPLICAS, TP = 2, 4
PAGE, PROMPT_TOKENS = 64, (100, 200)
SMALL_BODY: dict[str, Any] = QWEN3_1P7B | {
    "hidden_size": 64,
    "intermediate_size": 128,
    "num_hidden_layers": 1,
    "num_attention_heads": TP,
    "num_key_value_heads": TP,
    "eos_token_id": None,  # every sample runs to its limit, which is the best case for stock's fused loop
}
FUSED = {"rollout_vllm_additional_config": fused.ADDITIONAL_CONFIG}
STOCK_SETTINGS: dict[str, dict[str, Any]] = {"fused": FUSED, "async": {"rollout_vllm_async_scheduling": True}}


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.decode", description=__doc__)
    parser.add_argument("--json", type=Path, metavar="FILE", help="also write the results here")
    parser.add_argument("--lanes", type=int, default=512, help="of a replica, for the heads alone (default: 512)")
    parser.add_argument("--groups", type=int, default=4, help="of 8 samples, for the rollouts (default: 4)")
    parser.add_argument("--tokens", type=int, default=17, help="of each of those samples (default: 17)")
    parser.add_argument("--repeats", type=int, default=3)
    arguments = parser.parse_args()
    quiet.quiet_libraries(verbose=False)
    install.prepare()
    devices.configure_jax(REPLICAS * TP, "float32")
    with tempfile.TemporaryDirectory() as folder:
        run(Path(folder), arguments, Results(arguments.json))


def run(folder: Path, arguments: argparse.Namespace, results: Results) -> None:
    from benchmarks import heads

    setup = {key: value for key, value in vars(arguments).items() if key != "json"}
    results.add("setup", setup | {"devices": f"{jax.device_count()} x {jax.devices()[0].device_kind}"})
    rollouts = Rollouts(folder, arguments.groups, arguments.tokens, arguments.repeats)
    ours = rollouts.ours()
    results.add("rollout", {"ours": ours})
    results.add("our_prefill_over_ideal", ours["prefill_tokens"] / rollouts.ideal_prefill_tokens)
    stock = {}
    for name, settings in STOCK_SETTINGS.items():
        stock[name] = rollouts.stock(settings)
        results.add("rollout", {"stock": stock, "ours": ours})
    best = min(stock, key=lambda name: stock[name]["seconds"])
    head = heads.compare(heads.engine_mesh(jax.devices()[: REPLICAS * TP], TP), arguments.lanes, arguments.repeats)
    results.add("head", head)
    costs = ("bytes_received", "bytes_read", "seconds")
    ratios = {f"head_{key}": head["stock"][key] / head["ours"][key] for key in costs}
    ratios |= {f"rollout_{key}": stock[best][key] / ours[key] for key in ("prefill_tokens", "seconds")}
    results.add("stock_over_ours", ratios)


class Rollouts:
    """Starts one engine at a time, and times its `generate` on the same groups of prompts."""

    def __init__(self, folder: Path, groups: int, tokens: int, repeats: int) -> None:
        from tunix.rl.rollout.base_rollout import RolloutConfig

        from tpu_grpo.models import sharding, toy

        toy.write_random_model(folder, SMALL_BODY, eos_token="<eos>")
        self._folder, self._repeats = folder, repeats
        self._mesh = sharding.make_mesh(jax.devices()[: REPLICAS * TP], TP)
        random = np.random.default_rng(0)
        lengths = np.linspace(*PROMPT_TOKENS, groups).astype(int).tolist()
        prompts = [random.integers(SMALL_BODY["vocab_size"], size=length).tolist() for length in lengths]
        self._prompts = [prompt for prompt in prompts for _ in range(GROUP)]
        # One copy of each full page, and each sample's own last page, which gives its first logits.
        shared = [(length - 1) // PAGE * PAGE for length in lengths]
        self.ideal_prefill_tokens = GROUP * sum(lengths) - (GROUP - 1) * sum(shared)
        self._config = RolloutConfig(
            max_prompt_length=max(lengths),
            max_tokens_to_generate=tokens,
            kv_cache_size=max(lengths) + tokens,
            temperature=1.0,
            top_k=0,
            top_p=1.0,
            return_logprobs=True,
            data_parallel_size=REPLICAS,
            tensor_parallel_size=TP,
            rollout_vllm_model_version=str(folder),
            rollout_vllm_max_num_seqs=max(GROUP, len(self._prompts) // REPLICAS),
            rollout_vllm_max_num_batched_tokens=2048,
            rollout_vllm_kwargs={"dtype": "float32", "block_size": PAGE},
        )

    def ours(self) -> dict[str, float]:
        from tpu_grpo import MaskedVllmRollout

        return self._measure(MaskedVllmRollout, FUSED)

    def stock(self, settings: dict[str, Any]) -> dict[str, float]:
        """Without its prefix cache, which may read a page before it is written."""
        from tunix.rl.rollout.vllm_rollout import VllmRollout

        options = self._config.rollout_vllm_kwargs | {"enable_prefix_caching": False}
        return self._measure(VllmRollout, settings | {"rollout_vllm_kwargs": options})

    def _measure(self, rollout_class: Any, settings: dict[str, Any]) -> dict[str, float]:
        from tpu_grpo import completion_logprobs, load_model
        from tpu_grpo.update.gap import GAP_LIMITS

        config = dataclasses.replace(self._config, **settings)
        held_before = held_bytes()
        given, tokenizer = load_model(str(self._folder), mesh=self._mesh)  # a stock engine deletes what it is given
        with quiet.muffled():
            rollout = rollout_class(given, tokenizer, config.kv_cache_size, self._mesh, config)
        sampler = rollout._sampler

        def generate() -> Any:
            sampler.reset_prefix_cache()
            return rollout.generate(None, config, prompt_token_ids=self._prompts)

        with contextlib.ExitStack() as stack:
            stack.callback(sampler.llm.llm_engine.engine_core.shutdown)
            stack.callback(rollout.release_for_training)
            prefill = count_prefill(sampler.model_runner)
            output = generate()  # also the warm-up
            prefill_tokens = sum(prefill)
            seconds = statistics.median(timeit.repeat(generate, number=1, repeat=self._repeats))
        expected = np.asarray(completion_logprobs(load_model(str(self._folder))[0], self._prompts, output.tokens))
        pairs = zip(expected, output.logprobs, strict=True)
        gaps = np.concatenate([np.abs(lane[: len(found)] - found) for lane, found in pairs])
        if not gaps.mean() <= GAP_LIMITS["float32"]:
            sys.exit(f"{rollout_class.__name__} is off by {gaps.mean():.1e} nats, so its time would mean nothing.")
        return {"seconds": seconds, "prefill_tokens": prefill_tokens, "largest_logprob_gap": float(gaps.max())} | {
            "bytes_held_before": held_before
        }


def held_bytes() -> int:
    """What earlier engines have left on the devices, and so what the next one's pool cannot have."""
    gc.collect()  # models are reference cycles
    return sum(array.nbytes for array in jax.live_arrays())


def count_prefill(runner: Any) -> list[int]:
    """A list that grows by the prompt tokens that each request has in each of the runner's passes."""
    counts: list[int] = []
    prepare_inputs = runner._prepare_inputs

    def counted(scheduled: Any) -> Any:
        for name, tokens in scheduled.num_scheduled_tokens.items():
            request = runner.requests[name]
            counts.append(int(np.clip(request.num_prompt_tokens - request.num_computed_tokens, 0, tokens)))
        return prepare_inputs(scheduled)

    runner._prepare_inputs = counted
    return counts


if __name__ == "__main__":
    main()
