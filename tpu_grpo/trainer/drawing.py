"""The first half of a step: tasks -> episodes -> rewards, and with dynamic sampling, more tasks."""

import contextlib
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import jax

from tpu_grpo.config.schema import Config
from tpu_grpo.episodes.collector import Collector, GroupStream, Seed
from tpu_grpo.errors import InputError
from tpu_grpo.records import Group
from tpu_grpo.rewards.calling import RewardCaller
from tpu_grpo.rewards.groups import count_retries, score_groups
from tpu_grpo.rollout.requests import Sampling
from tpu_grpo.system.stopwatch import Stopwatch
from tpu_grpo.tasks.stream import TaskStream
from tpu_grpo.trainer.dynamic_sampling import Search, is_kept


@dataclass(frozen=True)
class Drawn:
    """A step's scored groups, in draw order."""

    groups: list[Group]
    """All that the step used up, the discarded ones included."""
    to_train: list[Group]
    kept_any: bool
    """If not, `to_train` holds discarded groups, which measure the gap and must get no advantage."""
    metrics: dict[str, float]


class Drawing:
    """Gets each step its scored groups."""

    def __init__(self, config: Config, tasks: TaskStream, collector: Collector, rewards: RewardCaller) -> None:
        self._tasks, self._collector, self._rewards = tasks, collector, rewards
        self._wanted, self._most = config.train.prompts_per_step, config.most_draws
        self._size, self._dynamic = config.rl.num_generations, config.rl.dynamic_sampling
        self._deciding_reward = config.rl.dynamic_sampling_reward
        self._sampling = Sampling(config.rollout.temperature)

    def scored_groups(self, seed: Seed, watch: Stopwatch) -> Drawn:
        """Samples and scores the groups of the step that `seed` stands for."""
        with watch("sample"), self._collector.stream(self._most, self._size, self._sampling, seed) as stream:
            if self._dynamic:
                groups = self._search(stream, seed, watch)
            else:
                stream.add(self._tasks.draw(self._wanted, seed))
                groups = stream.drain()
        self._collector.check(groups)
        if self._dynamic:
            _check_reported(self._deciding_reward, groups)
            kept = [group for group in groups if is_kept(group, self._deciding_reward)]
        else:
            with watch("reward"):
                kept = groups = score_groups(self._rewards, groups)
        counts = {
            "groups/discarded": len(groups) - len(kept),
            "prompts/too_long": self._tasks.end_step(len(groups)),
            "reward/retries": count_retries(self._rewards),
        }
        return Drawn(groups, kept or groups[: self._wanted], bool(kept), stream.usage.metrics() | counts)

    def _search(self, stream: GroupStream, seed: Seed, watch: Stopwatch) -> list[Group]:
        """Scores finished groups a batch at a time, while the sampler finishes the next batch.

        The search moves on only when both are done. So however long a reward takes, the same requests reach the
        sampler at the same iteration, which keeps a run repeatable.
        """
        search = Search(self._wanted, self._most, self._tasks.keep_rate, self._deciding_reward)

        def sample(stop: threading.Event) -> None:
            while not (search.should_score() or stop.is_set()):
                search.finished |= stream.advance()

        while not search.is_over():
            more = search.draw_more()
            if more:
                stream.add(self._tasks.draw(more, seed))
            stream.cancel_from(search.drawn)
            batch = search.take_finished()
            if batch:
                scored = score_groups(self._rewards, list(batch.values()), _meanwhile(sample, watch))
                search.record(dict(zip(batch, scored, strict=True)))
                self._collector.check(search.first_batch())  # a broken environment must not be tried up to the cap
            else:
                sample(threading.Event())
        self._tasks.keep_rate = search.next_rate()
        return search.used()


def _check_reported(deciding_reward: str | None, groups: list[Group]) -> None:
    """The other numbers that a reward function gives have names only once it has run."""
    names = {
        name for group in groups for each in group.episodes if each.reward is not None for name in each.reward_parts
    }
    if deciding_reward and names and deciding_reward not in names:
        raise InputError(
            f"rl.dynamic_sampling_reward is {deciding_reward!r}, which no sample of this step has. "
            f"They have: {', '.join(sorted(names))}."
        )


@contextlib.contextmanager
def _meanwhile(sample: Callable[[threading.Event], None], watch: Stopwatch) -> Iterator[None]:
    """Samples on another thread, since reward functions need the main one."""
    stop = threading.Event()
    with ThreadPoolExecutor(1) as pool:
        try:
            sampling = pool.submit(sample, stop)
            with watch("reward"):
                yield
            sampling.result()
        finally:
            if jax.process_count() == 1:  # one host alone must not leave a program that the others go on with
                stop.set()
