"""Which step is the best, from evaluations that are written here."""

import dataclasses

import pytest

from tpu_grpo.runs.evaluations.best import Standings
from tpu_grpo.runs.evaluations.statistics import Evaluation

EVERY = range(1, 100)


def evaluation(step, rewards, name="", settings="s", partial=False, label="r"):
    rewards = rewards if isinstance(rewards, list) else [rewards]
    tasks = [{"id": str(i), "reward": [x], "rewards": {label: x}} for i, x in enumerate(rewards)]
    return Evaluation(step, settings, 1.0, tasks, set=name, partial=partial)


def one_set(*scores, **options):
    return [evaluation(step, score, **options) for step, score in enumerate(scores)]


TWO_SETS = [
    *one_set([0] * 9, [1] * 9, [0.6] * 9, [0.5] * 9, name="large"),
    *one_set(0, 0, 0.8, 0.85, name="small", label="other"),
]


@pytest.mark.parametrize(
    ("measure", "step", "score"),
    [
        ("reward", 2, 0.7),  # by tasks, step 1 would win
        ("small/reward", 3, 0.85),
        ("pass@1", 1, 0.5),
        ("rewards/other", 3, 0.85),
        ("large/rewards/r", 1, 1),
    ],
)
def test_the_best_goes_by_the_mean_over_the_sets_or_by_a_named_measure(measure, step, score):
    standings = Standings(measure, TWO_SETS)
    best = standings.best(EVERY)
    assert (best.step, best.scores[step]) == (step, pytest.approx(score))
    assert "As the best of 3 evaluations, that score is optimistic" in str(best)
    assert standings.since_best({"large": "s", "small": "s"}) == 3 - step


def test_a_tie_and_rounding_are_no_new_best():
    standings = Standings("reward", one_set(0, 0.3, 0.3, 0.1 + 0.2))
    assert (standings.winners(EVERY), standings.since_best({"": "s"})) == ({1}, 2)


def test_it_says_when_the_base_model_or_a_lost_checkpoint_did_better():
    standings = Standings("reward", one_set(0.9, 0.2, 0.5, 0.1))
    assert (standings.best(EVERY).step, standings.since_best({"": "s"})) == (2, 3)
    assert "The base model did no worse, with 0.900" in str(standings.best(EVERY))
    best = Standings("reward", one_set(0, 0.9, 0.5, 0.1)).best([2, 3])
    assert best.step == 2 and "Step 1, whose checkpoint was not kept, did no worse" in str(best)
    assert standings.best([7]) is None


def test_a_set_whose_samples_all_fail_does_not_drop_out_of_the_mean():
    standings = Standings("reward", [*one_set(0, 0.5, 0.9, name="a"), *one_set(0, 0.1, None, name="b")])
    assert (standings.best(EVERY).step, standings.since_best({"a": "s", "b": "s"})) == (1, 1)


def test_a_step_at_which_a_set_was_not_due_has_no_mean():
    lines = [*one_set(0, 0.2, name="often"), *one_set(0, 0.2, name="rare"), evaluation(2, 1, "often", partial=True)]
    digests = {"often": "s", "rare": "s"}
    assert (Standings("reward", lines).winners(EVERY), Standings("reward", lines).since_best(digests)) == ({1}, 0)
    assert Standings("often/reward", lines).winners(EVERY) == {2}


def test_new_settings_start_a_new_contest_and_spare_the_earlier_best():
    standings = Standings("reward", one_set(0, 0.9, 0.1, 0.1))
    assert (standings.since_best({"": "s"}), standings.since_best({"": "new"})) == (2, 0)
    standings.add([evaluation(4, 0.3, settings="new"), evaluation(5, 0.2, settings="new")])
    assert (standings.best(EVERY).step, standings.winners(EVERY)) == (4, {1, 4})
    assert "changed, the best was step 1, with 0.900" in str(standings.best(EVERY))


def test_an_earlier_releases_evaluations_compete_once_its_baseline_is_confirmed():
    later = dataclasses.replace(evaluation(2, 0.5, settings="new"), confirms="s")
    assert Standings("reward", [*one_set(0, 0.9), later]).best(EVERY).step == 1
