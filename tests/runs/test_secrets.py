"""Keys and tokens stay out of the terminal, the logs, the report and the dashboards."""

import sys
from unittest import mock

import pytest

from tests import support
from tpu_grpo.config.loading import load_config, shown_config
from tpu_grpo.runs.dashboards import Dashboards
from tpu_grpo.runs.folder import RunFolder, claim
from tpu_grpo.system import redaction, terminal

TOKEN, KEY = "hf_madeUpForThisTest", "sk-made-up-0123456789"
CODE = """
import logging, os, sys
import openai

print("on import:", os.environ["HF_TOKEN"])

def agent(task):
    openai.OpenAI().chat.completions.create(model="toy", messages=task["messages"])
    print("in play:", os.environ["HF_TOKEN"])
    if task["id"] == "0":
        sys.exit(3)
    return os.environ["HF_TOKEN"]

def reward(completions, api_key):
    print("printed:", api_key)
    logging.warning("logged: %s", api_key)
    assert api_key.endswith("0123456789") and completions[0].startswith("hf_")
    return [1] * len(completions)
"""


@pytest.fixture(autouse=True)
def no_earlier_configs(monkeypatch):
    monkeypatch.setattr(redaction, "_in_inputs", set())
    monkeypatch.setattr(redaction, "_named_variables", set())


def test_a_run_shows_neither_an_agents_token_nor_a_rewards_key(tmp_path):
    (tmp_path / "mine.py").write_text(CODE)
    settings = (
        f"episode.agent=mine.py:agent rewards=mine.py:reward rewards.0.args.api_key={KEY} data.task_ids=[0,1] "
        "train.steps=1 train.prompts_per_step=2 rl.num_generations=2 episode.max_failed_fraction=0.9 run.dir=run"
    )
    result = support.run("train", "--verbose", *settings.split(), cwd=tmp_path, HF_TOKEN=TOKEN)
    screen = result.stdout + result.stderr
    for place in ("on import", "in play", "printed", "logged"):
        assert f"{place}: [hidden]" in screen
    for text in (screen, (tmp_path / "run/samples.jsonl").read_text(), (tmp_path / "run/report.html").read_text()):
        assert "in play: [hidden]" in text
        assert TOKEN not in text
        assert KEY not in text
    assert RunFolder(str(tmp_path / "run")).config().rewards[0].args == {"api_key": KEY}, "a resume needs it"


def test_neither_new_settings_nor_wandb_get_a_key(tmp_path, monkeypatch, capsys):
    settings = [f"run.dir={tmp_path}", "run.wandb_project=test", "run.tensorboard=false"]
    monkeypatch.setitem(sys.modules, "wandb", mock.Mock())
    with claim(load_config(None, [*settings, f"rewards.0.args.api_key={KEY}"]), {}) as folder:
        config = folder.config(["rewards.0.args.api_key=tiny1"])
        folder.continue_with(config, 1)
        Dashboards(config, folder, 1).close()
    output = capsys.readouterr().out
    assert "New settings" in output
    assert output.count("{'api_key': '[hidden]'}") == 2
    assert sys.modules["wandb"].init.call_args.kwargs["config"]["rewards"][0]["args"] == {"api_key": "[hidden]"}


@pytest.mark.parametrize(
    "setting",
    [
        "rewards.0.args.apiKey=SECRET",
        "rewards.0.args.judge_key=SECRET",
        "rewards.0.args.token=SECRET",
        "rewards.0.args={headers: {Authorization: Bearer SECRET}}",
        "rewards.0.args.api_keys=[SECRET]",
        "rewards.0.args.url=postgres://me:SECRET@db/tasks",
        "rewards.0.args.url=https://judge/v1?key=SECRET&n=1",
        "episode={environment: a:B, args: {db_password: SECRET}}",
        "episode.command=[agent, --api-key, SECRET]",
        "episode.command=[agent, --api-key=SECRET]",
    ],
)
def test_a_secret_in_the_config_is_known_by_its_name(setting):
    config = load_config(None, [setting.replace("SECRET", KEY)])
    assert KEY not in shown_config(config)
    assert terminal.printable(f"401 for {KEY}.") == "401 for [hidden]."


@pytest.mark.parametrize(
    "name",
    [
        "HF_TOKEN",
        "AWS_SECRET_ACCESS_KEY",
        "PGPASSWORD",
        "JUDGE_KEY",
        "OPENAI_API_KEY_2",
        "HF_TOKEN_WRITE",
        "GITHUB_PAT",
        "DB_PASS",
    ],
)
def test_a_secret_in_the_environment_is_known_by_its_name(monkeypatch, name):
    monkeypatch.setenv(name, "made-up-value")
    assert terminal.printable("a made-up-value") == "a [hidden]"


def test_innocent_names_and_placeholders_are_left_alone(monkeypatch):
    args = {"max_tokens": 10_000_000, "eos_token": "<|im_end|>", "answer_key": "ground_truth", "tokenizer": "a/b-1234"}
    variables = {"TOKENIZERS_PARALLELISM": "disabled", "HF_TOKEN_PATH": "/keys/token", "OPENAI_API_KEY": "EMPTY"}
    args["token"], variables["ANSWER_KEY"] = "<answer>", "solution"
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    assert "[hidden]" not in shown_config(load_config(None, [f"rewards.0.args={args}"]))
    assert terminal.printable(str(args | variables)) == str(args | variables)


def test_a_secret_that_a_message_has_cut_short_is_hidden_too(monkeypatch):
    monkeypatch.setenv("HF_TOKEN", KEY)
    assert terminal.printable(f"returned '{KEY[:-2]} after {KEY[3:]}") == "returned '[hidden] after [hidden]"
