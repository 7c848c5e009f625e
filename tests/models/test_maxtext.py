"""With the real maxtext package. Importing it patches JAX, so what needs it runs in a process of its own."""

import importlib.util
from pathlib import Path

import numpy as np
import orbax.checkpoint as ocp
import pytest
import yaml
from safetensors.numpy import load_file

from tests import forked, support, tiny
from tpu_grpo import cli
from tpu_grpo.config import maxtext_flags
from tpu_grpo.config.loading import parse_config

SHAPE = {
    "base_emb_dim": 64,
    "base_num_query_heads": 4,
    "base_num_kv_heads": 2,
    "base_mlp_dim": 96,
    "base_num_decoder_layers": 2,
    "head_dim": 64,
    "vocab_size": tiny.VOCAB,
    "rope_max_timescale": 3000,
    "normalization_layer_epsilon": 1e-5,
}
REQUIRED = ["model_name=qwen3-0.6b", "tokenizer_path=Qwen/Qwen3-0.6B", "load_parameters_path=/models/qwen/0/items"]


def write_config(folder, tied):
    """For the small Qwen3 of the other tests, rewritten here in MaxText's checkpoint layout."""
    source = tiny.write(folder / "source", "qwen3-wide", tie_word_embeddings=tied)
    tensors = load_file(source / "model.safetensors")

    def stacked(name, *shape):
        layers = [tensors[f"model.layers.{i}.{name}.weight"].T for i in range(2)]
        return {"kernel" if shape else "scale": np.stack([x.reshape(shape or x.shape) for x in layers], axis=1)}

    attention = {name: stacked(f"self_attn.{name[0]}_proj", 64, -1, 64) for name in ("query", "key", "value")}
    attention |= {f"{name}_norm": stacked(f"self_attn.{name[0]}_norm") for name in ("query", "key")}
    layers = {
        "pre_self_attention_layer_norm": stacked("input_layernorm"),
        "post_self_attention_layer_norm": stacked("post_attention_layernorm"),
        "self_attention": attention | {"out": stacked("self_attn.o_proj", 4, 64, 64)},
        "mlp": {
            "wi_0": stacked("mlp.gate_proj", 64, 96),
            "wi_1": stacked("mlp.up_proj", 64, 96),
            "wo": stacked("mlp.down_proj", 96, 64),
        },
    }
    params = {
        "token_embedder": {"embedding": tensors["model.embed_tokens.weight"]},
        "decoder": {"decoder_norm": {"scale": tensors["model.norm.weight"]}, "layers": layers},
    }
    if not tied:
        params["decoder"]["logits_dense"] = {"kernel": tensors["lm_head.weight"].T.copy()}
    name = "qwen3-0.6b" if tied else "qwen3-8b"
    ocp.PyTreeCheckpointer().save(folder / "0/items", {"params": {"params": params}})
    (folder / "spread.py").write_text("def f(completions): return [sum(map(ord, text)) for text in completions]")
    (folder / "tasks.jsonl").write_text('{"prompt": "abc"}\n{"prompt": "de"}\n')
    config = {
        "model": {"name": str(source), "maxtext": {"name": name, "checkpoint": "0/items", "overrides": SHAPE}},
        "data": {"path": "tasks.jsonl"},
        "rewards": "spread.py:f",
        "rollout": {"engine": "vllm", "max_prompt_tokens": 8, "max_completion_tokens": 8, "max_concurrent": 16},
        "rl": {"kl_weight": 0.01},
        "train": {"steps": 3, "prompts_per_step": 2, "learning_rate": 0.003},
        "run": {"dir": str(folder / "run")},
    }
    (folder / "config.yaml").write_text(yaml.safe_dump(config))
    return folder / "config.yaml"


@pytest.mark.full
def test_training_on_the_real_engine_and_export(tmp_path):
    config_file = write_config(tmp_path, tied=False)
    result = support.run("train", config_file, "mesh.tp=2", devices=4)
    assert all(line.startswith("Warning: Step") for line in result.stderr.splitlines()), result.stderr
    metrics = support.records(config_file.parent / "run/metrics.jsonl")
    assert [line["updated"] for line in metrics] == [1, 1, 1]
    assert max(line["logprob_gap/max"] for line in metrics) < 1e-3 < metrics[-1]["kl"]
    forked.run("export", config_file.parent / "run", tmp_path / "out")
    before, after = (load_file(path / "model.safetensors") for path in (tmp_path / "source", tmp_path / "out"))
    assert before.keys() == after.keys()
    for name in before:  # three Adam steps move each weight a little, and a wrong layout would move it a lot
        assert 1e-3 < np.abs(before[name] - after[name]).max() < 0.011, name


@pytest.mark.slow
def test_preflight_passes_without_our_attention(tmp_path):
    result = forked.run("preflight", write_config(tmp_path, tied=False), "mesh.tp=2", devices=4)
    assert "skipped attention" in result.stdout and result.stdout.endswith("All is well.\n")


