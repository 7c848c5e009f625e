"""Runs that end in a usable model: LoRA, export and evaluation."""

import json
import shutil

import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from safetensors.numpy import load_file

from tests import support
from tpu_grpo import cli, completion_logprobs
from tpu_grpo.config.loading import load_config
from tpu_grpo.models.decoder import flatten
from tpu_grpo.runs.checkpoints import restore_weights
from tpu_grpo.runs.folder import RunFolder
from tpu_grpo.trainer.assembly import base_weights, build_parts
from tpu_grpo.trainer.inputs.loading import load_inputs

PROMPTS, COMPLETIONS = [[5, 6, 7], [9]], [[8, 9, 10, 2], [11, 12]]


def trained(tmp_path, model, *more):
    (tmp_path / "spread.py").write_text("def f(completions): return [sum(map(ord, text)) for text in completions]")
    settings = f"model.name={model} rewards={tmp_path}/spread.py:f run.dir={tmp_path}/run data.system_prompt=S"
    settings += " train.steps=3 train.prompts_per_step=2 train.warmup_steps=0 train.learning_rate=0.01 mesh.tp=2"
    assert cli.main(["train", *settings.split(), *more]) == 0
    return tmp_path / "run"


@pytest.fixture(scope="module")
def lora_run(tmp_path_factory, checkpoint):
    settings = ["model.lora.rank=4", "rl.kl_weight=0.01", "eval.holdout=6", "model.remat=true"]
    return trained(tmp_path_factory.mktemp("lora"), checkpoint("qwen3"), *settings)


def test_lora_trains_adapters_alone_and_the_sampler_follows(lora_run):
    metrics = support.records(lora_run / "metrics.jsonl")
    assert metrics[0]["kl"] < 1e-9 < 0.01 < metrics[-1]["kl"]
    assert max(line["logprob_gap/max"] for line in metrics) < 1e-3
    saved = [key for key in support.saved_arrays(lora_run, 3) if key.startswith("params/")]
    assert saved
    assert all("_lora_" in key for key in saved)


def test_the_frozen_base_is_the_reference(lora_run):
    trainer = build_parts(load_inputs(RunFolder(str(lora_run)).config()))
    weights = flatten(trainer.model)
    assert trainer.updater._reference.keys() == {path for path in weights if "_lora_" not in path}
    assert all(x is weights[path] for path, x in trainer.updater._reference.items())


def test_eval_repeats_the_runs_own_verdict(lora_run, capsys):
    assert cli.main(["eval", str(lora_run)]) == 0
    output = capsys.readouterr().out
    assert all(word in output for word in ("step 0 on 6 tasks", "step 3 on 6 tasks", "rewards/f", "pass@1", "pass@4"))
    assert output.splitlines()[-1].startswith("Verdict:")
    assert output.splitlines()[-1] in (lora_run / "report.html").read_text()


def test_an_export_records_its_system_prompt_and_replaces_nothing(lora_run, tmp_path, capsys, checkpoint):
    out = tmp_path / "model"
    (tmp_path / "disk").mkdir()
    out.symlink_to(tmp_path / "disk")
    assert cli.main(["export", str(lora_run), str(out), "data.system_prompt=not what it was trained under"]) == 0
    assert load_file(out / "model.safetensors").keys() == load_file(checkpoint("qwen3") / "model.safetensors").keys()
    assert json.loads((out / "tpu_grpo.json").read_text())["system_prompt"] == "S"
    assert cli.main(["export", str(lora_run), str(out)]) == 2
    assert "is not an empty folder" in capsys.readouterr().err
    assert cli.main(["export", str(lora_run), str(tmp_path / "other"), "--step", "1"]) == 2
    assert "Saved steps: 3" in capsys.readouterr().err
    load_inputs(load_config(None, [f"model.name={out}", "data.system_prompt=S"]))
    assert not capsys.readouterr().err
    load_inputs(load_config(None, [f"model.name={out}", "data.system_prompt=T"]))
    assert "trained under the system prompt 'S'" in capsys.readouterr().err
    load_inputs(load_config(None, [f"model.name={out}", "data.system_prompt=S", "data.chat_template=false"]))
    assert "trained with data.chat_template=true" in capsys.readouterr().err


def test_an_export_records_that_its_prompts_were_raw(lora_run, tmp_path, capsys):
    raw = RunFolder(str(shutil.copytree(lora_run, tmp_path / "run")))
    raw.record(raw.config(["data.chat_template=false"]))
    assert cli.main(["export", str(raw.path), str(tmp_path / "model")]) == 0
    words = [f"model.name={tmp_path}/model", "data.system_prompt=S"]
    load_inputs(load_config(None, [*words, "data.chat_template=false"]))
    assert not capsys.readouterr().err
    load_inputs(load_config(None, words))
    assert "trained with data.chat_template=false" in capsys.readouterr().err


@pytest.mark.full
@pytest.mark.parametrize(
    ("variant", "lora"), [("llama3", False), support.slow("qwen2", False), ("qwen2", True), support.slow("qwen3", True)]
)
def test_transformers_loads_an_export_and_matches_our_logprobs(tmp_path, checkpoint, variant, lora):
    folder = RunFolder(str(trained(tmp_path, checkpoint(variant), *["model.lora.rank=4"] * lora)))
    assert cli.main(["export", str(folder.path), str(tmp_path / "out")]) == 0
    trainer = build_parts(load_inputs(folder.config()))
    nnx.update(trainer.model, restore_weights(folder, None, trainer.updater.state[0], base_weights(trainer.model))[1])
    ours = completion_logprobs(trainer.model, PROMPTS, COMPLETIONS)
    np.testing.assert_allclose(support.torch_logprobs(tmp_path / "out", PROMPTS, COMPLETIONS), ours, atol=1e-3)
    assert np.abs(support.torch_logprobs(checkpoint(variant), PROMPTS, COMPLETIONS) - ours).max() > 0.1


@pytest.mark.parametrize("lora", [support.slow(False), True])
def test_a_bfloat16_export_says_how_much_of_the_change_it_loses(tmp_path, checkpoint, capsys, lora):
    settings = ["train.steps=1", "train.learning_rate=2e-4", *["model.lora.rank=4"] * lora]
    run = trained(tmp_path, checkpoint("qwen3"), *settings)
    assert cli.main(["export", str(run), str(tmp_path / "exact")]) == 0
    assert "Rounding" not in capsys.readouterr().out
    assert cli.main(["export", str(run), str(tmp_path / "rounded"), "--dtype", "bfloat16"]) == 0
    files = [load_file(folder / "model.safetensors") for folder in (checkpoint("qwen3"), tmp_path / "exact")]
    base, exact = (np.concatenate([file[name].ravel() for name in sorted(file)]) for file in files)
    lost = abs(exact - base)[exact.astype(jnp.bfloat16) == base.astype(jnp.bfloat16)].sum() / abs(exact - base).sum()
    assert 0.1 < lost < 0.9
    assert f"takes away {lost:.1%} of the learned change" in capsys.readouterr().out
