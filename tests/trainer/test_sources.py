"""Sources and sets up to the rewards, with a scripted sampler: what each one's prompts, rewards and metrics are."""

import contextlib
import json

import pytest

from tests import support
from tests.scripted import Scripted
from tpu_grpo import cli
from tpu_grpo.config.loading import load_config
from tpu_grpo.errors import InputError
from tpu_grpo.records import Episode, Group
from tpu_grpo.runs.metrics import group_metrics, source_metrics
from tpu_grpo.system.stopwatch import Stopwatch
from tpu_grpo.tasks.history import History
from tpu_grpo.tasks.stream import TaskStream
from tpu_grpo.trainer import assembly
from tpu_grpo.trainer.examiner import Examiner
from tpu_grpo.trainer.inputs.loading import fingerprints, load_inputs
from tpu_grpo.trainer.loop import draw_groups

CODE = """
import asyncio
loops, made = set(), []

def right(completions, answer, **columns):
    assert set(columns) <= {"prompts", "level", "conversation"}, "a column of another source"
    return [{"score": float(text == wanted), "reason": f"wanted {wanted}"} for text, wanted in zip(completions, answer)]

async def halves(completions):
    loops.add(asyncio.get_running_loop())
    assert len(loops) == 1
    return [i % 2 / 2 for i in range(len(completions))]

def one(completions):
    return [1] * len(completions)

def make():
    made.append(1)
    assert len(made) == 1
    return one

def truth(solution_str, ground_truth):
    return float(solution_str == ground_truth)

class Game:
    def __init__(self, task): pass
    def reset(self): return ""
    def step(self, action): return "", 0.0, True, {}
"""
CONFIG = """
model: {name: toy}
data:
  sources:
    - {name: a, path: a.jsonl, weight: 3, rewards: [mine.py:right]}
    - {name: b, path: b.csv, prompt_column: q, answer_column: key, system_prompt: "8", rewards: [mine.py:halves]}
rl: {num_generations: 2}
rollout: {max_prompt_tokens: 16, max_completion_tokens: 8}
"""


@pytest.fixture
def load(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "mine.py").write_text(CODE)
    (tmp_path / "mine.yaml").write_text(CONFIG)
    rows = [{"prompt": f"a{i}", "answer": "a", "level": i} for i in range(1, 9)]
    (tmp_path / "a.jsonl").write_text("\n".join(map(json.dumps, rows)))
    (tmp_path / "b.csv").write_text("q,key\n" + "".join(f"b{i},c\n" for i in range(1, 9)))
    with contextlib.ExitStack() as stack:
        yield lambda *settings: stack.enter_context(contextlib.closing(load_inputs(load_config("mine.yaml", settings))))


def collector(inputs):
    """The model says `a` and `b` in turn. A scripted character stands for the token with its code."""
    a, b = (chr(inputs.tokenizer.convert_tokens_to_ids(letter)) for letter in "ab")
    return assembly.collector(
        inputs, Scripted(lambda request, _: (a + b)[request.seed[-2 if inputs.player else -1] % 2])
    )


def draw(inputs):
    stream = TaskStream(inputs.supplies, 0, History(1))
    return draw_groups(inputs.config, stream, collector(inputs), inputs.rewards, (1,), Stopwatch()), stream