@pytest.mark.full
def test_packed_logprobs_the_rollout_for_maxtexts_own_trainer_and_lowering_for_a_tpu(tmp_path):
    forked.run_script(tmp_path, Path(__file__).parent / "maxtext_checks.py", write_config(tmp_path, tied=True))


@pytest.mark.full
def test_maxtexts_own_rl_config_translates_and_has_our_defaults():
    folder = Path(importlib.util.find_spec("maxtext").origin).parent / "configs"
    base, rl = (yaml.safe_load((folder / name).read_text()) for name in ("base.yml", "post_train/rl.yml"))
    known = base | rl | {f"rl.{key}": value for key, value in rl.pop("rl").items()}
    for key, value in maxtext_flags.DEFAULTS.items():
        assert type(value)(known[key]) == value, key
    assert maxtext_flags.SAME.keys() <= known.keys()
    _, left = maxtext_flags.translate([str(folder / "post_train/rl.yml"), *REQUIRED])
    used = maxtext_flags.SAME.keys() | maxtext_flags.DEFAULTS.keys() | {"remat_policy"}
    assert rl.keys() - used <= {line.partition("=")[0] for line in left}


def test_flags_translate_and_nothing_is_dropped_silently(tmp_path, capsys):
    (tmp_path / "parent.yml").write_text("batch_size: 16\nrl: {num_generations: 4, off_policy_steps: 1}")
    (tmp_path / "rl.yml").write_text('base_config: parent.yml\nrl: {num_generations: 8}\nodd: "a\\nb: c"')
    flags = "rl.grpo_beta=0.02 max_target_length=2048 max_prefill_predict_length=512 rl.loss_agg_mode=token-mean"
    flags += " rl.epsilon_high=0.28 learning_rate=1e-6 num_batches=50 hf_access_token=secret"
    assert cli.main(["translate", str(tmp_path / "rl.yml"), *REQUIRED, *flags.split()]) == 0
    output = capsys.readouterr()
    config = parse_config(output.out.encode(), "the output")
    assert (config.rollout.max_prompt_tokens, config.rollout.max_completion_tokens) == (512, 1536)
    assert (config.rl.loss, config.rl.kl_weight, config.rl.clip_low, config.rl.clip_high) == ("dapo", 0.02, 0.2, 0.28)
    assert (config.rl.num_generations, config.train.prompts_per_step, config.train.steps) == (8, 16, 50)
    assert (config.train.learning_rate, config.rollout.temperature) == (1e-6, 0.9)
    for key in ("decode_sampling_top_k=50", "rl.off_policy_steps=1", "odd=", "hf_access_token="):
        assert f"#   {key}" in output.out
    assert "MaxText settings with no counterpart: 4" in output.err
    assert "secret" not in output.out


def test_the_optimiser_the_averaging_and_stop_strings_carry_over():
    flags = "adam_b1=0.8 adam_b2=0.95 learning_rate_schedule_steps=400 rl.num_iterations=2 stop_strings=[</answer>]"
    flags += " rl.loss_algo=gspo-token rl.loss_agg_mode=token-mean"
    text, left = maxtext_flags.translate([*REQUIRED, *flags.split()])
    config = parse_config(text.encode(), "the output")
    train = config.train
    assert (train.adam_beta1, train.adam_beta2) == (0.8, 0.95)
    assert (train.schedule, train.schedule_steps, train.warmup_steps) == ("cosine", 200, 40)
    assert (config.rl.loss, config.rl.averaging, config.rollout.stop) == ("gspo", "token", ("</answer>",))
    assert [line.partition("=")[0] for line in left] == ["decode_sampling_top_k"]


def test_data_files_held_out_shares_and_unsupported_models():
    flags = "hf_train_files=x.parquet dataset_name=nvidia/OpenMathInstruct-2 eval_interval=5 model_name=qwen3-30b-a3b"
    text, left = maxtext_flags.translate([*REQUIRED, *flags.split()])
    config = parse_config(text.encode(), "the output")
    assert (config.data.path, config.eval.path, config.eval.holdout) == ("x.parquet", None, 256)
    assert any(line.startswith("model_name=qwen3-30b-a3b (only dense") for line in left)


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (REQUIRED[:2], "load_parameters_path"),
        ([*REQUIRED, "rl.loss_algo=ppo"], "no loss matches"),
        ([*REQUIRED, "max_target_length=100"], "rollout.max_completion_tokens"),
        ([*REQUIRED, "num_batches=many"], "Cannot translate"),
        (["absent.yml"], "absent.yml"),
    ],
)
def test_what_cannot_translate_is_an_error(capsys, words, message):
    assert cli.main(["translate", *words]) == 2
    assert message in capsys.readouterr().err
