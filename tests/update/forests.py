"""Random groups whose episodes repeat, extend and branch from one another."""

import numpy as np

from tpu_grpo.records import Episode, Group, Task, Trajectory

MAX_LENGTH = 48


def random_groups(seed, groups=4, size=4):
    random = np.random.default_rng(seed)

    def ids(low, high):
        return random.integers(0, 4, random.integers(low, high)).tolist()  # few ids, so that paths share

    def trajectory(prompt, stem):
        completion = [*stem[: random.integers(len(stem) + 1)], *ids(1, 14)][: MAX_LENGTH - len(prompt)]
        sampled = np.concatenate([np.zeros(len(prompt), bool), random.random(len(completion)) < 0.8])
        sampled[len(prompt)] = True
        tokens = np.array(prompt + completion, np.int32)
        reason = "length" if random.random() < 0.2 else "stop"
        return Trajectory(tokens, sampled, np.zeros(len(tokens), np.float32), reason)

    system, result = ids(0, 6), []
    for index in range(groups):
        prompt, stem, episodes = system + ids(1, 20), ids(0, 12), []
        for _ in range(size):
            branches = tuple(trajectory(prompt, stem) for _ in range(2 if random.random() < 0.3 else 1))
            if episodes and random.random() < 0.2:
                branches = episodes[-1].trajectories
            reward = 0.7  # one group has equal rewards
            if index != 1:
                reward = None if random.random() < 0.1 else float(random.normal())
            episodes.append(Episode(branches, reward=reward))
        result.append(Group(Task(str(index), []), tuple(episodes)))
    return result
