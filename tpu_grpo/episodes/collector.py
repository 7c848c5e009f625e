"""From tasks to groups of episodes: one completion each, or conversations that a player drives."""

import dataclasses
import functools
import itertools
from collections.abc import Sequence

from tpu_grpo.config.schema import Episodes, Rollout
from tpu_grpo.episodes.driver import LiveEpisode, play_all
from tpu_grpo.episodes.session import Player
from tpu_grpo.episodes.transcript import Limits
from tpu_grpo.errors import RunError
from tpu_grpo.records import Episode, Group, Task, Trajectory
from tpu_grpo.rollout.grammar import Grammar
from tpu_grpo.rollout.requests import Engine, Request, Sample, Sampling
from tpu_grpo.system import hosts, terminal
from tpu_grpo.tasks.preparing import ReadyTask
from tpu_grpo.tasks.prompts import PromptBuilder

type Seed = tuple[int, ...]


class Collector:
    """Samples episodes from an engine. Without reward functions, a player must give each episode its reward."""

    def __init__(
        self,
        engine: Engine,
        prompts: PromptBuilder,
        rollout: Rollout,
        settings: Episodes,
        *,
        player: Player | None,
        grammar: Grammar | None,
        has_reward_functions: bool,
    ) -> None:
        self._engine, self._prompts, self._settings = engine, prompts, settings
        self._player, self._grammar, self._has_reward_functions = player, grammar, has_reward_functions
        self._limits = Limits(rollout.max_completion_tokens, rollout.total_tokens, settings.max_turn_tokens)
        self._max_prompt_tokens = rollout.max_prompt_tokens
        self._warned = False

    def collect(self, tasks: Sequence[ReadyTask], size: int, sampling: Sampling, seed: Seed) -> list[Group]:
        """A group of `size` episodes for each task. The reward functions have not seen them yet."""
        plain_tasks = [ready.task for ready in tasks]
        if self._player:
            episodes = self._play(self._player, plain_tasks, size, sampling, seed)
        else:
            episodes = self._complete(tasks, size, sampling, seed)
        return [Group(task, group) for task, group in zip(plain_tasks, itertools.batched(episodes, size), strict=True)]

    def _sample(self, requests: Sequence[Request], sampling: Sampling) -> list[Sample]:
        """The grammar joins here, because it cannot travel between processes."""
        constrained = [dataclasses.replace(request, grammar=self._grammar) for request in requests]
        return self._engine.sample(constrained, sampling)

    def _complete(self, tasks: Sequence[ReadyTask], size: int, sampling: Sampling, seed: Seed) -> list[Episode]:
        requests = [
            Request(ready.prompt, self._limits.budget, (*seed, group, member), group)
            for group, ready in enumerate(tasks)
            for member in range(size)
        ]
        thinking = [self._prompts.opens_thinking(ready.prompt) for ready in tasks]
        version, episodes = self._engine.policy_version, []
        for request, sample in zip(requests, self._sample(requests, sampling), strict=True):
            trajectory = Trajectory.single_turn(
                request.prompt, sample.tokens, sample.logprobs, sample.stop_reason, version
            )
            completion = self._prompts.decode(sample.text_tokens)
            episodes.append(Episode((trajectory,), completion, starts_in_thinking=thinking[request.group]))
        return episodes

    def _play(self, player: Player, tasks: Sequence[Task], size: int, sampling: Sampling, seed: Seed) -> list[Episode]:
        """In waves: as many whole groups at a time as `episode.max_concurrent` allows."""
        settings, episodes = self._settings, []
        groups_a_wave = max(settings.max_concurrent // size, 1)
        for wave, wave_tasks in enumerate(itertools.batched(tasks, groups_a_wave)):
            # The user's code need not be deterministic, so one host plays and the others only help it sample.
            play_wave = functools.partial(self._play_wave, player, wave_tasks, size, (*seed, wave))
            episodes += hosts.led(play_wave, functools.partial(self._sample, sampling=sampling))
        failed = [(tasks[i // size].id, episode.error) for i, episode in enumerate(episodes) if episode.error]
        if len(failed) > settings.max_failed_fraction * len(episodes):
            raise RunError(
                f"{len(failed)} of {len(episodes)} episodes failed, more than episode.max_failed_fraction "
                f"({settings.max_failed_fraction:g}). The first was of task {failed[0][0]!r}: {failed[0][1]}"
            )
        self._warn_of_long_openings(episodes)
        return episodes

    def _warn_of_long_openings(self, episodes: Sequence[Episode]) -> None:
        limit = self._max_prompt_tokens
        openings = [int(episode.trajectories[0].sampled.argmax()) for episode in episodes if episode.trajectories]
        longest = max(openings, default=0)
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
        finished = play_all(player, repeated, self._prompts, self._limits, self._settings.timeout, sample_turn)
        return [self._episode(live) for live in finished]

    def _episode(self, live: LiveEpisode) -> Episode:
        transcript, messages, outcome = live.session.transcript, tuple(live.session.messages), live.outcome
        played = Episode(
            transcript.trajectories(self._engine.policy_version),
            messages[-1]["content"] if messages else "",
            messages=messages,
        )
        if live.error:
            return dataclasses.replace(played, error=live.error)
        if not transcript.turns and transcript.exhausted:
            return dataclasses.replace(played, error="its first prompt is longer than the token limits allow")
        if outcome is None or not transcript.turns:
            return dataclasses.replace(played, error="it never called the model")
        if outcome.reward is None and not self._has_reward_functions:
            return dataclasses.replace(played, error="it returned no number, and the config lists no rewards")
        completion = played.completion if outcome.result is None else outcome.result
        is_last_reply = completion.strip() == played.completion.strip()  # and not what an agent made of it
        return dataclasses.replace(
            played,
            completion=completion,
            starts_in_thinking=is_last_reply and self._prompts.opens_thinking(transcript.turns[-1].added),
            reward=outcome.reward,
            reward_parts={} if outcome.reward is None else {"environment": outcome.reward},
            counts={"episodes/turns": len(transcript.turns), **outcome.counts},
        )
