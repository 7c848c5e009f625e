"""Counts how full the packs are on scripted lengths, and how evenly chips share attention. No model runs."""

import argparse
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from benchmarks.scripted import GSM8K, REASONING, Lengths
from benchmarks.workload import GROUP, make_workload
from tpu_grpo.records import Trajectory
from tpu_grpo.update.memory import PACK_TOKENS
from tpu_grpo.update.pack_choice import pack_sizes
from tpu_grpo.update.packing import Packs, distinct_tokens, pack_episodes

SCRIPTS = {"gsm8k": (110, GSM8K), "reasoning": (200, Lengths(16 * REASONING.mean, REASONING.sigma, 16 * REASONING.cap))}
"""A prompt's tokens and its samples' lengths. The sampling benchmark shrinks the long ones 16 times."""
_CASES = (("gsm8k", 2048), ("gsm8k", 4096), ("reasoning", 16_640), ("reasoning", 32_768))
_SHARDS, _VOCABULARY = 8, 49_152


class Packed(NamedTuple):
    """The figures of one step's packing."""

    fill: float  # distinct tokens over computed ones
    imbalance: float  # attention's cost in each micro-batch's slowest pack over that in its mean pack, both summed
    sizes: list[int]  # of each micro-batch's packs


def scripted_episodes(name: str, groups: int, seed: int) -> list[list[Trajectory]]:
    """One step's episodes, of random tokens."""
    random, (prompt_tokens, lengths) = np.random.default_rng(seed), SCRIPTS[name]
    prompts = random.integers(_VOCABULARY, size=(groups, prompt_tokens))
    return [
        [Trajectory.single_turn(prompts[group], random.integers(_VOCABULARY, size=lengths.of((seed, group, place))))]
        for group in range(groups)
        for place in range(GROUP)
    ]


def workload_episodes(name: str) -> list[list[Trajectory]]:
    """The four groups of the speed benchmark."""
    random, load = np.random.default_rng(0), make_workload(name, groups=4)
    pairs = zip(load.prompts, load.lengths, strict=True)
    return [[Trajectory.single_turn(prompt, random.integers(_VOCABULARY, size=length))] for prompt, length in pairs]


def measure(episodes: Sequence[Sequence[Trajectory]], batches: Sequence[Packs]) -> Packed:
    """A pack's attention costs the sum of its tokens' depths."""
    costs = np.array([packs.positions.sum(axis=1) for packs in batches])
    fill = distinct_tokens(episodes) / sum(packs.tokens.size for packs in batches)
    return Packed(
        fill, costs.max(axis=1).sum() / costs.mean(axis=1).sum(), [packs.tokens.shape[1] for packs in batches]
    )


def _print_case(name: str, steps: Sequence[list[list[Trajectory]]], pack_tokens: int, shards: int) -> None:
    packed = [measure(step, pack_episodes(step, pack_sizes(pack_tokens), shards)) for step in steps]
    fills, imbalances, sizes = zip(*packed, strict=True)
    shapes = sorted({size for step in sizes for size in step}, reverse=True)
    print(
        f"| {name} | {len(steps[0]) // GROUP} | {shards} | {pack_tokens} | {np.mean(fills):.1%} | {min(fills):.1%} "
        f"| {np.mean([len(step) for step in sizes]):.1f} | {np.mean(imbalances):.2f} | {', '.join(map(str, shapes))} |"
    )


def main() -> None:
    """Prints a Markdown table, with a line for each case."""
    parser = argparse.ArgumentParser(prog="python -m benchmarks.packing", description=__doc__)
    parser.add_argument("--seeds", type=int, default=20, help="steps to average over (default: 20)")
    seeds = range(parser.parse_args().seeds)
    if not seeds:
        parser.error("--seeds must be at least 1")
    print("| Lengths | Groups | Shards | Largest pack | Mean fill | Worst fill | Micro-batches | Imbalance | Shapes |")
    print("|---" * 9 + "|")
    for name, pack_tokens in _CASES:
        for groups in (16, 32):
            _print_case(name, [scripted_episodes(name, groups, seed) for seed in seeds], pack_tokens, _SHARDS)
    for name in ("short", "long"):
        _print_case(name, [workload_episodes(name)], PACK_TOKENS, 1)


if __name__ == "__main__":
    main()
