import gc
import json

import jax
import numpy as np
import pytest
import yaml

from tests import support
from tpu_grpo import cli
from tpu_grpo.config.loading import load_config
from tpu_grpo.runs.monitor import Monitor
from tpu_grpo.tasks.prompts import PromptBuilder
from tpu_grpo.trainer.assembly import base_weights, build_parts
from tpu_grpo.trainer.inputs.loading import load_inputs


def test_the_quickstart_learns_and_leaves_a_run_folder(tmp_path):
    result = support.run("train", "train.steps=130", cwd=tmp_path, XLA_FLAGS=support.LONG_RUN)
    folder = tmp_path / "runs/quickstart"
    metrics = support.records(folder / "metrics.jsonl")
    rewards = [line["reward/mean"] for line in metrics]
    assert np.mean(rewards[:5]) < 0.2 < 0.8 < np.mean(rewards[-5:])
    assert [line["step"] for line in metrics] == list(range(1, 131))
    assert all(line["logprob_gap/max"] < 1e-3 and line["logprob_gap/tokens"] > 0 and "loss" in line for line in metrics)
    assert yaml.safe_load((folder / "config.yaml").read_text())["format_version"] == 1
    assert {path.name for path in (folder / "checkpoints").iterdir()} == {"100", "130"}
    assert len(support.records(folder / "samples.jsonl")) == 130 * 2 * 8
    assert "| a1=" in result.stdout
    assert "step 130/130  reward" in result.stdout
    assert "\x1b" not in result.stdout
    assert all(line.startswith("Warning: Step") for line in result.stderr.splitlines()), result.stderr


@pytest.mark.full
def test_nothing_compiles_after_step_2_while_lengths_vary(tmp_path, monkeypatch):
    rows = [{"prompt": "a" * n + "3=", "answer": "aaa"} for n in (1, 9, 30, 4, 17, 2, 25, 60)]
    (tmp_path / "tasks.json").write_text(json.dumps(rows))
    compiled, stepped = [], Monitor.stepped
    with support.compilations() as names:
        monkeypatch.setattr(Monitor, "stepped", lambda *args: (stepped(*args), compiled.append(len(names))))
        settings = (
            f"run.dir={tmp_path / 'run'} data.path={tmp_path / 'tasks.json'} train.steps=12 train.prompts_per_step=3 "
            "mesh.tp=2 rollout.max_prompt_tokens=40 rollout.max_completion_tokens=48 train.row_tokens=128 "
            "rl.num_iterations=2 rl.kl_weight=0.01"
        )
        assert cli.main(["train", "--verbose", *settings.split()]) == 0
    assert compiled[1] > 0
    assert names[compiled[1] : compiled[-1]] == []
    metrics = support.records(tmp_path / "run/metrics.jsonl")
    assert len({line["length/mean"] for line in metrics}) > 6
    assert len({line["tokens/computed"] for line in metrics}) > 1
    assert sum(line["prompts/too_long"] for line in metrics) >= 4
    assert "a" * 60 not in (tmp_path / "run/samples.jsonl").read_text()


def test_the_weights_are_copied_for_a_reference_only_under_a_kl_weight():
    def copies_of_the_weights(kl_weight):
        """Counted in the arrays that are alive, wherever they are kept."""
        inputs = load_inputs(load_config(None, [f"rl.kl_weight={kl_weight}"]))
        before = jax.live_arrays()
        parts = build_parts(inputs)
        gc.collect()
        known = set(map(id, before))
        head = np.asarray(base_weights(parts.model)["lm_head.w"])
        added = [x for x in jax.live_arrays() if id(x) not in known and x.shape == head.shape]
        return len({x.addressable_data(0).unsafe_buffer_pointer() for x in added if np.array_equal(x, head)})

    assert (copies_of_the_weights(0), copies_of_the_weights(0.01)) == (1, 2)


@pytest.mark.parametrize("config", ["quickstart", support.slow("self-verification")])
def test_a_step_tokenises_each_prompt_once(tmp_path, monkeypatch, config):
    counts, encoded = [], []
    encode, stepped = PromptBuilder.encode_text, Monitor.stepped
    monkeypatch.setattr(PromptBuilder, "encode_text", lambda self, text: encoded.append(text) or encode(self, text))
    monkeypatch.setattr(Monitor, "stepped", lambda *args: (stepped(*args), counts.append(len(encoded))))
    settings = "train.steps=2 train.prompts_per_step=8 run.logged_groups=8 rollout.max_prompt_tokens=128"
    settings += " rl.num_generations=2 eval.samples=4"
    assert cli.main(["train", config, f"run.dir={tmp_path}", *settings.split()]) == 0
    samples = [sample for sample in support.records(tmp_path / "samples.jsonl") if sample["step"] == 2]
    tasks = {task.id: task for task in load_inputs(load_config(config)).leading.tasks}
    rewritten = {sample["group"] for sample in samples if sample["prompt"] != tasks[sample["task_id"]].messages}
    assert bool(rewritten) == (config == "self-verification")
    assert counts[1] - counts[0] == 8 + len(rewritten)


def test_running_out_of_memory_is_one_message(tmp_path, capsys, monkeypatch):
    monkeypatch.setattr("tpu_grpo.GRPOTrainer._run", lambda *_: jax.numpy.zeros((2**25, 2**25)).block_until_ready())
    assert cli.main(["train", f"run.dir={tmp_path}"]) == 1
    assert "ran out of memory" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("setting", "message"),
    [
        ("data.path=absent.jsonl", "absent.jsonl"),
        ("data.task_ids=[99]", "99"),
        ("rollout.max_prompt_tokens=2", "Every prompt is longer"),
        ("rollout.max_completion_tokens=5000", "context holds 1024"),
        ("mesh.tp=3", "must equal the 8 devices"),
    ],
)
def test_wrong_input_is_one_message_and_status_2(tmp_path, capsys, setting, message):
    assert cli.main(["train", f"run.dir={tmp_path}", setting]) == 2
    error = capsys.readouterr().err
    assert message in error
    assert len(error.splitlines()) == 1
