"""Runs that end in a usable model: LoRA, export and evaluation."""

import functools
import json
import shutil

import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from safetensors.numpy import load_file, save_file

from tests import support, tiny
from tpu_grpo import InputError, cli, completion_logprobs, load_model
from tpu_grpo.config.loading import load_config
from tpu_grpo.models.decoder import flatten
from tpu_grpo.models.source import lasting_name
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


def trained_model(run):
    folder = RunFolder(str(run))
    trainer = build_parts(load_inputs(folder.config()))
    nnx.update(trainer.model, restore_weights(folder, None, trainer.updater.state[0], base_weights(trainer.model))[1])
    return trainer.model


def exported_adapters(run, out, *more):
    assert cli.main(["export", str(run), str(out), "--adapters", *more]) == 0
    return out


def peft_logprobs(out):
    """On the base that adapter_config.json names."""
    import torch
    from peft import PeftConfig, PeftModel
    from transformers import AutoModelForCausalLM

    named = PeftConfig.from_pretrained(str(out))
    base = AutoModelForCausalLM.from_pretrained(named.base_model_name_or_path, revision=named.revision, dtype="float32")
    # Once a test has imported vLLM, PEFT would choose the device "jax". AutoPeftModel cannot be told otherwise.
    model = PeftModel.from_pretrained(base, str(out), torch_device="cpu")
    result = np.zeros((len(PROMPTS), max(map(len, COMPLETIONS))), np.float32)
    for row, prompt, completion in zip(result, PROMPTS, COMPLETIONS, strict=True):
        with torch.no_grad():
            logits = model(torch.tensor([prompt + completion])).logits[0, len(prompt) - 1 : -1]
        row[: len(completion)] = logits.log_softmax(-1)[range(len(completion)), completion].numpy()
    return result


@pytest.fixture(scope="module")
def run_of(tmp_path_factory, checkpoint):
    """`run_of(variant, *settings)` is a run's folder and its logprobs of COMPLETIONS. Each trains only once."""

    @functools.cache
    def run_of(variant, *settings):
        run = trained(tmp_path_factory.mktemp("run"), checkpoint(variant), *settings)
        return run, completion_logprobs(trained_model(run), PROMPTS, COMPLETIONS)

    return run_of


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


def test_an_export_of_a_mix_records_each_sources_prompt(lora_run, tmp_path, capsys):
    mix = RunFolder(str(shutil.copytree(lora_run, tmp_path / "run")))
    mix.record(
        mix.config(["data.sources=[{name: a, path: a.csv}, {name: b, path: b.csv, weight: 2, system_prompt: B}]"])
    )
    assert cli.main(["export", str(mix.path), str(tmp_path / "model")]) == 0
    record = json.loads((tmp_path / "model/tpu_grpo.json").read_text())
    assert [each["system_prompt"] for each in (record, *record["sources"].values())] == ["B", "S", "B"]
    for prompt in "SBX":
        load_inputs(load_config(None, [f"model.name={tmp_path}/model", f"data.system_prompt={prompt}"]))
        assert ("trained under the system prompt" in capsys.readouterr().err) == (prompt == "X")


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
def test_transformers_loads_an_export_and_matches_our_logprobs(tmp_path, checkpoint, run_of, variant, lora):
    run, ours = run_of(variant, *["model.lora.rank=4"] * lora)
    assert cli.main(["export", str(run), str(tmp_path / "out")]) == 0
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


