"""Only a setting that the schema marks is taken for a path, code or a place for secrets."""

from pathlib import Path

from tpu_grpo.config.loading import load_config, parse_config
from tpu_grpo.config.marks import drop_folders, settings_for_secrets

CONFIG = b"""
model: {name: model, revision: model}
data: {path: rows.csv, system_prompt: "mine.py:f", task_hook: "mine.py:f", task_hook_args: {a: rows.csv}}
eval: {path: rows.csv}
rewards: [exact_match, {function: "mine.py:f", name: "mine.py:f", args: {a: "mine.py:f"}}]
episode: {environment: "mine.py:Env", health_check: "other:f", args: {a_fn: "mine.py:f", b: rows.csv}}
rollout: {stop: [rows.csv]}
"""


def texts(value, key=""):
    if isinstance(value, dict | list | tuple):
        for name, item in value.items() if isinstance(value, dict) else enumerate(value):
            yield from texts(item, f"{key}.{name}".lstrip("."))
    elif isinstance(value, str):
        yield key, value


def test_loading_finds_the_marked_files_beside_the_config_and_a_digest_drops_their_folder(tmp_path):
    (tmp_path / "model").mkdir()
    (tmp_path / "rows.csv").touch()
    (tmp_path / "mine.py").touch()
    values = parse_config(CONFIG, "mine.yaml", base=tmp_path).model_dump()
    assert {key for key, text in texts(values) if text.startswith(str(tmp_path))} == {
        *("model.name", "data.path", "eval.path"),
        *("data.task_hook", "rewards.1.function", "episode.environment", "episode.args.a_fn"),
    }
    values["rollout"]["stop"] = [str(tmp_path / "rows.csv")]
    drop_folders(values)
    assert {key for key, text in texts(values) if Path(text).is_absolute()} == {"model.name", "rollout.stop.0"}


def test_the_settings_that_may_name_a_secret():
    maxtext = ["rollout.engine=vllm", "model.maxtext={name: a, checkpoint: b}"]
    configs = [load_config(None, maxtext), load_config(None, ["episode.command=[python]"])]
    assert {key for config in configs for key in settings_for_secrets(config)} == {
        *("rewards.0.args", "data.task_hook_args", "episode.args", "episode.command", "model.maxtext.overrides")
    }
