"""The reward stage of a step: from groups of episodes to the same groups with their rewards."""

import contextlib
import dataclasses
from collections.abc import Mapping, Sequence

import numpy as np

from tpu_grpo.records import Episode, Group, StopReason, Task
from tpu_grpo.rewards.builtin import STARTS_IN_THINKING
from tpu_grpo.rewards.calling import RewardCaller, Score
from tpu_grpo.rewards.styles import Completion
from tpu_grpo.system import hosts
from tpu_grpo.tasks.rows import prefill
from tpu_grpo.tasks.thinking import leaves_thinking_open


def score_groups(
    rewards: RewardCaller, groups: Sequence[Group], meanwhile: contextlib.AbstractContextManager[None] | None = None
) -> list[Group]:
    """Adds the reward functions' total to what each episode earned in play. Each host scores a share of the groups.

    `meanwhile` surrounds the calls of the functions, in which the hosts do not talk to one another.
    """

    def score_share(share: Sequence[Group]) -> list[Score]:
        with meanwhile or contextlib.nullcontext():
            return _scores(rewards, share)

    scores = iter(hosts.divided(score_share, groups))
    scored = []
    for group in groups:
        episodes = [episode if episode.error else _with_score(episode, next(scores)) for episode in group.episodes]
        scored.append(Group(group.task, _with_stand_ins(episodes, rewards.neutral_weights)))
    return scored


def count_retries(rewards: RewardCaller) -> int:
    """The calls that all hosts have repeated since the last count."""
    return sum(hosts.gather(rewards.take_retries()))


def _scores(rewards: RewardCaller, groups: Sequence[Group]) -> list[Score]:
    """One for each episode that did not fail."""
    sound = [(group.task, episode) for group in groups for episode in group.episodes if not episode.error]
    return rewards.score([_completion(task, episode) for task, episode in sound])


def _completion(task: Task, episode: Episode) -> Completion:
    sampled = [each.tokens[each.sampled] for each in episode.trajectories]
    ids = np.concatenate(sampled) if sampled else ()
    stop_reason: StopReason = "length" if episode.truncated else "stop"
    return Completion(_with_episode_columns(task, episode), episode.completion, ids, stop_reason, episode.messages)


def _with_episode_columns(task: Task, episode: Episode) -> Task:
    columns = dict(task.columns)
    if episode.messages:
        columns["conversation"] = list(episode.messages)
    if episode.starts_in_thinking or leaves_thinking_open(prefill(task) or ""):
        columns[STARTS_IN_THINKING] = True
    return dataclasses.replace(task, columns=columns)


def _with_score(episode: Episode, score: Score) -> Episode:
    terms = [term for term in (episode.reward, score.total) if term is not None]
    parts = {**episode.reward_parts, **score.parts}
    return dataclasses.replace(episode, reward=sum(terms) if terms else None, reward_parts=parts)


def _with_stand_ins(group: Sequence[Episode], weights: Mapping[str, float]) -> tuple[Episode, ...]:
    means = {}
    for name, weight in weights.items():
        scores = [score for episode in group if (score := episode.reward_parts.get(name)) is not None]
        if scores:
            means[name] = weight * float(np.mean(scores))
    missing = [{name: means[name] for name in means if each.reward_parts.get(name) is None} for each in group]
    return tuple(dataclasses.replace(each, stand_ins=found) for each, found in zip(group, missing, strict=True))
