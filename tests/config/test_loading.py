import re
import subprocess
import sys

import pytest

from tpu_grpo.config.loading import SHIPPED, dump_config, known_keys, load_config, parse_config
from tpu_grpo.errors import InputError
from tpu_grpo.rewards.full_marks import pass_reward

MINIMAL = "model:\n  name: toy\ndata:\n  path: tasks.csv\nrewards: [math_answer]\n"


@pytest.mark.parametrize("path", sorted(SHIPPED.glob("*.yaml")), ids=lambda path: path.stem)
def test_every_shipped_config_loads_by_name_and_survives_a_dump(path):
    config = load_config(path.stem)
    assert config == load_config(str(path)) == parse_config(dump_config(config).encode(), "dump")
    assert config.rl.num_generations == (16 if path.stem == "dapo" else 8)


def test_every_key_is_documented():
    page = (SHIPPED.parent / "docs/configuration.md").read_text()
    keys = [key for key, _ in known_keys() if "." in key and not key.startswith("data.sources.rewards.")]
    # A table's one row lists the keys that a source or a set shares with its section.
    shared = {
        items: re.search(rf"^\| `{items}.KEY`.*", page, re.MULTILINE)[0] for items in ("data.sources", "eval.sets")
    }
    undocumented = [key.rpartition(".") for key in keys if f"`{key}`" not in page]
    assert [key for key in undocumented if f"`{key[2]}`" not in shared.get(key[0], "")] == []


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("train.stpes=3", r"Did you mean train\.steps\?"),
        ("trian.steps=3", r"Did you mean train\.steps\?"),
        ("train.num_generations=4", r"Did you mean rl\.num_generations\?"),
        ("steps=3", r"Did you mean train\.steps\?"),
        ("rewards.0.wieght=2", r"Did you mean rewards\.weight\?"),
        ("train.steps=many", "train.steps: should be a valid integer"),
        ("train.steps=true", "should be a number"),
        ("train.learning_rate=.nan", "finite"),
        ("rollout.temperature=0", "greater than 0"),
        ("rl.loss=ppo", "'grpo', 'dapo'"),
        ("rollout.top_k=2", "importance ratio.*eval.top_k"),
        ("rollout.top_p=0.9", "importance ratio"),
        ("train.steps", "Expected key=value"),
        ("train.steps.x=1", "not a section"),
        ("train.row_tokens=100", "multiple of 128"),
        ("episode.command=python agent.py", "a list of words"),
        ("rewards=[]", "at least one reward"),
    ],
)
def test_mistakes_are_explained(override, message):
    with pytest.raises(InputError, match=message):
        load_config(None, [override])


def test_overrides_keep_text_as_typed():
    config = load_config(
        None,
        ["data.system_prompt=Answer: 4 # done", "data.task_ids=[007, 7, a]", "train.learning_rate=1e-5", "run.dir=010"],
    )
    assert config.data.system_prompt == "Answer: 4 # done"
    assert config.data.task_ids == ("007", "7", "a")
    assert (config.train.learning_rate, config.run.dir) == (1e-5, "010")


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_paths_are_found_beside_the_file_in_any_encoding(tmp_path, encoding):
    (tmp_path / "tasks.csv").touch()
    (tmp_path / "mine.yaml").write_text(MINIMAL, encoding, newline="\r\n")
    config = load_config(str(tmp_path / "mine.yaml"), ["run.seed=3"])
    assert (config.data.path, config.run.dir) == (str(tmp_path / "tasks.csv"), "runs/mine-seed3")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (MINIMAL + "model:\n  name: other\n", "line 6.*'model' is set twice"),
        ("model:\n\tname: toy\n", "line 2"),
        ('data:\n  system_prompt: "Use \\boxed{}."', r"line 2.*\\boxed starts with a control character"),
        ('data:\n  system_prompt: "\\\\ \\text{a}"', r"\\text starts with a control character"),
        ("data:\n  template_kwargs: {enable_thinking:false}", "line 2.*a space after the colon"),
        (MINIMAL + "train.steps: 5", r"write train: \{steps"),
        ("- a\n", "must be a YAML mapping"),
        ("", "model.name is required"),
        (MINIMAL + "format_version: 2\n", "format version 2"),
    ],
)
def test_bad_files(text, message):
    with pytest.raises(InputError, match=message):
        parse_config(text.encode(), "mine.yaml")


def test_a_misspelt_key_fails_before_jax_loads():
    code = (
        "import sys, tpu_grpo, tpu_grpo.cli; status = tpu_grpo.cli.main(['train', 'rl.num_generation=4']);"
        "print(sorted({'jax', 'transformers', 'vllm'} & set(sys.modules))); sys.exit(status)"
    )
    result = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert (result.returncode, result.stdout) == (2, "[]\n")
    assert "Did you mean rl.num_generations?" in result.stderr
    assert "Traceback" not in result.stderr


def test_null_restores_a_default_and_one_source_of_held_out_tasks_replaces_the_other():
    config = load_config("smollm2-cpu", ["rollout.max_prompt_tokens=null", "train=null", "eval.path=other.jsonl"])
    assert (config.rollout.max_prompt_tokens, config.train.steps) == (256, 100)
    assert (config.eval.path, config.eval.holdout) == ("other.jsonl", None)
    assert load_config(None, ["train.max_grad_norm=null"]).train.max_grad_norm is None
    with pytest.raises(InputError, match="not both"):
        load_config(None, ["eval.path=other.jsonl", "eval.holdout=2"])


def test_a_pass_needs_full_marks_unless_the_config_says_otherwise():
    rewards = "rewards=[math_answer, {function: exact_match, weight: 0.5}, {function: a:b, weight: -1}]"
    assert pass_reward(load_config(None, [rewards])) == 1.5
    assert pass_reward(load_config(None, [rewards, "eval.pass_reward=0"])) == 0
    assert pass_reward(load_config("multi-turn")) == pass_reward(load_config("agent-toy", ["rewards=[]"])) == 1


def test_arguments_keep_their_types_through_a_dump():
    args = r"""{a: 1e3, b: -.5, c: '1e3', d: .inf, e: {1: x}, f: "\\boxed\n\tone\x08", g: '\boxed'}"""
    config = load_config(None, [f"rewards.0.args={args}"])
    expected = [1000.0, -0.5, "1e3", float("inf"), {1: "x"}, "\\boxed\n\tone\b", "\\boxed"]
    assert list(config.rewards[0].args.values()) == expected
    assert parse_config(dump_config(config).encode(), "a dump") == config


def test_values_are_never_changed_on_the_way_in(tmp_path):
    words = ["rewards=regex_format", "rewards.0.args.pattern=#### \\d+", "rewards.0.args.tol=1e-3"]
    config = load_config(None, [*words, "data.task_ids=[1.10, 007]", "data.system_prompt=a\x85b"])
    assert config.rewards[0].args == {"pattern": "#### \\d+", "tol": 0.001}
    assert config.data.task_ids == ("1.10", "007")
    assert parse_config(dump_config(config).encode(), "a dump") == config
    for text, message in [("data:\n  system_prompt: End with #### 4", "in quotes"), ("model:\n  lora:\n", "a rank")]:
        with pytest.raises(InputError, match=f"line 2.*{message}"):
            parse_config(text.encode(), "a file")
