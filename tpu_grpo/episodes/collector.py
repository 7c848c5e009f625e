"""From tasks to groups of episodes: one completion each, or conversations that a player drives."""

import contextlib
import dataclasses
from collections.abc import Iterator, Sequence

from tpu_grpo.config.schema import Episodes, Rollout
from tpu_grpo.episodes.driver import Driver
from tpu_grpo.episodes.group_streams import CompletedGroups, GroupStream, PlayedGroups
from tpu_grpo.episodes.live import Call, LiveEpisode
from tpu_grpo.episodes.session import Player
from tpu_grpo.episodes.stop_strings import StopStrings
from tpu_grpo.episodes.transcript import Limits
from tpu_grpo.errors import RunError
from tpu_grpo.records import ENVIRONMENT, Episode, Group, Trajectory
from tpu_grpo.rollout.grammar import Grammar
from tpu_grpo.rollout.requests import CanEnd, Request, Sample, Sampling
from tpu_grpo.rollout.stream import Demand, Engine
from tpu_grpo.system import terminal
from tpu_grpo.tasks.prompts import PromptBuilder
from tpu_grpo.tasks.stream import ReadyTask

type Seed = tuple[int, ...]


class Collector:
    """Samples episodes from an engine. Without reward functions, a player must give each episode its reward.

    `seeds_by_wave` is for a run that an earlier release started, whose seeds depend on `episode.max_concurrent`.
    """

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
        seeds_by_wave: bool = False,
    ) -> None:
        self._engine, self._prompts, self._settings = engine, prompts, settings
        self._player, self._grammar, self._has_reward_functions = player, grammar, has_reward_functions
        self._limits = Limits(
            rollout.max_completion_tokens, rollout.total_tokens, settings.max_turn_tokens, rollout.stop
        )
        self._max_prompt_tokens = rollout.max_prompt_tokens
        self._seeds_by_wave, self._warned = seeds_by_wave, False

    def collect(self, tasks: Sequence[ReadyTask], size: int, sampling: Sampling, seed: Seed) -> list[Group]:
        """A group of `size` episodes for each task. Neither the reward functions nor `check` has seen them yet."""
        with self.stream(len(tasks), size, sampling, seed) as stream:
            stream.add(tasks)
            return stream.drain()

    def stream(
        self, most: int, size: int, sampling: Sampling, seed: Seed
    ) -> contextlib.AbstractContextManager[GroupStream]:
        """A stream for up to `most` groups of `size` episodes. What is unfinished when the block ends is dropped."""
        if self._player:
            return self._played(self._player, most, size, sampling, seed)
        return self._completed(most, size, sampling, seed)

    def check(self, groups: Sequence[Group], total: int | None = None) -> None:
        """Stops the run if too many episodes failed, and warns once of a first prompt that is too long.

        The share is of `total` episodes, where the groups are only some of them.
        """
        if not self._player:
            return
        episodes = [episode for group in groups for episode in group.episodes]
        failed = [(group.task.id, episode.error) for group in groups for episode in group.episodes if episode.error]
        limit, total = self._settings.max_failed_fraction, total or len(episodes)
        if len(failed) > limit * total:
            raise RunError(
                f"{len(failed)} of {total} episodes failed, more than episode.max_failed_fraction "
                f"({limit:g}). The first was of task {failed[0][0]!r}: {failed[0][1]}"
            )
        self._warn_of_long_openings(episodes)

    @contextlib.contextmanager
    def _completed(self, most: int, size: int, sampling: Sampling, seed: Seed) -> Iterator[GroupStream]:
        def to_request(episode: int, task: ReadyTask) -> Request:
            group, member = divmod(episode, size)
            can_end = self._can_end(self._limits.stop)
            return Request(task.prompt, self._limits.budget, (*seed, group, member), group, self._grammar, can_end)

        with self._engine.stream(sampling, Demand(most, size)) as samples:
            yield CompletedGroups(samples, size, to_request, self._completion)

    @contextlib.contextmanager
    def _played(self, player: Player, most: int, size: int, sampling: Sampling, seed: Seed) -> Iterator[GroupStream]:
        settings = self._settings
        groups_at_once = max(settings.max_concurrent // size, 1)
        wave = groups_at_once * size
        capacity = min(wave, settings.max_concurrent)

        def to_request(call: Call) -> Request:
            place = divmod(call.episode, wave) if self._seeds_by_wave else (0, call.episode)
            words = (*seed, *place, call.turn)
            return Request(call.prompt, call.max_tokens, words, call.episode, self._grammar, self._can_end(call.stop))

        demand = Demand(min(most, groups_at_once), size, conversations=True, timed=not settings.lockstep)
        driver = Driver(
            player, self._prompts, self._limits, settings.timeout, capacity=capacity, lockstep=settings.lockstep
        )
        with driver, self._engine.stream(sampling, demand) as samples:
            yield PlayedGroups(samples, size, to_request, self._episode, driver)

    def _can_end(self, stop: tuple[str, ...]) -> CanEnd | None:
        return StopStrings(stop, self._prompts.decode).reached if stop else None

    def _completion(self, task: ReadyTask, sample: Sample) -> Episode:
        sample = StopStrings(self._limits.stop, self._prompts.decode).cut(sample)
        version = self._engine.policy_version
        trajectory = Trajectory.single_turn(task.prompt, sample.tokens, sample.logprobs, sample.stop_reason, version)
        completion = self._prompts.decode(sample.text_tokens)
        return Episode((trajectory,), completion, starts_in_thinking=self._prompts.opens_thinking(task.prompt))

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
            starts_in_thinking=is_last_reply and live.session.starts_in_thinking,
            reward=outcome.reward,
            reward_parts={} if outcome.reward is None else {ENVIRONMENT: outcome.reward},
            counts={"episodes/turns": len(transcript.turns), **outcome.counts},
            measures=outcome.measures,
        )
