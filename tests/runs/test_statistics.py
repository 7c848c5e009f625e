import pytest
from scipy import stats

from tpu_grpo.runs.statistics import Evaluation
from tpu_grpo.runs.verdicts import verdict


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
