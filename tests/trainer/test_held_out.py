"""Which tasks are held out, which evaluations are compared, and settings that would do nothing."""

import dataclasses
import hashlib
import shutil
from pathlib import Path

import pytest

from tests import support
from tpu_grpo import cli
from tpu_grpo.config.loading import SHIPPED, load_config
from tpu_grpo.errors import InputError
from tpu_grpo.records import Task
from tpu_grpo.rollout.requests import Sampling
from tpu_grpo.runs.folder import claim, find_config
from tpu_grpo.tasks.reading import read_tasks
from tpu_grpo.trainer.evaluation import settings_digest
from tpu_grpo.trainer.inputs.cautions import warn_of_idle_settings
from tpu_grpo.trainer.inputs.loading import fingerprints, load_inputs

REPEATED = Path(__file__).parent / "fixtures/repeated_rows.jsonl"  # 10 questions, 8 times each
FORMAT_1 = Path(__file__).parents[1] / "runs/format-1"


def by_hash(tasks):
    return sorted(tasks, key=lambda task: hashlib.sha256(task.id.encode()).digest())


def questions(tasks):
    return {task.question for task in tasks}


@pytest.mark.parametrize(("holdout", "held"), [(1, 8), (8, 8), (20, 24), (72, 72)])
@pytest.mark.parametrize("name", ["quickstart", "multi-turn"])
def test_a_new_run_holds_out_all_copies_of_a_prompt(name, holdout, held):
    tasks, held_out = support.single_source(load_config(name, [f"data.path={REPEATED}", f"eval.holdout={holdout}"]))
    assert (len(tasks), len(held_out)) == (80 - held, held)
    assert not questions(tasks) & questions(held_out)


def test_data_without_repeats_is_split_by_the_hash_of_the_ids():
    tasks, held_out = support.single_source(load_config("smollm2-cpu"))
    everything = read_tasks(SHIPPED / "data/sums.jsonl")
    assert held_out == by_hash(everything)[:48]
    assert tasks == [task for task in everything if task not in held_out]


def test_rows_with_one_prompt_are_different_tasks_to_an_environment(tmp_path):
    (tmp_path / "games.csv").write_text("prompt,level\n" + "".join(f"Play.,{level}\n" for level in range(9)))
    settings = [f"data.path={tmp_path}/games.csv", "eval.holdout=2"]
    assert list(map(len, support.single_source(load_config("multi-turn", settings)))) == [7, 2]
    with pytest.raises(InputError, match=r"leaves none .* all copies of a prompt"):
        support.single_source(load_config("quickstart", settings))


@pytest.mark.parametrize("is_old", [True, False])
def test_a_run_keeps_its_split_on_resume_and_in_eval(tmp_path, monkeypatch, is_old):
    settings = [f"data.path={REPEATED}", "eval.holdout=5", "rollout.max_prompt_tokens=32", f"run.dir={tmp_path}/run"]
    config = load_config(None, settings)
    inputs, everything = load_inputs(config), read_tasks(REPEATED)
    held_out = by_hash(everything)[:5] if is_old else inputs.sets[""].tasks
    trained_on = [task for task in everything if task not in held_out]
    sources = {"": dataclasses.replace(inputs.leading, tasks=trained_on)}
    with claim(config, fingerprints(dataclasses.replace(inputs, sources=sources))) as folder:
        folder.metrics.append([{"step": 1}])

    seen = []
    monkeypatch.setattr("tpu_grpo.GRPOTrainer._run", lambda _self, inputs, *_: seen.append(inputs))
    monkeypatch.setattr("tpu_grpo.trainer.comparison.compare", lambda inputs, *_: seen.append(inputs))
    assert cli.main(["train", *settings]) == 0
    assert cli.main(["eval", str((tmp_path / "run").rename(tmp_path / "moved"))]) == 0
    assert [(inputs.leading.tasks, inputs.sets[""].tasks) for inputs in seen] == [(trained_on, held_out)] * 2