def test_adapters_added_to_their_base_are_the_merged_export(lora_run, tmp_path, checkpoint):
    out, whole = exported_adapters(lora_run, tmp_path / "adapters"), tmp_path / "whole"
    assert cli.main(["export", str(lora_run), str(whole)]) == 0
    settings = json.loads((out / "adapter_config.json").read_text())
    assert (settings["base_model_name_or_path"], settings["revision"]) == (str(checkpoint("qwen3")), None)
    adapters, base = load_file(out / "adapter_model.safetensors"), load_file(checkpoint("qwen3") / "model.safetensors")
    for name, weight in load_file(whole / "model.safetensors").items():
        if "_proj" in name:
            module = f"base_model.model.{name.removesuffix('.weight')}"
            change = adapters.pop(f"{module}.lora_B.weight") @ adapters.pop(f"{module}.lora_A.weight")
            assert abs(change).max() > 1e-3
            np.testing.assert_allclose(base[name] + change * settings["lora_alpha"] / settings["r"], weight, atol=1e-6)
    assert not adapters

    shared = {file.name for file in whole.iterdir()} - {"config.json", "model.safetensors"}
    assert shared >= {"tokenizer.json", "generation_config.json", "tpu_grpo.json"}
    assert {file.name for file in out.iterdir()} == shared | {"adapter_config.json", "adapter_model.safetensors"}
    assert all((out / name).read_bytes() == (whole / name).read_bytes() for name in shared)
    assert len({file.stat().st_mode for file in out.iterdir()}) == 1
    with pytest.raises(InputError, match=f"holds only adapters for '{checkpoint('qwen3')}'.* without --adapters"):
        load_model(out)


@pytest.fixture
def hub_model(tmp_path, monkeypatch):
    """owner/model in the Hub's cache. Its branch `early` has the weights of `lora_run`'s base, and `main` others."""
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    repository = tmp_path / "models--owner--model"
    (repository / "refs").mkdir(parents=True)
    (repository / "snapshots").mkdir()
    for branch, commit, seed in (("main", "a" * 40, 1), ("early", "b" * 40, 0)):
        tiny.write(repository / "snapshots" / commit, "qwen3", seed)
        (repository / "refs" / branch).write_text(commit)


def test_a_base_is_named_by_its_commit_or_its_absolute_path(hub_model, tmp_path, monkeypatch):
    assert lasting_name("owner/model") == ("owner/model", "a" * 40)
    assert lasting_name("owner/model@early") == ("owner/model", "b" * 40)
    monkeypatch.chdir(tmp_path)
    (tmp_path / "local@2").mkdir()
    assert lasting_name("local@2") == (str(tmp_path / "local@2"), None)


@pytest.mark.slow
def test_bfloat16_adapters_of_a_hub_model_name_the_commit_that_they_fit(lora_run, hub_model, tmp_path, capsys):
    out = tmp_path / "out"
    assert cli.main(["export", str(lora_run), str(out), "--adapters", "model.name=owner/model"]) == 2
    assert "weights are not those that" in capsys.readouterr().err
    assert not out.exists()
    exported_adapters(lora_run, out, "--dtype", "bfloat16", "model.name=owner/model", "model.revision=early")
    settings = json.loads((out / "adapter_config.json").read_text())
    assert (settings["base_model_name_or_path"], settings["revision"]) == ("owner/model", "b" * 40)
    assert {x.dtype.name for x in load_file(out / "adapter_model.safetensors").values()} == {"bfloat16"}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("stored", "computed"), [("bfloat16", "float32"), ("float32", "bfloat16"), ("float16", "bfloat16")]
)
def test_adapters_know_their_base_in_any_dtype_and_any_number_of_files(tmp_path, stored, computed):
    base = tiny.write(tmp_path / "base", "qwen3")
    tensors = {name: x.astype(stored) for name, x in load_file(base / "model.safetensors").items()}
    (base / "model.safetensors").unlink()
    for index in range(2):
        save_file(dict(list(tensors.items())[index::2]), base / f"model-{index}.safetensors")
    run = trained(tmp_path, base, "train.steps=1", "model.lora.rank=4", f"model.dtype={computed}")
    assert len(load_file(exported_adapters(run, tmp_path / "out") / "adapter_model.safetensors")) == 2 * 7 * 2


