import copy
import gc
import inspect
import json
import random
import tracemalloc

import numpy as np
import pytest

from tpu_grpo.errors import InputError
from tpu_grpo.records import Episode, Group, Task
from tpu_grpo.runs.metrics import group_metrics
from tpu_grpo.tasks.history import History, TaskHook, self_verification

VERIFY = TaskHook(self_verification, {})


def task(id, **columns):
    return Task(id, [{"role": "user", "content": f"question {id}"}], columns)


def group(source, *rewards):
    return Group(source, tuple(Episode((), f"reply {{{i}}}", reward) for i, reward in enumerate(rewards)))


def history_of(*groups, size=100):
    history = History(size)
    history.record(groups)
    return history


@pytest.mark.parametrize(
    "exclude", [[7], ["7"], {7}, ("7",), 7, "7", [7.0], np.int64(7), np.array([7]), {7: "x"}.keys()]
)
def test_exclusions_are_any_collection_of_ids_and_nothing_is_removed(exclude):
    history = history_of(group(task("7"), 1, 0), group(task("77"), 1))
    assert {history.sample(random.Random(seed), exclude).task_id for seed in range(20)} == {"77"}
    assert len(history) == 3


def test_a_marked_task_judges_a_past_rollout_and_cannot_see_its_reward():
    marked = task("m", self_verify=True, answer="own")
    before = copy.deepcopy(marked)
    built = VERIFY(marked, history_of(group(task("7"), 0.375, None)), (0,))
    assert "question 7" in built.question
    assert "reply {0}" in built.question
    assert "375" not in json.dumps(built.messages)
    assert (built.columns["true_reward"], built.columns["answer"]) == (0.375, "0")
    assert marked == before
    assert len(history_of(group(built, 1, 1))) == 0


@pytest.mark.parametrize("exclude", [[7, 8], "7, 8", '["7", "8"]'])
def test_an_empty_or_excluded_history_gives_the_plain_task(exclude):
    marked, history = (
        task("m", self_verify="TRUE", exclude=exclude),
        history_of(group(task("7"), 1), group(task("8"), 1)),
    )
    assert VERIFY(marked, History(4), (0,)) == marked
    assert VERIFY(marked, history, (0,)) == marked
    assert VERIFY(task("p", self_verify="false"), history, (0,)) == task("p", self_verify="false")


def test_a_template_may_have_other_braces_and_must_show_the_completion():
    marked, history = task("m", self_verify=True), history_of(group(task("{completion}"), 1))
    built = TaskHook(self_verification, {"template": r"{prompt}|{completion}|\boxed{}"})(marked, history, ())
    assert built.question == r"question {completion}|reply {0}|\boxed{}"
    with pytest.raises(InputError, match="must hold"):
        TaskHook(self_verification, {"template": "{answer}"})(task("plain"), History(1), ())


def bytes_held():
    """What this file and the history's allocated and still hold. Other tests leave threads that allocate too."""
    gc.collect()  # also empties the interpreter's free lists, which keep up to 2,000 tuples of each length
    ours = [tracemalloc.Filter(True, file) for file in (__file__, inspect.getfile(History))]
    return sum(trace.size for trace in tracemalloc.take_snapshot().filter_traces(ours).traces)


def growth(history):
    tracemalloc.start()
    try:
        for step in range(3000):
            history.record([group(task(str(step)), 1.0, 0.0)])
            if step == 500:
                before = bytes_held()
        return bytes_held() - before
    finally:
        tracemalloc.stop()


def test_memory_is_flat():
    assert growth(history := History(64)) < 2_000
    assert len(history) == 64
    assert growth(History(10**6)) > 200_000  # the measure sees a history that does grow


def test_a_hook_works_on_a_copy_with_its_own_random_stream():
    def generate(task, history, rng, top):
        task.messages[0]["content"] = str(rng.randrange(top))
        return task

    hook, source = TaskHook(generate, {"top": 10**9}), task("1")
    questions = [hook(source, History(1), seed).question for seed in [(0, 1), (0, 2), (0, 1)]]
    assert questions[0] == questions[2] != questions[1]
    assert source == task("1")


@pytest.mark.parametrize(
    ("function", "message"),
    [(lambda *_: 1 / 0, "task '1'.*ZeroDivision"), (lambda *_: None, "must return a Task"), (lambda _: 0, "must take")],
)
def test_a_wrong_hook_is_a_clear_error(function, message):
    with pytest.raises(InputError, match=message):
        TaskHook(function, {})(task("1"), History(1), ())


def verdicts(hook, history):
    return [hook(task("m", self_verify=True), history, (seed,)).columns["answer"] for seed in range(400)]


def test_balanced_draws_are_half_wrong_however_few_rollouts_are():
    balanced, history = TaskHook(self_verification, {"balanced": True}), history_of(group(task("7"), *[1] * 49, 0.5))
    assert verdicts(VERIFY, history).count("0") < 20
    assert 170 < verdicts(balanced, history).count("0") < 230
    assert set(verdicts(balanced, history_of(group(task("7"), 1)))) == {"1"}
    with pytest.raises(InputError, match="true or false"):
        verdicts(TaskHook(self_verification, {"balanced": "no"}), history)


def test_plain_draws_use_the_random_stream_as_stored_runs_did():
    history = history_of(group(task("7"), 0, 1))
    assert verdicts(VERIFY, history) == [str(int(random.Random(repr((i,))).random() * 2)) for i in range(400)]


def test_balanced_accuracy_gives_a_constant_guess_one_half():
    def judged(true_reward, *rewards):
        hook = TaskHook(self_verification, {"pass_reward": 0.5})
        return group(hook(task("m", self_verify=True), history_of(group(task("7"), true_reward)), ()), *rewards)

    def accuracy(*groups):
        return group_metrics(groups)["verification/balanced_accuracy"]

    assert accuracy(judged(1, 1, 1), judged(0.5, 1, 1), judged(0, 0, 0), group(task("plain"), 1)) == 0.5
    assert accuracy(judged(0.5, 0.5, None), judged(0.25, 1, 0, 0, 0.25)) == (1 / 2 + 1 / 4) / 2, "unscored is wrong"
    assert accuracy(judged(1, 1, 0)) is None
