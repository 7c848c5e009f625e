"""How a step's groups are divided."""

import pytest

from tpu_grpo.update.minibatches import divide


def divided(*args):
    return [part.tolist() for part in divide(*args)]


@pytest.mark.parametrize(
    ("groups", "minibatches", "prompts_per_step", "sizes"),
    [
        (32, 4, 32, [8, 8, 8, 8]),
        (10, 4, 10, [3, 3, 2, 2]),
        (3, 3, 3, [1, 1, 1]),
        (24, 4, 32, [8, 8, 8]),
        (17, 4, 32, [6, 6, 5]),
        (1, 4, 32, [1]),
    ],
)
def test_each_group_is_in_one_minibatch_and_a_short_step_has_fewer(groups, minibatches, prompts_per_step, sizes):
    parts = divided(groups, minibatches, prompts_per_step, (0, 0, 1))
    assert [len(part) for part in parts] == sizes
    assert sorted(index for part in parts for index in part) == list(range(groups))


def test_one_minibatch_keeps_the_order():
    assert divided(8, 1, 8, (5, 0, 1)) == [list(range(8))]


def test_the_order_is_fixed_by_every_bit_of_the_seed():
    assert divided(10, 10, 10, (2**63, 0, 7)) == [[index] for index in (2, 5, 9, 8, 6, 0, 3, 1, 7, 4)]
    seeds = [(0, 0, 1), (0, 0, 2), (1, 0, 1), (2**32, 0, 1), (2**63, 0, 1)]
    assert len({str(divided(32, 4, 32, seed)) for seed in seeds}) == len(seeds)
