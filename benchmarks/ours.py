"""Our side of the speed benchmark, built as `tpu-grpo train` builds it."""

import dataclasses
from typing import Any

from benchmarks.workload import GROUP, Workload
from tpu_grpo.config.loading import load_config
from tpu_grpo.records import Episode, Group, Task, Trajectory
from tpu_grpo.rollout.requests import Request, Sampling
from tpu_grpo.trainer.assembly import build_parts
from tpu_grpo.trainer.inputs.loading import load_inputs


def settings(folder: str, workload: Workload, engine: str, dtype: str) -> list[str]:
    return [
        f"model.name={folder}",
        f"model.dtype={dtype}",
        f"rollout.engine={engine}",
        "rollout.hbm_fraction=0.4",  # the stock engine shares the chips
        f"rollout.max_prompt_tokens={workload.prompt_width}",
        f"rollout.max_completion_tokens={workload.completion_width}",
        f"train.prompts_per_step={len(workload.prompts) // GROUP}",
        "train.learning_rate=1e-12",  # the same work, and every repeat meets the same weights
        "rl.importance_cap=null",
    ]


class Ours:
    def __init__(self, overrides: list[str], workload: Workload) -> None:
        inputs = load_inputs(load_config(None, overrides))
        self.config, self.parts, self._workload = inputs.config, build_parts(inputs), workload
        self._requests = [
            Request(prompt, length, (i,), i // GROUP)
            for i, (prompt, length) in enumerate(zip(workload.prompts, workload.lengths, strict=True))
        ]
        self.samples = self.sample()
        episodes = [
            Episode((Trajectory.single_turn(prompt, sample.tokens, sample.logprobs),), reward=reward)
            for prompt, sample, reward in zip(workload.prompts, self.samples, workload.rewards, strict=True)
        ]
        self._groups = [Group(Task(str(i), []), tuple(episodes[i : i + GROUP])) for i in range(0, len(episodes), GROUP)]

    def sample(self) -> Any:
        samples = self.parts.cluster.rollout.sample(self._requests, Sampling())
        assert [len(sample.tokens) for sample in samples] == self._workload.lengths
        return samples

    def gradient(self) -> Any:
        updater = self.parts.updater
        batch = updater.pack(self._groups, updater.advantages(self._groups), seed=(0,))
        return updater.gradient(batch.minibatches[0], first=True)[0]

    def update(self, equal_groups: int = 0) -> None:
        """The first `equal_groups` groups get equal rewards, which lets the update skip them."""
        groups = [
            Group(group.task, tuple(dataclasses.replace(e, reward=0.0) for e in group.episodes))
            for group in self._groups[:equal_groups]
        ]
        self.parts.cluster.release_rollout_for_training()
        updater, groups = self.parts.updater, groups + self._groups[equal_groups:]
        assert updater.update(updater.pack(groups, updater.advantages(groups), seed=(0,)))["updated"]

    def sync(self) -> None:
        self.parts.cluster.sync_weights()