def test_a_run_without_lora_is_refused_before_its_model_is_read(tmp_path, capsys):
    RunFolder(str(tmp_path)).record(load_config(None, [f"model.name={tmp_path}/absent"]))
    assert cli.main(["export", str(tmp_path), str(tmp_path / "out"), "--adapters"]) == 2
    assert "trained without model.lora, so it has no adapters" in capsys.readouterr().err
    assert not (tmp_path / "out").exists()


ALL_TARGETS = ("model.lora.rank=4",)
SOME_TARGETS = ("model.lora.rank=3", "model.lora.alpha=7.5", "model.lora.targets=[k_proj,o_proj,up_proj]")
ONE_TARGET = ("model.lora.rank=1", "model.lora.targets=q_proj")


@pytest.mark.full
@pytest.mark.parametrize(
    ("variant", "settings"),
    [
        pytest.param("qwen2", ALL_TARGETS, id="qwen2-all"),
        pytest.param("llama3", SOME_TARGETS, id="llama3-some"),
        support.slow("llama", ALL_TARGETS, id="llama-all"),
        support.slow("qwen3", ALL_TARGETS, id="qwen3-all"),
        support.slow("qwen3-wide", ONE_TARGET, id="qwen3-one"),
    ],
)
@pytest.mark.filterwarnings("error:.*(missing adapter keys|Unexpected keyword arguments)")
def test_peft_loads_adapters_and_matches_our_logprobs(tmp_path, checkpoint, run_of, variant, settings):
    run, ours = run_of(variant, *settings)
    gap = np.abs(peft_logprobs(exported_adapters(run, tmp_path / "out")) - ours).max()
    base_gap = np.abs(support.torch_logprobs(checkpoint(variant), PROMPTS, COMPLETIONS) - ours).max()
    print(f"Largest differences from our logprobs: PEFT {gap:.1e}, the base alone {base_gap:.2f}")
    assert gap < 1e-3 < 0.1 < base_gap


@pytest.mark.full
def test_vllms_loader_reads_adapters_as_the_change_that_training_made(tmp_path, checkpoint, run_of):
    from tpu_grpo.rollout.vllm import install

    install.load()  # as the engine's tests do, which may share this process
    from vllm.config.lora import LoRAConfig
    from vllm.lora.lora_model import LoRAModel
    from vllm.lora.peft_helper import PEFTHelper

    run, _ = run_of("llama3", *SOME_TARGETS)
    out = str(exported_adapters(run, tmp_path / "out"))
    helper = PEFTHelper.from_local_dir(out, max_position_embeddings=None)
    helper.validate_legal(LoRAConfig())
    loaded = LoRAModel.from_local_checkpoint(out, {"k_proj", "o_proj", "up_proj"}, helper, device="cpu")
    changes = {f"{name}.weight": each.scaling * each.lora_b @ each.lora_a for name, each in loaded.loras.items()}
    assert cli.main(["export", str(run), str(tmp_path / "whole")]) == 0
    base, merged = (load_file(folder / "model.safetensors") for folder in (checkpoint("llama3"), tmp_path / "whole"))
    assert changes.keys() == {name for name in base if (base[name] != merged[name]).any()}
    for name, change in changes.items():
        np.testing.assert_allclose(base[name] + change.numpy(), merged[name], atol=1e-6)


@pytest.mark.full
@pytest.mark.slow
def test_the_toys_adapters_bring_a_base_that_outlasts_the_command(tmp_path):
    run = trained(tmp_path, "toy", "model.lora.rank=4")
    support.run("export", run, tmp_path / "out", "--adapters")
    settings = json.loads((tmp_path / "out/adapter_config.json").read_text())
    assert settings["base_model_name_or_path"] == str(tmp_path / "out/base")
    ours = completion_logprobs(trained_model(run), PROMPTS, COMPLETIONS)
    np.testing.assert_allclose(peft_logprobs(tmp_path / "out"), ours, atol=1e-3)