@pytest.mark.parametrize("settings", [[], ["episode.environment=mine.py:Game"]], ids=["one turn", "environment"])
def test_each_source_has_its_own_prompt_columns_rewards_and_metrics(load, settings):
    inputs = load(*settings)
    drawn, stream = draw(inputs)
    for group in drawn.groups:
        (trajectory,) = group.episodes[0].trajectories
        prompt = inputs.tokenizer.decode(trajectory.tokens[~trajectory.sampled].tolist())
        assert prompt == {"a": "", "b": "8"}[group.source] + group.task.question
        assert [each.reward for each in group.episodes] == {"a": [1, 0], "b": [0, 0.5]}[group.source]
    metrics = group_metrics(drawn.groups) | source_metrics(drawn.groups, stream.epochs_done)
    for name, groups, reward, label in [("a", 6, 0.5, "right"), ("b", 2, 0.25, "halves")]:
        own = {"groups": groups, "epochs": groups / 8, "reward": reward, f"rewards/{label}": reward, "length": 2}
        own |= {"truncated_fraction": 0, "equal_fraction": 0}
        assert {key: metrics[f"sources/{name}/{key}"] for key in own} == own
        assert metrics[f"rewards/{label}"] == reward
    assert metrics["reward/mean"] == (6 * 0.5 + 2 * 0.25) / 8


def test_the_logged_samples_say_why_for_every_source(load):
    inputs = load()
    drawn, _ = draw(inputs)
    lines = list(drawn.samples(1, 1, inputs.rewards, [[group, -group] for group in range(8)]))
    told = [(each["group"], each["source"], each["answer"], each["advantage"], each.get("reasons")) for each in lines]
    why = {"right": "wanted a"}
    assert told == [(0, "a", "a", 0, why), (0, "a", "a", 0, why), (2, "b", "c", 2, None), (2, "b", "c", -2, None)]


def test_a_failure_in_one_source_does_not_lower_a_reward_that_it_lacks(load):
    task = load().leading.tasks[0]
    groups = [Group(task, (Episode((), reward=1, reward_parts={"right": 1}),), "a"), Group(task, (Episode(()),), "b")]
    metrics = group_metrics(groups) | source_metrics(groups, {"a": 0, "b": 0, "idle": 0})
    assert (metrics["rewards/right"], metrics["reward/mean"], metrics["sources/b/reward"]) == (1, 0.5, None)
    assert metrics["sources/idle/groups"] == 0


def test_dynamic_sampling_goes_by_the_total_in_a_source_without_the_deciding_reward(load):
    settings = ["rl.dynamic_sampling=true", "rl.dynamic_sampling_reward=one", "train.prompts_per_step=2"]
    inputs = load(*settings, "data.sources.a.rewards=[mine.py:halves, mine.py:one]")  # their `halves` share a loop
    drawn, _ = draw(inputs)
    assert [group.source for group in drawn.to_train] == ["b", "b"]
    lines = list(drawn.samples(1, 1, inputs.rewards, [[-1, 1]] * 2))
    assert [each.get("advantage") for each in lines] == [None, None, -1, 1]


def test_a_reward_that_sources_share_is_made_once(load, capsys):
    shared = "rewards=[{function: 'mine.py:make', style: trl}]"
    inputs = load(shared, "data.sources.a.rewards=null", "data.sources.b.rewards=null")
    assert [caller.weights for caller in inputs.rewards.values()] == [{"make": 1}] * 2
    assert not capsys.readouterr().err
    load("rewards=exact_match")
    assert "so those are not used" in capsys.readouterr().err


def test_each_set_has_its_own_tasks_sampling_and_turn(load, tmp_path):
    (tmp_path / "test.jsonl").write_text(json.dumps({"problem": "f", "ground_truth": "a", "final": "b"}))
    other = "{name: other, path: test.jsonl, source: b, prompt_column: problem, answer_column: final, every: 4}"
    settings = ["eval.every=2", f"eval.sets=[{{name: a, holdout: 3, temperature: 0}}, {other}]"]
    inputs = load(*settings, "data.sources.b.rewards=[{function: 'mine.py:truth', style: verl}]")
    examiner = Examiner(inputs, inputs.usable_sets(), collector(inputs))
    results = [examiner.evaluate_if_due(step) for step in range(5)]
    due = [[(each.set, each.partial) for each, _ in of_step] for of_step in results]
    assert due == [[("a", False), ("other", False)], [], [("a", True)], [], [("a", False), ("other", False)]]
    (own, own_samples), (benchmark, samples) = results[0]
    assert [task["reward"] for task in own.tasks] == [[1]] * 3 and len(own_samples) == 3
    assert benchmark.tasks[0]["reward"] == [0, 1, 0, 1]
    assert [(each["completion"], each["answer"]) for each in samples] == [("a", "b"), ("b", "b")] * 2
    assert (own.means()["a/pass@1"], benchmark.means()["other/pass@4"]) == (1, 1)


