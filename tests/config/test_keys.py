"""What `null` does to each key, and what an unknown key suggests."""

import functools
import re

import pytest
import yaml

from tpu_grpo.config import suggestions
from tpu_grpo.config.loading import known_keys, load_config, parse_config
from tpu_grpo.errors import InputError

REQUIRED = {"model", "model.name", "data", "data.path", "rewards", "rewards.function"}
KEYS = [key for key, _ in known_keys() if not key.startswith(("data.sources.", "eval.sets."))]
OFF_AT_NULL = {"rl.importance_cap", "train.max_grad_norm", "run.reward_timeout", "run.stall_timeout"}


def minimal():
    return {"model": {"name": "toy"}, "data": {"path": "tasks.csv"}, "rewards": [{"function": "f"}]}


def parse(sections, *overrides):
    return parse_config(yaml.safe_dump(sections).encode(), "mine.yaml", overrides)


@pytest.mark.parametrize("key", [key for key in KEYS if key not in REQUIRED])
def test_null_unsets_every_key_on_the_command_line_and_in_a_file(key):
    *parents, last = key.split(".")
    expected = parse(minimal()).model_dump()
    if key in OFF_AT_NULL:
        expected[parents[0]][last] = None
    if key == "run.reward_timeout":
        expected["run"]["stall_timeout"] = None
    assert parse(minimal(), key.replace("rewards.", "rewards.0.") + "=null").model_dump() == expected
    if len(parents) < 2:  # in a file, writing `lora:` or `maxtext:` turns it on
        sections = minimal()
        section = functools.reduce(lambda node, name: node.setdefault(name, {}), parents, sections)
        (section[0] if parents == ["rewards"] else section)[last] = None
        assert parse(sections).model_dump() == expected


@pytest.mark.parametrize("key", sorted(REQUIRED))
def test_null_for_a_required_key_says_that_it_is_required(key):
    with pytest.raises(InputError, match="is required"):
        parse(minimal(), key.replace("rewards.", "rewards.0.") + "=null")


def test_null_removes_what_the_file_sets():
    config = load_config("v5e-8-qwen3-8b-lora-gsm8k", ["data.template_kwargs=null", "model.lora.alpha=null"])
    assert (config.data.template_kwargs, config.model.lora.alpha) == ({}, 32)
    assert load_config(None, ["rewards.0.args.limit=null"]).rewards[0].args == {"limit": None}


def suggestion(setting):
    with pytest.raises(InputError, match="is not a setting") as refusal:
        load_config(None, [setting if "=" in setting else f"{setting}=1"])
    found = re.search(r"Did you mean (.*)\?", str(refusal.value))
    return found[1] if found else None


@pytest.mark.parametrize(
    ("key", "meant"),
    {
        "rl.beta": "rl.kl_weight",
        "episode.max_steps": "episode.max_turns",
        "eval.num_generations": "eval.samples",
        "rl.epsilon_high": "rl.clip_high",
        "max_completion_length": "rollout.max_completion_tokens",
        "train.max_steps": "train.steps",
        "eval.steps": "eval.every",
        "train.adam_eps": "train.adam_epsilon",
        "train.adam.beta": "train.adam_beta1",
        "train.num_train_epochs": "train.epochs",
        "lr_scheduler_type": "train.schedule",
        "actor_rollout_ref.actor.loss_agg_mode": "rl.averaging",
        "model.lora.r": "model.lora.rank",
        "actor_rollout_ref.actor.optim.lr": "train.learning_rate",
        "actor_rollout_ref.rollout.n": "rl.num_generations",
        "actor_rollout_ref.model.path": "model.name",
        "data.train_batch_size": "train.prompts_per_step",
        "trainer.save_freq": "run.checkpoint_every",
        "rollout_config.max_tokens_to_generate": "rollout.max_completion_tokens",
        "rl.grpo_beta": "rl.kl_weight",
        "checkpoint_period": "run.checkpoint_every",
        "model.nmae": "model.name",
        "mesh.fdsp": "mesh.fsdp",
        "train.learningrate": "train.learning_rate",
        "train.learning-rate": "train.learning_rate",
        "train.lerning_rate": "train.learning_rate",
        "eval.temprature": "eval.temperature",
        "rl.temperature": "rollout.temperature",
        "model.lora_rank": "model.lora.rank",
        "train.seed": "run.seed",
        "data.template_kwarg={temperature: 1}": "data.template_kwargs",
        "trian={steps: 1, warmup_steps: 1}": "train",
        "reward": "rewards",
    }.items(),
)
def test_an_unknown_key_suggests_its_counterpart(key, meant):
    assert suggestion(key) == meant


@pytest.mark.parametrize(
    "key",
    [
        "train.epsilon",
        "eval.batch_size",
        "train.warmup_ratio",
        "train.gradient_accumulation_steps",
        "train.per_device_train_batch_size",
        "train.logging_steps",
        "rollout.min_p",
        "rollout.min_prompt_tokens",
        "rl.alpha",
        "rl.entropy_coeff",
        "run.name",
        "model.lora.dropout",
        "trainer.nnodes",
    ],
)
def test_a_key_with_no_counterpart_suggests_nothing(key):
    assert suggestion(key) is None


def test_every_counterpart_is_a_setting():
    assert set(suggestions._OTHER_NAMES) <= set(KEYS)
