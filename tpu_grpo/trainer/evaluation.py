"""Samples and scores the held-out tasks."""

import dataclasses
import functools
import hashlib
import itertools
import json
from collections.abc import Sequence
from typing import Any

from tpu_grpo.config.schema import Config
from tpu_grpo.episodes.collector import Collector
from tpu_grpo.records import Group
from tpu_grpo.rewards.calling import RewardCaller
from tpu_grpo.rewards.groups import score_groups
from tpu_grpo.rollout.requests import Sampling
from tpu_grpo.runs.metrics import mean
from tpu_grpo.runs.statistics import Evaluation, verdict
from tpu_grpo.runs.storage import Log
from tpu_grpo.system import hosts, terminal
from tpu_grpo.tasks.history import History
from tpu_grpo.tasks.preparing import ReadyTask, TaskPreparer

_EVALUATION = 1  # keeps evaluation's random streams apart from training's
_TASKS_A_BATCH = 256


class Evaluator:
    """Measures the sampler's present weights on a fixed list of tasks."""

    def __init__(
        self,
        config: Config,
        tasks: Sequence[ReadyTask],
        preparer: TaskPreparer,
        collector: Collector,
        rewards: RewardCaller,
    ) -> None:
        self.tasks = tasks
        self._config, self._preparer, self._collector, self._rewards = config, preparer, collector, rewards
        settings = config.eval
        temperature = config.rollout.temperature if settings.temperature is None else settings.temperature
        self._sampling = Sampling(temperature, settings.top_k, settings.top_p)
        self._samples = settings.samples if temperature else 1

    def evaluate(self, step: int) -> Evaluation:
        """`step` only labels the result."""
        results: list[dict[str, Any]] = []
        for index, batch in enumerate(itertools.batched(self.tasks, _TASKS_A_BATCH)):
            # The same streams and no history at every step, so that luck cancels in the paired comparison.
            seed = (self._config.run.seed, _EVALUATION, index)
            tasks = hosts.on_leader(functools.partial(self._preparer.hooked, batch, History(1), seed))
            groups = self._collector.collect(tasks, self._samples, self._sampling, seed)
            results += map(_task_result, score_groups(self._rewards, groups))
        return Evaluation(step, self._digest(), self._config.pass_reward, results)

    def _digest(self) -> str:
        """Of the tasks, and of how they are sampled and scored. Only evaluations with one digest are compared."""
        rollout = self._config.rollout
        tasks = [(ready.task.id, ready.task.messages) for ready in self.tasks]
        rewards = [(reward.function.rpartition("/")[2], reward.weight, reward.args) for reward in self._config.rewards]
        how = [tasks, self._sampling, self._samples, rewards]
        how += [rollout.max_completion_tokens, rollout.regex, rollout.json_schema]
        return hashlib.sha256(json.dumps(how, default=str).encode()).hexdigest()[:16]


class EvaluationSchedule:
    """Evaluates before a run, `every` so many steps and after `last_step`, and logs each step's evaluation once."""

    def __init__(self, evaluator: Evaluator, log: Log, every: int | None, last_step: int) -> None:
        self._evaluator, self._log, self._every, self._last_step = evaluator, log, every, last_step
        self._done = hosts.on_leader(lambda: {record["step"] for record in log.read()})

    def run_if_due(self, step: int) -> Evaluation | None:
        """The evaluation of this step, or None if none is due."""
        due = step in (0, self._last_step) or (self._every and step % self._every == 0)
        if not due or not self._evaluator.tasks or step in self._done:
            return None
        evaluation = self._evaluator.evaluate(step)
        self._log.append([dataclasses.asdict(evaluation)])
        return evaluation

    def conclude(self) -> None:
        """Prints the verdict on the first and the last evaluation."""
        records = list(self._log.read())
        if len(records) > 1:
            terminal.say(verdict(Evaluation(**records[0]), Evaluation(**records[-1])))


def _task_result(group: Group) -> dict[str, Any]:
    names = dict.fromkeys(name for episode in group.episodes for name in episode.reward_parts)
    parts = {name: mean([episode.reward_parts.get(name) for episode in group.episodes]) for name in names}
    return {"id": group.task.id, "reward": [episode.reward for episode in group.episodes], "rewards": parts}
