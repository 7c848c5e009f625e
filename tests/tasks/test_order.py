"""The order of a mix of sources, across stops and across changes of its tasks."""

import collections
import dataclasses
import json
import random

import numpy as np
import pytest

from tests.scripted import PLAIN, tokenizer
from tpu_grpo.records import Task
from tpu_grpo.runs import earlier_releases
from tpu_grpo.tasks.history import History
from tpu_grpo.tasks.order import Place
from tpu_grpo.tasks.prompts import PromptBuilder
from tpu_grpo.tasks.stream import Supply, TaskPreparer, TaskStream

PROMPTS = PromptBuilder(tokenizer(PLAIN))
SEED = 2**40 + 5
LONG = "Q" * 50


def supply(name, texts, weight=1, shuffle=True, origin=None):
    """Its tasks are numbered by position, as a file's without ids are."""
    tasks = [Task(str(i), [{"role": "user", "content": str(text)}]) for i, text in enumerate(texts)]
    return {name: Supply(tasks, TaskPreparer(PROMPTS, 20, source=name), weight, shuffle, origin or name)}


def start(supplies, after=None):
    """A new stream, from the places of an earlier one as a checkpoint's JSON gives them back."""
    stored = json.dumps({name: dataclasses.asdict(place) for name, place in after.places.items()} if after else {})
    return TaskStream(supplies, SEED, History(1), {name: Place(**each) for name, each in json.loads(stored).items()})


def step(stream, used, ahead=0):
    drawn = stream.draw(used + ahead, ())[:used]
    stream.end_step(used)
    return [(ready.source, ready.task.question) for ready in drawn]


def of(source, drawn):
    return [text for name, text in drawn if name == source]


@pytest.mark.parametrize("weights", [(3, 1, 0), (1, 1, 1), (0.7, 0.2, 0.1), (1e308, 1e308, 1e306), (1, 100, 7)])
def test_no_source_is_ever_a_whole_task_from_its_share(weights):
    supplies = (
        supply("a", [1, LONG, LONG], weights[0]) | supply("b", range(50), weights[1]) | supply("c", "xy", weights[2])
    )
    drawn = step(start(supplies), 300)
    counts = np.cumsum([[name == each for each in "abc"] for name, _ in drawn], axis=0)
    shares = np.divide(weights, max(weights)) / np.divide(weights, max(weights)).sum()
    assert abs(counts - np.arange(1, 301)[:, None] * shares).max() < 1
    assert all(count for count, weight in zip(counts[-1], weights, strict=True) if weight)


def test_each_source_has_its_own_epochs_in_the_order_that_it_would_have_alone():
    stream = start(supply("small", range(5), 3) | supply("large", range(40)))
    drawn = step(stream, 80)
    orders = [np.random.RandomState([256, 5, epoch]).permutation(5) for epoch in range(12)]  # as released
    assert of("small", drawn) == list(map(str, np.concatenate(orders)))
    assert of("large", drawn) == list(map(str, np.random.RandomState([256, 5, 0]).permutation(40)[:20]))
    assert stream.epochs_done == {"small": 12, "large": 0.5}


@pytest.mark.parametrize("seed", range(8))
def test_a_stop_after_any_step_changes_nothing(seed):
    rng, supplies = random.Random(seed), {}
    for name in "abc":  # with copies and long prompts
        texts = [0, *rng.choices([*range(6), LONG], k=rng.randrange(12))]
        supplies |= supply(name, texts, rng.choice([0.3, 1, 2]), rng.random() < 0.7)
    whole, stopped = start(supplies), start(supplies)
    for _ in range(20):
        used, stopped = rng.randrange(1, 9), start(supplies, stopped)
        assert step(stopped, used, rng.randrange(20)) == step(whole, used)
        assert stopped.epochs_done == pytest.approx(whole.epochs_done)


def test_a_new_weight_holds_at_once_and_keeps_each_place():
    def mix(a, b):
        return supply("a", range(500), a) | supply("b", range(500), b)

    first = start(mix(99, 1))
    before, after = step(first, 200), step(start(mix(1, 1), first), 20)
    assert abs(len(of("b", after)) - 10) <= 1
    assert len(set(before + after)) == 220


@pytest.mark.parametrize("shuffle", [True, False])
def test_after_a_change_of_rows_the_epoch_goes_on_with_the_tasks_not_yet_drawn(shuffle):
    first = start(supply("", range(30), shuffle=shuffle))
    seen = of("", step(first, 42))[30:]
    gone = [seen[0], next(str(i) for i in range(30) if str(i) not in seen)]
    texts = ["new", *(str(i) for i in range(30) if str(i) not in gone), "newer"]
    changed = supply("", texts, shuffle=shuffle)
    rest, second = [text for text in texts if text not in seen], start(changed, first)
    drawn = of("", step(second, 7))
    drawn += of("", step(start(changed, second), len(rest) - 7 + len(texts)))  # and a second stop within that epoch
    assert collections.Counter(drawn[: len(rest)]) == collections.Counter(rest)
    assert sorted(drawn[len(rest) :]) == sorted(texts)
    assert shuffle or drawn == rest + texts


def test_a_source_keeps_its_place_under_a_new_name_and_a_new_one_starts_afresh():
    whole, first = start(supply("", range(9), origin="file")), start(supply("", range(9), origin="file"))
    expected = of("", step(whole, 9))
    step(first, 4)
    drawn = step(start(supply("other", range(9)) | supply("named", range(9), origin="file"), first), 10)
    assert (of("named", drawn), of("other", drawn)) == (expected[4:], expected[:5])


@pytest.mark.parametrize("position", [0, 4, 9, 31])
def test_a_checkpoint_with_only_a_position_goes_on_from_there(position):
    supplies = supply("new", range(9)) | supply("old", range(9))
    places = earlier_releases.places(position, supplies, {"old": ""}, SEED)
    drawn = step(TaskStream(supplies, SEED, History(1), places), 24)
    alone = of("", step(start(supply("", range(9))), position + 12))
    assert (of("new", drawn), of("old", drawn)) == (alone[:12], alone[position:])
