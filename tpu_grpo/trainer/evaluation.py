"""Samples and scores the held-out tasks."""

import dataclasses
import functools
import hashlib
import itertools
import json
from collections.abc import Collection, Sequence
from typing import Protocol

from tpu_grpo.errors import InputError
from tpu_grpo.records import Group, Task
from tpu_grpo.rollout.requests import Sampling
from tpu_grpo.runs.folder import RunFolder
from tpu_grpo.runs.metrics import mean
from tpu_grpo.runs.statistics import Evaluation, verdict
from tpu_grpo.system import terminal
from tpu_grpo.system.stopwatch import Stopwatch
from tpu_grpo.tasks.history import History
from tpu_grpo.trainer.inputs import Inputs

_EVALUATION = 1  # keeps evaluation's random streams apart from training's
_TASKS_A_BATCH = 256


class Collector(Protocol):
    def collect(
        self, tasks: Sequence[Task], size: int, sampling: Sampling, seed: tuple[int, ...], watch: Stopwatch
    ) -> list[Group]: ...


def usable_eval_tasks(inputs: Inputs) -> list[Task]:
    """The held-out tasks that fit, with a warning for those that do not, or that training also sees."""
    tasks = list(filter(inputs.fits, inputs.eval_tasks))
    if inputs.eval_tasks and not tasks:
        raise InputError("Every evaluation prompt is longer than rollout.max_prompt_tokens. Raise that limit.")
    if too_long := len(inputs.eval_tasks) - len(tasks):
        terminal.warn(f"{too_long} evaluation prompts are longer than rollout.max_prompt_tokens, and left out.")

    def text(task: Task) -> str:
        return " ".join(" ".join(str(message.get("content")) for message in task.messages).split())

    held_out = [text(task) for task in tasks]
    seen = set(held_out).intersection(map(text, inputs.tasks)) if tasks else set()
    if overlap := [task.id for task, prompt in zip(tasks, held_out, strict=True) if prompt in seen]:
        terminal.warn(
            f"{len(overlap)} of {len(tasks)} evaluation prompts also occur in training (the first is task "
            f"{overlap[0]}), so the evaluation may flatter the model."
        )
    return tasks


def evaluate(inputs: Inputs, tasks: Sequence[Task], collector: Collector, step: int) -> Evaluation:
    from tpu_grpo.system import hosts  # `check` uses this module, and needs no JAX

    config, settings = inputs.config, inputs.config.eval
    temperature = config.rollout.temperature if settings.temperature is None else settings.temperature
    sampling = Sampling(temperature, settings.top_k, settings.top_p)
    samples = settings.samples if temperature else 1
    results = []
    for index, batch in enumerate(itertools.batched(tasks, _TASKS_A_BATCH)):
        # The same streams and no history at every step, so that luck cancels in the paired comparison.
        seed = (config.run.seed, _EVALUATION, index)
        built = hosts.on_leader(functools.partial(inputs.built, batch, History(1), seed))
        for group in collector.collect(built, samples, sampling, seed, Stopwatch()):
            names = dict.fromkeys(name for episode in group.episodes for name in episode.reward_parts)
            parts = {name: mean([episode.reward_parts.get(name) for episode in group.episodes]) for name in names}
            results.append({"id": group.task.id, "reward": [e.reward for e in group.episodes], "rewards": parts})
    rewards = [(reward.function.rpartition("/")[2], reward.weight, reward.args) for reward in config.rewards]
    how = [
        [(t.id, t.messages) for t in tasks],
        sampling,
        samples,
        rewards,
        config.rollout.max_completion_tokens,
        config.rollout.regex,
        config.rollout.json_schema,
    ]
    digest = hashlib.sha256(json.dumps(how, default=str).encode()).hexdigest()[:16]
    return Evaluation(step, digest, config.pass_reward, results)


class Evaluator:
    """Evaluates before, during and after a run, once for each step that is due."""

    def __init__(self, inputs: Inputs, collector: Collector, folder: RunFolder, done: Collection[int]) -> None:
        self._inputs, self._collector, self._log = inputs, collector, folder.evaluations
        self._tasks, self._done = usable_eval_tasks(inputs), done

    def run_if_due(self, step: int) -> Evaluation | None:
        config = self._inputs.config
        due = step in (0, config.train.steps) or (config.eval.every and step % config.eval.every == 0)
        if not due or not self._tasks or step in self._done:
            return None
        evaluation = evaluate(self._inputs, self._tasks, self._collector, step)
        self._log.append([dataclasses.asdict(evaluation)])
        return evaluation

    def conclude(self) -> None:
        records = list(self._log.read())
        if len(records) > 1:
            terminal.say(verdict(Evaluation(**records[0]), Evaluation(**records[-1])))
