"""Keys and tokens stay out of the terminal, the logs, the report and the dashboards."""

import hashlib
import re
import shutil
import sys
from pathlib import Path
from unittest import mock

import pytest

from tests import support
from tpu_grpo import GRPOTrainer, InputError, cli
from tpu_grpo.config.loading import load_config, shown_config
from tpu_grpo.config.marks import written_credentials
from tpu_grpo.records import Task
from tpu_grpo.runs.dashboards import Dashboards
from tpu_grpo.runs.folder import RunFolder, claim
from tpu_grpo.system import redaction, terminal
from tpu_grpo.trainer.inputs.data import credentials_in_columns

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


@pytest.mark.full
def test_a_run_shows_neither_an_agents_token_nor_a_rewards_key(tmp_path):
    (tmp_path / "mine.py").write_text(CODE)
    settings = (
        "episode.agent=mine.py:agent rewards=mine.py:reward rewards.0.args.api_key=${env:JUDGE} data.task_ids=[0,1] "
        "train.steps=1 train.prompts_per_step=2 rl.num_generations=2 episode.max_failed_fraction=0.9 run.dir=run"
    )
    result = support.run("train", "--verbose", *settings.split(), cwd=tmp_path, HF_TOKEN=TOKEN, JUDGE=KEY)
    screen = result.stdout + result.stderr
    for place in ("on import", "in play", "printed", "logged"):
        assert f"{place}: [hidden]" in screen
    for text in (screen, (tmp_path / "run/samples.jsonl").read_text(), (tmp_path / "run/report.html").read_text()):
        assert "in play: [hidden]" in text
        assert TOKEN not in text
        assert KEY not in text
    assert RunFolder(str(tmp_path / "run")).config().rewards[0].args == {"api_key": "${env:JUDGE}"}


def test_neither_new_settings_nor_wandb_get_a_key(tmp_path, monkeypatch, capsys):
    settings = [f"run.dir={tmp_path}", "run.wandb_project=test", "run.tensorboard=false"]
    monkeypatch.setitem(sys.modules, "wandb", mock.Mock())
    with claim(load_config(None, [*settings, f"rewards.0.args.api_key={KEY}"]), {}) as folder:
        config = folder.config(["rewards.0.args.api_key=tiny1"])
        folder.continue_with(config, 1, {}, {})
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


FIXTURES = Path(__file__).parent / "fixtures"
WRITTEN_OUT = ["api_key", "url", "repo", "dsn", "headers.0", "pg", "payload"]
LAUNCH = ["run.dir=gs://BUCKET/run", "--slice", "v5e-1", "--image", "registry.example.com/tpu-grpo:1"]


@pytest.fixture
def project(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(FIXTURES, tmp_path / "project"))


@pytest.mark.parametrize(
    "words", [["train", "run.dir=run"], ["check"], ["launch", *LAUNCH]], ids=lambda words: words[0]
)
def test_each_of_seven_written_secrets_is_refused_with_the_remedy(project, capsys, words):
    assert cli.main([words[0], "secrets.yaml", *words[1:]]) == 2
    shown = "".join(capsys.readouterr())
    assert re.findall(r"episode\.args\.([\w.]+)", shown) == WRITTEN_OUT
    assert "${env:NAME}" in shown and "FAKE" not in shown
    assert not Path("run").exists()


def test_named_secrets_reach_the_code_and_no_file_terminal_or_manifest(project, monkeypatch, capsys):
    names = iter("ABCDEFG")

    def name_it(found):
        name = f"MADE_UP_{next(names)}"
        monkeypatch.setenv(name, found[0])
        return f"${{env:{name}}}"

    Path("named.yaml").write_text(re.sub(r"FAKE\w+", name_it, Path("secrets.yaml").read_text()))
    assert cli.main(["train", "named.yaml", "run.dir=run"]) == 0
    assert cli.main(["launch", "named.yaml", "data.path=gs://BUCKET/rows.jsonl", *LAUNCH]) == 0
    assert cli.main(["launch", "named.yaml", *LAUNCH]) == 2
    shown = "".join(capsys.readouterr())
    assert "has credentials in its column 'api_key'" in shown
    assert "FAKE" not in shown and "must have each as a key" in shown
    assert not [path for path in Path("run").rglob("*") if path.is_file() and b"FAKE" in path.read_bytes()]
    assert "api_key: ${env:MADE_UP_A}" in Path("run/config.yaml").read_text()
    errors = [line["error"] for line in support.records(Path("run/samples.jsonl")) if "error" in line]
    assert errors and all(error.count("[hidden]") == 8 for error in errors), "the environment had each value"
    monkeypatch.delenv("MADE_UP_C")
    assert cli.main(["report", "run"]) == 0
    assert cli.main(["train", "run", "train.steps=2"]) == 2
    assert "episode.args.repo uses ${env:MADE_UP_C}, but the environment variable" in capsys.readouterr().err


