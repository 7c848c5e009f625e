"""Whole runs with `train.minibatches`."""

import json
from pathlib import Path

import numpy as np
import pytest

from tests import support
from tpu_grpo import cli
from tpu_grpo.runs.monitor import Monitor


@pytest.mark.full
@pytest.mark.parametrize(
    "more", ["rl.num_iterations=2 rl.kl_weight=0.01 model.lora.rank=2", "rollout.regex=[a-c]{1,6}"]
)
def test_a_run_keeps_the_gap_small_and_compiles_only_in_its_first_step(tmp_path, monkeypatch, more):
    (tmp_path / "reward.py").write_text("def f(completions): return [sum(map(ord, text)) for text in completions]")
    compiled, stepped = [], Monitor.stepped
    with support.compilations() as names:
        monkeypatch.setattr(Monitor, "stepped", lambda *args: (stepped(*args), compiled.append(len(names))))
        settings = (
            f"run.dir={tmp_path / 'run'} rewards={tmp_path}/reward.py:f train.steps=4 train.prompts_per_step=5 "
            f"train.minibatches=3 train.warmup_steps=0 train.learning_rate=0.01 mesh.tp=2 {more}"
        )
        assert cli.main(["train", "--verbose", *settings.split()]) == 0
    assert "jit(logprobs)" in names[: compiled[0]]
    assert names[compiled[0] : compiled[-1]] == []
    metrics = support.records(tmp_path / "run/metrics.jsonl")
    assert max(line["logprob_gap/max"] for line in metrics) < 1e-3
    assert metrics[0]["logprob_gap/tokens"] == metrics[0]["tokens/sampled"]
    assert metrics[0]["clip_fraction"] > 0
    counts = {int(x) for key, x in support.saved_arrays(tmp_path / "run", 4).items() if key.endswith("count")}
    assert counts == {4 * 3 * (2 if "num_iterations" in more else 1)}


def test_a_setting_of_the_ratio_is_not_idle_with_minibatches(capsys):
    assert cli.main(["check", "rl.clip_high=0.28"]) == 0
    assert "Set train.minibatches or rl.num_iterations" in capsys.readouterr().err
    assert cli.main(["check", "rl.clip_high=0.28", "train.minibatches=2"]) == 0
    assert "ratio" not in capsys.readouterr().err


def test_the_cap_of_dynamic_sampling_warns_without_it(capsys):
    assert cli.main(["check", "rl.max_draw_factor=3"]) == 0
    assert "without rl.dynamic_sampling" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("setting", "meant"),
    [
        ("train.steps_per_generation=4", "train.minibatches"),
        ("train.mini_batches=4", "train.minibatches"),
        ("algorithm.filter_groups.enable=true", "rl.dynamic_sampling"),
        ("algorithm.filter_groups.max_num_gen_batches=10", "rl.max_draw_factor"),
    ],
)
def test_another_trainers_key_suggests_ours(capsys, setting, meant):
    assert cli.main(["check", setting]) == 2
    assert f"Did you mean {meant}?" in capsys.readouterr().err


def test_the_report_charts_the_samplers_metrics_where_a_run_has_them(tmp_path):
    def figures(line):
        (tmp_path / "metrics.jsonl").write_text(json.dumps({"step": 1, "reward/mean": 0.5} | line) + "\n")
        assert cli.main(["report", str(tmp_path)]) == 0
        found = (tmp_path / "report.html").read_text().split("<figcaption>")
        return [text for text in found if text.startswith(("Groups discarded", "Iterations of", "Sampler occupancy"))]

    (tmp_path / "config.yaml").write_bytes((Path(__file__).parents[1] / "runs/format-1/run/config.yaml").read_bytes())
    assert figures({}) == figures({"groups/discarded": 0}) == []
    charted = figures({"groups/discarded": 3, "sampler/iterations": 71, "sampler/occupancy": 0.625})
    for text, legend in zip(charted, ("discarded 3", "iterations 71", "live 0.625"), strict=True):
        assert f"{legend}</span>" in text


@pytest.mark.slow
def test_the_toy_learns_as_much_an_optimiser_step_with_4_minibatches_as_with_1(tmp_path):
    def mean_reward(minibatches, seed):
        """Over the first 160 optimiser steps, in which the reward climbs from 0 to about 0.9."""
        folder = tmp_path / f"{minibatches}-{seed}"
        settings = (
            f"run.dir={folder} run.seed={seed} train.minibatches={minibatches} train.steps={160 // minibatches} "
            f"train.prompts_per_step={8 * minibatches}"
        )
        support.run("train", *settings.split(), XLA_FLAGS="")
        return np.mean([line["reward/mean"] for line in support.records(folder / "metrics.jsonl")])

    one, four = (np.mean([mean_reward(minibatches, seed) for seed in range(3)]) for minibatches in (1, 4))
    assert one > 0.4
    # Single seeds lie up to 0.09 from their mean. Learning half as much a step would cost about 0.25.
    assert four > one - 0.12