def test_every_set_is_evaluated_at_the_step_where_patience_ends(load):
    sets = "eval.sets=[{name: a, holdout: 2, every: 1}, {name: b, holdout: 2, every: 50}]"
    inputs = load(sets, "run.best_by=a/reward", "train.patience=2")
    examiner = Examiner(inputs, inputs.usable_sets(), collector(inputs))
    due = [([each.set for each, _ in examiner.evaluate_if_due(step)], examiner.is_out_of_patience) for step in range(3)]
    assert due == [(["a", "b"], False), (["a"], False), (["a", "b"], True)]


def test_a_measure_that_no_function_gives_is_warned_of_once(load, capsys):
    inputs = load("eval.holdout=2", "eval.every=1", "run.best_by=rewards/right/acuracy")
    examiner = Examiner(inputs, inputs.usable_sets(), collector(inputs))
    for step in (0, 1):
        examiner.evaluate_if_due(step)
    assert capsys.readouterr().err.count("No evaluation has run.best_by (rewards/right/acuracy)") == 1


@pytest.mark.parametrize(
    ("setting", "message"),
    [
        ("data.sources.b.answer_column=nope", "Source 'b': data.sources.b.answer_column: no row has"),
        ("data.sources.b.path=missing.csv", "Source 'b': missing.csv: no such file"),
        ("data.sources.a.rewards=nope", "Source 'a': Unknown reward 'nope'"),
        ("data.sources.b.system_prompt=" + "a" * 20, "Source 'b': Every prompt is longer"),
        ("eval.sets=[{name: t, source: a, path: nothing}]", "Set 't': nothing: no such file. Set eval.sets.t.path"),
        ("eval.sets=[{name: a, holdout: 8}]", r"Source 'a': eval.holdout \(8\) leaves none"),
    ],
)
def test_an_error_names_its_source_or_set(load, setting, message):
    with pytest.raises(InputError, match=message):
        load(setting)


def test_check_tries_every_source_and_warns_of_a_set_that_another_source_trains_on(load, capsys):
    copy = "{name: copy, path: a.jsonl, rewards: [mine.py:one]}"
    sources = f"data.sources=[{{name: a, path: a.jsonl, rewards: [mine.py:right]}}, {copy}]"
    assert cli.main(["check", "mine.yaml", sources, "eval.sets=[{name: a, holdout: 2}]"]) == 0
    output = capsys.readouterr()
    assert "Source a: 6 tasks, and 50% of the draws" in output.out
    assert "right on the row's own answer: 1, 1, 1, 1" in output.out and "one on an empty" in output.out
    assert "Set 'a': 2 of 2 evaluation prompts also occur in training" in output.err


def test_ten_times_the_tasks_cost_at_most_twelve_times_the_start_up(load, tmp_path):
    """In lines of our code that the tasks add, for a resume in the middle of an epoch. The benchmark has the times."""

    def start(inputs, places):
        inputs.usable_sets(), fingerprints(inputs)
        return TaskStream(inputs.supplies, 0, History(1), places)

    def lines(count):
        (tmp_path / "b.csv").write_text("q,key\n" + "".join(f"b{i:o},c\n".replace("0", "8") for i in range(count)))
        stream = start(load("eval.holdout=4"), {})
        stream.end_step(len(stream.draw(count, ())))
        return support.count_lines(lambda: start(load("eval.holdout=4"), stream.places))

    fixed, few, many = lines(8), lines(108), lines(1008)
    assert few > fixed and many - fixed <= 12 * (few - fixed)