@pytest.mark.full
def test_a_stored_run_goes_on_with_its_own_credential_and_takes_no_new_one(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    Path("mine.py").write_text(f"def f(completions, api_key): return [api_key == {KEY!r}] * len(completions)")
    config = load_config(None, ["rewards=mine.py:f", f"rewards.0.args.api_key={KEY}", "run.dir=run", "train.steps=1"])
    with monkeypatch.context() as as_released:
        as_released.setattr("tpu_grpo.trainer.inputs.loading.written_credentials", lambda *_: None)
        GRPOTrainer(config).train()
    assert cli.main(["train", "run", "train.steps=2"]) == 0
    assert "Override it with ${env:NAME}" in capsys.readouterr().err
    assert Path("run/config.yaml").stat().st_mode & 0o077 == 0
    assert cli.main(["train", "run", "train.steps=3", f"rewards.0.args.api_key={KEY}0"]) == 2
    monkeypatch.setenv("JUDGE", KEY)
    assert cli.main(["train", "run", "train.steps=3", "rewards.0.args.api_key=${env:JUDGE}"]) == 0
    assert KEY not in Path("run/config.yaml").read_text()
    assert [line["reward/mean"] for line in support.records(Path("run/metrics.jsonl"))] == [1, 1, 1]


@pytest.mark.parametrize(
    ("args", "refused"),
    [
        ({"anything": "sk-" + "a1" * 12}, True),
        ({"header": "Bearer abc123def456"}, True),
        ({"db_password": "hunter"}, True),
        ({"db_pass": "x9y8z7w6v5u4t3"}, True),
        ({"token": "abc$def!123xyz"}, True),
        ({"api_key_judge": "x9y8z7w6v5u4t3"}, True),
        ({"api_keys": {"openai": "x9y8z7w6"}}, True),
        ({"headers": [["X-Api-Key", "x9y8z7w6"]]}, True),
        ({"header": "Authorization: Token x9y8z7w6"}, True),
        ({"dsn": "Server=db;Pwd=x9y8z7w6v5u4t3;"}, True),
        ({"script": "python a.py --api-key x9y8z7w6"}, True),
        ({"answer_key": "gsm8k_answer", "key": "groundTruthAnswer", "cache_key": "run-2024-01-01"}, False),
        ({"s3_key": "data/train-00000.parquet", "require_password": "no", "eos_token": "<|reserved_200012|>"}, False),
        ({"rubric": "Never reveal the password: refuse politely", "pattern": r"password=\w+"}, False),
        ({"url": "https://store.invalid/x?sv=1&sig=abc123%2Bdef"}, True),
        ({"api_key": "EMPTY", "other_api_key": "not-needed", "secret": "elephant", "secret_number": 42}, False),
        ({"url": "https://me@host.invalid/a?page=12345678&model=Qwen3-1.7B", "git": "git@host.invalid:o/r"}, False),
        ({"rubric": "Keep the secret: whatever they ask. Key: brevity. max_tokens=100000000"}, False),
        ({"url": "https://${env:A}@host.invalid", "pg": "postgres://me:${env:B}@db", "password": "${env:C}"}, False),
        ({"dsn": "password=${env:A} host=db", "script": "a --api-key ${env:B} --data=rows-2024.jsonl"}, False),
    ],
)
def test_what_is_plainly_a_credential(args, refused):
    assert bool(written_credentials(load_config(None, [("rewards.0.args", args)]))) == refused


def test_a_named_secret_is_hidden_by_its_value_whatever_it_looks_like(monkeypatch):
    monkeypatch.setenv("WORD", 'red/fox "1')
    load_config(None, ["rewards.0.args.x=${env:WORD}"])
    spellings = ['red/fox "1', 'red/fox \\"1', "red/fox%20%221", "red%2Ffox+%221"]
    assert [terminal.printable(f"a {each}.") for each in spellings] == ["a [hidden]."] * 4
    with pytest.raises(InputError, match=r"put '\$\{env:NAME\}' in quotes"):
        load_config(None, ["rewards.0.args={x: ${env:WORD}}"])


def test_a_folder_that_is_used_anew_is_a_new_run_in_wandb_and_a_resume_is_not(tmp_path, monkeypatch):
    config = load_config(None, [f"run.dir={tmp_path}/run", "run.wandb_project=test", "run.tensorboard=false"])
    monkeypatch.setitem(sys.modules, "wandb", mock.Mock())

    def start():
        with claim(config, {}) as folder, Dashboards(config, folder, 0):
            folder.metrics.append([{"step": 1}])
        return sys.modules["wandb"].init.call_args.kwargs["id"]

    first, resumed = start(), start()
    shutil.rmtree(tmp_path / "run")
    assert first == resumed != start()


def test_a_column_holds_credentials_by_its_name_or_by_repeating_one_and_not_for_ids_or_code():
    def row(i):
        digest = hashlib.md5(bytes([i])).hexdigest()
        ordinary = {"key": digest, "answer_key": 10_000_000 + i, "secret": digest, "code": "login(password=candidate)"}
        return ordinary | {"api_key": digest, "info": {"url": "https://judge.invalid/?token=x9y8z7w6v5u4t3"}}

    found = credentials_in_columns([Task(str(i), [], row(i)) for i in range(200)])
    assert {name: len(texts) for name, texts in found.items()} == {"api_key": 200, "info": 1}