def digest(*settings, name="multi-turn", answer="a"):
    config = load_config(name, ["rewards=exact_match", "rewards.0.args.api_key=the-first-key", *settings])
    tasks = read_tasks(config.data.path)
    tasks[-1].columns["answer"] = answer
    return settings_digest(config, tasks, Sampling(), 4)


def test_evaluations_are_compared_only_if_the_answers_and_the_episodes_are_alike(tmp_path):
    changes = [
        "episode.max_turns=2",
        "episode.max_turn_tokens=4",
        "episode.args.level=2",
        "episode.parser=parse_action",
        "episode.environment=other:Game",
        "episode.timeout=1",
        "data.task_hook=other:hook",
        "rewards.0.weight=2",
        "rollout.max_prompt_tokens=9",
        "rewards.0.style=trl",
        "data.answer_column=solution",
        "data.chat_template=false",
        "rollout.stop=a",
    ]
    assert len({digest(), digest(answer="b"), *map(digest, changes)}) == 2 + len(changes)
    moved = shutil.copytree(SHIPPED, tmp_path / "moved") / "multi-turn.yaml"
    assert digest("episode.max_concurrent=8", "rewards.0.args.api_key=the-second-key", name=str(moved)) == digest()


@pytest.mark.parametrize(("function", "digests"), [("<python>:lambda", 2), ("math_answer", 1)])
def test_a_name_tells_apart_only_rewards_that_live_in_python(function, digests):
    found = {digest(f"rewards.0.function={function}", f"rewards.0.name={name}") for name in ("short", "long")}
    assert len(found) == digests


def test_a_digest_stays_as_it_is_stored_until_its_version_is_raised():
    config = load_config("quickstart", ["rewards=[exact_match, math_answer]"])
    assert settings_digest(config, [Task("0", [])], Sampling(), 4) == "3:6c49e32a37021ee8"


def test_only_a_run_that_an_earlier_release_started_keeps_its_episodes_seeds(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(FORMAT_1, tmp_path / "copy"))
    assert load_inputs(find_config("run")).seeds_by_wave
    assert not load_inputs(find_config("run", ["run.dir=new"])).seeds_by_wave


@pytest.mark.parametrize(("reward", "verdict"), [("/ 8", "Verdict: no measurable"), ("/ 4", "No verdict: an earlier")])
def test_an_older_baseline_stands_only_if_it_is_reproduced(tmp_path, monkeypatch, capsys, reward, verdict):
    monkeypatch.chdir(shutil.copytree(FORMAT_1, tmp_path / "copy"))
    Path("reward.py").write_text(Path("reward.py").read_text().replace("/ 8", reward))
    assert cli.main(["train", "run/config.yaml", "train.steps=3"]) == 0
    assert verdict in capsys.readouterr().out
    assert verdict in Path("run/report.html").read_text()
    assert support.records(Path("run/eval.jsonl"))[:-1] == support.records(FORMAT_1 / "run/eval.jsonl")


@pytest.mark.parametrize(
    "setting", ["rl.clip_high=0.28", "rl.clip_low=0.1", "rl.cispo_cap=2", "rl.loss=cispo", "rl.loss=gspo"]
)
def test_a_setting_of_the_ratio_warns_with_one_update_a_batch(capsys, setting):
    assert cli.main(["check", setting]) == 0
    assert f"ratio is always 1, so the weights are the same with or without {setting[:10]}" in capsys.readouterr().err
    assert cli.main(["check", setting, "rl.num_iterations=2"]) == 0
    assert "ratio is always 1" not in capsys.readouterr().err


def test_no_shipped_config_has_an_idle_setting(capsys):
    for path in SHIPPED.glob("*.yaml"):
        config = load_config(path.stem)
        warn_of_idle_settings(config.rl, config.train.minibatches)
    assert capsys.readouterr().err == ""
