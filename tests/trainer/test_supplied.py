"""Tasks and rewards that a Python program gives a run."""

import contextlib
import functools
import json

import datasets
import numpy as np
import pytest

from tests import support
from tpu_grpo.config.loading import load_config
from tpu_grpo.errors import InputError
from tpu_grpo.records import Task
from tpu_grpo.trainer.inputs.arguments import Supplied
from tpu_grpo.trainer.inputs.loading import load_inputs

ROWS = [{"id": n, "Question": f"{n}+1", "answer": [n + 1]} for n in range(6)]
HELLO = [{"role": "user", "content": "hello"}]


def read(tasks, *settings, eval_tasks=None):
    config = load_config(None, ["data.path=<python>", "eval.holdout=null", "eval.every=null", *settings])
    return support.single_source(config, supplied=Supplied(tasks, eval_tasks))


def test_objects_give_the_tasks_that_a_file_gives(tmp_path):
    (tmp_path / "rows.jsonl").write_text("\n".join(map(json.dumps, ROWS)))
    settings = ["data.task_ids=[0,1,2,3,5]", "eval.holdout=2", "eval.max_tasks=1"]
    expected = read(None, f"data.path={tmp_path}/rows.jsonl", *settings)
    assert list(map(len, expected)) == [3, 1]
    dataset = datasets.Dataset.from_list(ROWS)
    with_arrays = [row | {"answer": np.array(row["answer"])} for row in ROWS]
    for given in (ROWS, with_arrays, dataset, dataset.with_format("numpy"), read(ROWS)[0]):
        assert repr(read(given, *settings)) == repr(expected)


def test_a_datasets_transform_is_applied():
    dataset = datasets.Dataset.from_dict({"n": [1]}).with_transform(lambda rows: {"prompt": ["hello"] * len(rows["n"])})
    assert read(dataset)[0] == [Task("0", HELLO)]


def test_held_out_tasks():
    assert read(ROWS, "eval.path=<python>", eval_tasks=[Task(7, HELLO)])[1] == [Task("7", HELLO)]
    with pytest.raises(InputError, match=r"eval_tasks lived only in the Python program.*GRPOTrainer.*eval\.path"):
        read(ROWS, "eval.path=<python>")


@pytest.mark.parametrize(
    ("given", "message"),
    [
        (None, r"tasks lived only in the Python program.*GRPOTrainer.*data\.path"),
        ([], "tasks has no rows"),
        ("rows.jsonl", "named in the config"),
        ({"prompt": ["a"]}, "tasks is a dict"),
        (["a"], "row 1: found 'a' where a row should be"),
        ([{"prompt": "a"}, {"prompt": ""}], "tasks, row 2: 'prompt' is empty"),
        ([{"prompt": "a", 1: 2}], "Name each with text"),
        ([Task("a", HELLO), Task("a", HELLO)], "item 2: the id 'a'"),
        ([Task("a", [{"role": "robot", "content": "x"}])], "item 1: .*'robot'"),
        (datasets.DatasetDict(train=None, test=None), "the splits train, test"),
    ],
)
def test_faults(given, message):
    with pytest.raises(InputError, match=message):
        read(given)


def test_any_callable_is_a_reward():
    class Judge:
        async def __call__(self, completions):
            return [3] * len(completions)

    functions = {
        "<python>:a": lambda completions, answer: [each[0] for each in answer],
        "<python>:b": functools.partial(lambda completions, value: [value] * len(completions), value=2),
        "<python>:c": Judge(),
    }
    config = load_config(None, ["data.path=<python>", "eval.holdout=1", f"rewards={json.dumps(list(functions))}"])
    with contextlib.closing(load_inputs(config, supplied=Supplied(ROWS, functions=functions))) as inputs:
        (score,) = inputs.leading.rewards.score(support.completions([Task("t", HELLO, {"answer": [1]})], ["x"]))
    assert score.parts == {"a": 1, "b": 2, "c": 3}
    assert inputs.leading.rewards.weights == {"a": 1, "b": 1, "c": 1}
    with pytest.raises(InputError, match=r"reward 'a' lived only in the Python program.*GRPOTrainer"):
        load_inputs(config, supplied=Supplied(ROWS))
