"""From tasks to scored groups: one completion each, or episodes that a player drives."""

import dataclasses
import itertools
from collections.abc import Sequence

from tpu_grpo.episodes.driver import Seat, play_all
from tpu_grpo.episodes.session import Player
from tpu_grpo.episodes.transcript import Limits
from tpu_grpo.errors import RunError
from tpu_grpo.records import Episode, Group, Task, Trajectory
from tpu_grpo.rewards.calling import Score
from tpu_grpo.rollout.requests import Engine, Request, Sample, Sampling
from tpu_grpo.system import hosts, terminal
from tpu_grpo.system.stopwatch import Stopwatch
from tpu_grpo.trainer.inputs import Inputs

type Seed = tuple[int, ...]


class Collector:
    def __init__(self, engine: Engine, inputs: Inputs) -> None:
        self._engine, self._inputs, self._settings = engine, inputs, inputs.config.episode
        rollout = inputs.config.rollout
        self._limits = Limits(rollout.max_completion_tokens, rollout.total_tokens, self._settings.max_turn_tokens)
        self._warned = False

    def collect(
        self, tasks: Sequence[Task], size: int, sampling: Sampling, seed: Seed, watch: Stopwatch
    ) -> list[Group]:
        """`size` scored episodes of each task."""
        with watch("sample"):
            if player := self._inputs.player:
                episodes = self._play(player, tasks, size, sampling, seed)
            else:
                episodes = self._complete(tasks, size, sampling, seed)
        with watch("reward"):
            scores = hosts.divided(self._score, _grouped(tasks, episodes))
        return _grouped(tasks, list(map(_with_score, episodes, scores)))

    def _sample(self, requests: Sequence[Request], sampling: Sampling) -> list[Sample]:
        """The grammar joins here, because it cannot travel between processes."""
        return self._engine.sample([dataclasses.replace(r, grammar=self._inputs.grammar) for r in requests], sampling)

    def _complete(self, tasks: Sequence[Task], size: int, sampling: Sampling, seed: Seed) -> list[Episode]:
        prompts, budget = self._inputs.prompts, self._limits.budget
        requests = [
            Request(prompt, budget, (*seed, i, j), i)
            for i, prompt in enumerate(map(prompts.encode, tasks))
            for j in range(size)
        ]
        version = self._engine.policy_version
        return [
            Episode(
                (Trajectory.single_turn(request.prompt, sample.tokens, sample.logprobs, sample.stop_reason, version),),
                prompts.decode(sample.text_tokens),
            )
            for request, sample in zip(requests, self._sample(requests, sampling), strict=True)
        ]

    def _play(self, player: Player, tasks: Sequence[Task], size: int, sampling: Sampling, seed: Seed) -> list[Episode]:
        settings, episodes = self._settings, []
        for wave, some in enumerate(itertools.batched(tasks, max(settings.max_concurrent // size, 1))):
            # The user's code need not be deterministic, so one process plays and the others only help it sample.
            episodes += hosts.led(
                lambda sample, some=some, wave=wave: self._play_wave(player, some, size, (*seed, wave), sample),  # type: ignore[misc]
                lambda requests: self._sample(requests, sampling),
            )
        failed = [(tasks[i // size].id, episode.error) for i, episode in enumerate(episodes) if episode.error]
        if len(failed) > settings.max_failed_fraction * len(episodes):
            raise RunError(
                f"{len(failed)} of {len(episodes)} episodes failed, more than episode.max_failed_fraction "
                f"({settings.max_failed_fraction:g}). The first was of task {failed[0][0]!r}: {failed[0][1]}"
            )
        self._warn_of_long_openings(episodes)
        return episodes

    def _warn_of_long_openings(self, episodes: Sequence[Episode]) -> None:
        limit = self._inputs.config.rollout.max_prompt_tokens
        longest = max((int(e.trajectories[0].sampled.argmax()) for e in episodes if e.trajectories), default=0)
        if longest > limit and not self._warned:
            self._warned = True
            terminal.warn(
                f"An episode's first prompt has {longest} tokens, more than rollout.max_prompt_tokens ({limit}). "
                "The excess comes out of its replies' budget, so raise that limit."
            )

    def _play_wave(
        self, player: Player, tasks: Sequence[Task], size: int, seed: Seed, sample: hosts.Shared
    ) -> list[Episode]:
        def sample_turn(calls: dict[int, tuple[list[int], int]], turn: int) -> list[Sample]:
            # Whole groups share their prompt's KV. Chance repeats do not, or each round would have a new shape.
            whole = len(calls) == len(tasks) * size and all(calls[i][0] == calls[i - i % size][0] for i in calls)
            return sample(
                [
                    Request(prompt, limit, (*seed, i, turn), i // size if whole else i)
                    for i, (prompt, limit) in calls.items()
                ]
            )

        repeated = [task for task in tasks for _ in range(size)]
        seats = play_all(player, repeated, self._inputs.prompts, self._limits, self._settings.timeout, sample_turn)
        return [self._episode(seat) for seat in seats]

    def _episode(self, seat: Seat) -> Episode:
        transcript, messages, outcome = seat.session.transcript, tuple(seat.session.messages), seat.outcome
        played = Episode(
            transcript.trajectories(self._engine.policy_version),
            messages[-1]["content"] if messages else "",
            messages=messages,
        )
        if outcome is None or not transcript.turns:
            unfit = "its first prompt is longer than the token limits allow"
            return dataclasses.replace(played, error=seat.error or (unfit if transcript.exhausted else _NO_CALL))
        if outcome.reward is None and not self._inputs.config.rewards:
            return dataclasses.replace(played, error="it returned no number, and the config lists no rewards")
        return dataclasses.replace(
            played,
            completion=played.completion if outcome.result is None else outcome.result,
            reward=outcome.reward,
            reward_parts={} if outcome.reward is None else {"environment": outcome.reward},
            counts={"episodes/turns": len(transcript.turns), **outcome.counts},
        )

    def _score(self, groups: Sequence[Group]) -> list[Score | None]:
        def with_messages(task: Task, episode: Episode) -> Task:
            columns = {"conversation": list(episode.messages)} if episode.messages else {}
            return dataclasses.replace(task, columns=task.columns | columns)

        pairs = [(group.task, episode) for group in groups for episode in group.episodes]
        sound = [(with_messages(task, episode), episode.completion) for task, episode in pairs if not episode.error]
        scores = iter(self._inputs.rewards.score([task for task, _ in sound], [text for _, text in sound]))
        return [None if episode.error else next(scores) for _, episode in pairs]


_NO_CALL = "it never called the model"


def _grouped(tasks: Sequence[Task], episodes: Sequence[Episode]) -> list[Group]:
    return list(map(Group, tasks, itertools.batched(episodes, len(episodes) // len(tasks))))


def _with_score(episode: Episode, score: Score | None) -> Episode:
    if score is None:
        return episode
    terms = [term for term in (episode.reward, score.total) if term is not None]
    parts = {**episode.reward_parts, **score.parts}
    return dataclasses.replace(episode, reward=sum(terms) if terms else None, reward_parts=parts)
