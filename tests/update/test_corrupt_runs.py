"""Whole runs in which one sample in fifty is corrupt."""

import pytest

from tests import faults, support
from tpu_grpo import GRPOTrainer
from tpu_grpo.update.updater import Updater


def by_its_letters(completions):
    return [sum(map(ord, text)) % 97 + len(text) / 1000 for text in completions]


@pytest.mark.parametrize(
    ("dtype", "nats", "more"),
    [
        support.slow("float32", 0.4, {}),
        ("bfloat16", 0.4, {"rollout.regex": "[a-f]{6,7}"}),  # in fewer tokens, rounding could come to as much
        support.slow("bfloat16", 1.0, {"train.minibatches": 2}),
    ],
)
def test_none_of_them_is_trained_on_and_the_run_goes_on(tmp_path, monkeypatch, capsys, dtype, nats, more):
    spoilt, update, trained_on = faults.corrupt_samples(monkeypatch.setattr, nats=nats), Updater.update, set()

    def watched(updater, batch, before_apply, step):
        def applying():
            episodes = (episode for minibatch in batch.minibatches for episode in minibatch.episodes)
            trained_on.update(each.logprobs[each.sampled].tobytes() for (each,) in episodes)
            before_apply()

        return update(updater, batch, applying, step)

    monkeypatch.setattr(Updater, "update", watched)
    settings = {"model.dtype": dtype, "train.steps": 4, "run.dir": str(tmp_path)} | more
    GRPOTrainer("quickstart", overrides=settings, rewards=[by_its_letters]).train()
    metrics = support.records(tmp_path / "metrics.jsonl")
    assert len(spoilt) == 5 and len(trained_on) > 200
    assert trained_on.isdisjoint(spoilt)
    assert [line["samples/corrupt"] for line in metrics] == [1, 1, 1, 2]
    assert all(line["updated"] == 1 and line["logprob_gap/max"] > 0.9 * nats for line in metrics)
    assert capsys.readouterr().err.count("not trained on, as corrupt: sample") == 4
    assert "samples were corrupt" in (tmp_path / "report.html").read_text()
