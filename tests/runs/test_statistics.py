import dataclasses
import re

import numpy as np
import pytest
from scipy import stats

from tpu_grpo.runs.evaluations.statistics import Evaluation
from tpu_grpo.runs.evaluations.verdicts import verdict, verdict_between


def evaluation(step, rewards, settings="same"):
    tasks = [{"id": str(i), "reward": row, "rewards": {"f": row[0]}} for i, row in enumerate(rewards)]
    return Evaluation(step, settings, 1.0, tasks)


def right(step, indices):
    return evaluation(step, [[float(i in indices)] for i in range(100)])


@pytest.mark.parametrize("after", [range(49), range(4, 53), range(20, 69), range(51, 100)])
def test_53_then_49_of_100_is_no_measurable_change(after):
    before = right(0, range(53))
    assert verdict(before, right(9, after)).startswith("Verdict: no measurable change")
    interval = stats.binomtest(53, 100).proportion_ci(method="wilson")
    assert before.estimates()["pass@1"] == pytest.approx((0.53, *interval))


def test_a_real_change_is_named_with_a_paired_interval():
    interval = stats.ttest_rel([float(i < 70) for i in range(100)], [float(i < 53) for i in range(100)])
    text = verdict(right(0, range(53)), right(9, range(70)))
    assert text.startswith("Verdict: improved")
    assert "[{:.3f}, {:.3f}]".format(*interval.confidence_interval()) in text
    assert verdict(right(0, range(70)), right(9, range(53))).startswith("Verdict: got worse")


def test_pass_at_k_and_unscored_samples():
    estimates = evaluation(0, [[1, 0, 0, 0], [0, 0, None, 0]]).estimates()
    assert (estimates["pass@1"].mean, estimates["pass@4"].mean, estimates["rewards/f"].mean) == (0.125, 0.5, 0.5)


def test_evaluations_with_other_settings_are_not_compared():
    assert verdict(evaluation(0, [[0]]), evaluation(1, [[1]], "other")).startswith("No verdict")


def with_parts(step, parts, weights):
    """`parts` has each reward's value for each task's one sample."""
    rows = [dict(zip(parts, values, strict=True)) for values in zip(*parts.values(), strict=True)]
    totals = [sum(weights[name] * value for name, value in row.items() if value is not None) for row in rows]
    tasks = [{"id": str(i), "reward": [totals[i]], "rewards": row} for i, row in enumerate(rows)]
    return Evaluation(step, "same", 1.0, tasks, weights=weights)


def test_samples_that_drop_out_give_no_verdict_and_lower_the_figures():
    before, after = evaluation(0, [[1, 1, 0, 0]] * 50), evaluation(9, [[1, None, None, None]] * 50)
    for text in (verdict(before, after), verdict(after, before)):
        assert text.startswith("Verdict: no measurable change")
    assert "0 samples were unscored at step 0 and 150 at step 9" in verdict(before, after)
    assert {name: each.mean for name, each in after.estimates().items() if name != "pass@4"} == dict.fromkeys(
        ("reward", "rewards/f", "pass@1"), 0.25
    )
    assert after.describe().split()[-5:] == ["unscored", "samples", "150", "of", "200"]


def test_a_real_change_is_still_found_beside_a_few_failures_and_rows_with_no_answer():
    before = evaluation(0, [[1, 0, 0, None]] * 20 + [[1, 0, 0, 0]] * 80 + [[None] * 4] * 100)
    after = evaluation(9, [[1, 1, 1, 0]] * 80 + [[1, 1, 0, None]] * 20 + [[None] * 4] * 100)
    assert verdict(before, after).startswith("Verdict: improved")
    assert verdict(after, before).startswith("Verdict: got worse")


def test_an_unscored_sample_is_no_better_than_the_worst_of_negative_rewards():
    assert evaluation(0, [[-1, None], [-3, -3]]).estimates()["reward"].mean == -2.5


@pytest.mark.parametrize(
    ("fails_before", "fails_after"),
    [((0, 0), (0, 0)), ((0, 0), (0.3, 0)), ((0, 0), (0, 0.3)), ((0.2, 0), (0, 0.2)), ((0.02, 0), (0.02, 0))],
    ids=["none", "wrong ones after", "right ones after", "both ways", "a few alike"],
)
def test_with_no_true_change_at_most_7_percent_of_verdicts_claim_one(fails_before, fails_after):
    """Each pair has the chance that a wrong sample fails, and that a right one does."""
    random, claims, trials = np.random.default_rng(0), 0, 300

    def sampled(step, rates, fails):
        right = random.random((len(rates), 4)) < rates[:, None]
        failed = random.random(right.shape) < np.array(fails)[right.astype(int)]
        totals = np.where(failed, None, right.astype(float)).tolist()
        return Evaluation(
            step, "same", 1.0, [{"id": str(i), "reward": row, "rewards": {}} for i, row in enumerate(totals)]
        )

    for _ in range(trials):
        rates = random.beta(2, 2, 64)
        claims += "no measurable" not in verdict(sampled(0, rates, fails_before), sampled(9, rates, fails_after))
    assert claims <= 0.07 * trials


def test_a_total_that_rises_while_one_reward_falls_is_mixed_and_names_it():
    weights = {"correct": 1.0, "brevity": 1.5, "rudeness": -1.0}
    before = with_parts(0, {"correct": [1] * 62 + [0] * 38, "brevity": [0.1] * 100, "rudeness": [1] * 100}, weights)
    after = with_parts(9, {"correct": [1] * 7 + [0] * 93, "brevity": [1] * 100, "rudeness": [0] * 100}, weights)
    assert verdict(before, after).startswith(
        "Verdict: mixed. The reward 'correct' got worse, from 0.620 to 0.070. Held"
    )
    assert "b is better only in total than a. The reward 'correct' got" in verdict_between("a", before, "b", after)
    assert re.findall(r"'(\w+)' got worse", verdict(after, before)) == ["brevity", "rudeness"]


def test_a_judge_that_was_down_for_one_evaluation_decides_nothing():
    weights = {"judge": 1.0, "format": 0.2}
    down = with_parts(0, {"judge": [None] * 40 + [1] * 10, "format": [1] * 50}, weights)
    up = with_parts(9, {"judge": [1] * 50, "format": [1] * 50}, weights)
    assert verdict(down, up).startswith("Verdict: no measurable change")


def test_failures_do_not_hide_a_reward_that_fell_under_a_rising_total():
    weights = {"correct": 1.0, "brevity": 3.0}
    before = with_parts(0, {"correct": [1] * 62 + [0] * 38, "brevity": [0] * 100}, weights)
    after = with_parts(9, {"correct": [1] * 35 + [0] * 65, "brevity": [1] * 100}, weights)
    for task in after.tasks[45:75]:
        task |= {"reward": [None], "rewards": {}}
    assert verdict(before, after).startswith("Verdict: mixed. The reward 'correct' may have got worse, from 0.620")


def test_evaluations_that_recorded_no_weights_take_the_configs():
    weights = {"correct": 1.0, "toxicity": -1.0}
    before, after = (
        dataclasses.replace(with_parts(step, {"correct": [1] * 20, "toxicity": [1 - step] * 20}, weights), weights=None)
        for step in (0, 1)
    )
    assert verdict(before, after, weights).startswith("Verdict: improved")
    assert "'toxicity' got worse" in verdict(after, before, weights)
