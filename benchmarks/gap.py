"""How far rounding alone takes samples towards the gap check's limits, and would if it were a few times as large."""

import argparse
import contextlib

import numpy as np

from tpu_grpo.commands import config_words
from tpu_grpo.rollout.requests import Sampling
from tpu_grpo.system import quiet
from tpu_grpo.trainer.grpo_trainer import prepare_host
from tpu_grpo.trainer.inputs.loading import load_inputs


def main() -> None:
    """Samples one step's groups from the config's starting weights, and prints their gaps."""
    parser = argparse.ArgumentParser(prog="python -m benchmarks.gap", description=__doc__)
    config_words.add_to(parser)
    config = config_words.read(parser.parse_args().words)
    quiet.quiet_libraries(verbose=False)
    prepare_host(config)
    from tpu_grpo.trainer.assembly import build_parts
    from tpu_grpo.update.gap import strain

    with contextlib.closing(load_inputs(config)) as inputs:
        parts = build_parts(inputs)
        with contextlib.closing(parts.cluster):
            tasks = inputs.leading.preparer.first(inputs.leading.tasks, config.train.prompts_per_step)
            groups = parts.collector.collect(tasks, config.rl.num_generations, Sampling(config.rollout.temperature), ())
            parts.cluster.release_rollout_for_training()
            samples = list(parts.updater.gaps(groups).values())
    every, limit = np.concatenate(samples), parts.updater.gap_limit
    print(f"{len(samples)} samples, {every.size} tokens. Gap: mean {every.mean():.3g}, largest {every.max():.3g}.")
    print(f"The worst sample's mean: {max(each.mean() for each in samples):.3g}.")
    for factor in (1, 3):
        for length in (1, 8, config.rollout.max_completion_tokens):  # the pieces stand for shorter samples
            pieces = [piece for each in samples for piece in np.split(each, range(length, len(each), length))]
            strains = np.array([strain(factor * piece, limit) for piece in pieces])
            print(
                f"Gaps x {factor}, in pieces of up to {length} tokens: {np.count_nonzero(strains > 1)} of "
                f"{len(pieces)} count as corrupt, and the worst takes {strains.max():.0%} of its allowance."
            )


if __name__ == "__main__":
    main()
