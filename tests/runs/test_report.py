"""The report's answers to "why", from logs that are written here."""

import dataclasses
import json

import numpy as np
import pytest
from bs4 import BeautifulSoup

from tests import support
from tpu_grpo.config.loading import load_config
from tpu_grpo.records import Episode, Group, Task, Trajectory
from tpu_grpo.runs.difficulty import groups_line
from tpu_grpo.runs.evaluations.afterwards import save_result
from tpu_grpo.runs.evaluations.statistics import Evaluation
from tpu_grpo.runs.evaluations.store import Evaluated
from tpu_grpo.runs.folder import RunFolder
from tpu_grpo.runs.metrics import sample_records
from tpu_grpo.runs.pages.report import write_report

HOSTILE = "</pre></td><script>alert(1)</script><img src=x>{{7*7}}&lt;"
MARKS = {"repeat": {"r": 1.0}, "last-letter": {"r": 1.0}}


@pytest.fixture
def folder(tmp_path):
    run = RunFolder(str(tmp_path))
    run.record(load_config("mix", [f"run.dir={tmp_path}"]))
    run.write_identity({"run id": "first"})
    return run


def group(task_id, rewards, text="reply", tokens=1, source="repeat", label="r", **more):
    trajectory = Trajectory.single_turn([1], [2] * tokens)
    episodes = [Episode((trajectory,), f"{text} {x}", x, {label: x}, **more) for x in rewards]
    return Group(Task(task_id, [{"role": "user", "content": f"prompt {task_id}"}]), tuple(episodes), source)


def log_step(folder, step, *groups, answer="42"):
    folder.metrics.append([{"step": step, "reward/mean": 0.5}])
    folder.groups.append([groups_line(step, groups, MARKS)])
    for number, each in enumerate(groups):
        folder.samples.append(sample_records(step, number, each, answer, [-0.707, 0.707] * 8))


def evaluated(step, *groups, name="words", answer="42"):
    tasks = [
        {"id": g.task.id, "reward": [e.reward for e in g.episodes], "rewards": g.episodes[0].reward_parts}
        for g in groups
    ]
    samples = [line for number, each in enumerate(groups) for line in sample_records(step, number, each, answer)]
    return Evaluated(Evaluation(step, "s", 1.0, tasks, weights={"r": 1.0}, set=name), samples)


def page(folder):
    return BeautifulSoup(write_report(folder).read_text(), "html.parser")


def words(element):
    return " ".join(element.get_text(" ").split())


def under(soup, summary):
    return next(each.parent for each in soup("summary") if words(each).startswith(summary))


def test_a_sample_shows_each_reward_the_answer_the_advantage_and_the_reason(folder):
    log_step(folder, 1, group("7", [0.25, 1], reasons={"r": "too short"}))
    shown = under(page(folder), "Step 1, repeat, task 7")
    assert words(shown.find(class_="task")) == "user prompt 7 expected answer 42"
    assert words(shown.find(class_="sample")) == "reward 0.25 advantage -0.707 r 0.25 1 tokens reply 0.25 r: too short"


def test_tasks_that_are_always_or_never_solved_have_their_share_of_the_tokens(folder):
    others = group("easy", [0, 1], source="last-letter"), group("failing", [1, None]), group("lost", [None, None])
    log_step(
        folder, 1, group("easy", [1, 1], tokens=5), group("hard", [0, 0.5], tokens=20), group("new", [0, 0]), *others
    )
    log_step(folder, 2, group("easy", [1, 1], tokens=5), group("new", [1, 1], tokens=16))
    soup = page(folder)
    always, never = under(soup, "Always solved"), under(soup, "Never solved")
    assert "1 task, which took 20% of" in words(always.summary) and "2 tasks, which took 42% of" in words(never.summary)
    assert list(map(words, always("tr")[1:])) == ["repeat, easy prompt easy 2 20%"]
    assert list(map(words, never("tr")[1:])) == ["repeat, hard prompt hard 1 40%", "repeat, lost prompt lost 1 2%"]
    folder.write_identity({"data changes": [{"step": 1, "source": "repeat", "was": "a", "now": "b"}]})
    assert [words(row).split()[1] for row in under(page(folder), "Always solved")("tr")[1:]] == ["new", "easy"]


def test_a_typical_task_is_shown_before_at_the_best_and_after(folder):
    (folder.checkpoints / "5").mkdir(parents=True)
    for step, rewards in [(0, [0, 0, 0, 0]), (5, [1, 1, 1, 1]), (7, [0, 0, 0, 0]), (9, [0, 1, 0.5, 0.2])]:
        folder.evaluations.add([evaluated(step, *(group(f"t{i}", [x], f"at {step}") for i, x in enumerate(rewards)))])
    soup = page(folder)
    sides = under(soup, "Task t2, before and after")("section")
    assert [(words(each.h4), words(each.pre)) for each in sides] == [
        ("Step 0, the base model", "at 0 0"),
        ("Step 5, the best", "at 5 1"),
        ("Step 9", "at 9 0.5"),
    ]
    table = soup.find("h3").find_next("table")
    assert list(map(words, table.thead("th"))) == ["step", "reward", "pass@1", "unscored samples"]
    assert [words(row.td).split()[0] for row in table("tr")[1:]] == ["0.000", "1.000", "0.000", "0.425"]
    assert words(table.find(class_="best").th) == "5 best"


def test_a_saved_result_is_shown_with_its_settings_for_this_run_only(folder):
    results = [evaluated(step, *(group(str(i), [step / 9]) for i in range(8))) for step in (0, 9)]
    for _ in range(2):
        save_result(folder, folder.config(["eval.temperature=0"]), results)
    save_result(folder, folder.config(), results[:1])
    soup = page(folder)
    assert words(soup).count("eval-results/") == 2
    shown = words(under(soup, "Step 9, on"))
    assert "eval.temperature: was None, now 0.0" in shown and "Verdict on words: improved" in shown
    folder.write_identity({"run id": "second"})
    assert "eval-results/" not in words(page(folder))


def test_the_page_says_what_makes_a_verdict_doubtful(folder):
    def line(step, settings, **more):
        evaluation, samples = evaluated(step, *(group(str(i), [step / 9]) for i in range(8)))
        return Evaluated(dataclasses.replace(evaluation, settings=settings, **more), samples)

    folder.evaluations.add([line(0, "old"), line(3, "new"), line(9, "new", overlap=5)])
    save_result(folder, folder.config(), [line(0, "new"), line(9, "new")], as_best=True)
    soup = page(folder)
    verdict = words(soup.find(class_="note"))
    assert "from 0.333 at step 3" in verdict and "It starts at step 3, since the tasks or settings changed" in verdict
    assert "5 of the 8 prompts also occur in training" in verdict
    rows = [words(row).split()[0] for row in soup.find("h3").find_next("table")("tr")[1:]]
    assert rows == ["0", "The", "3", "9"]
    assert "its score is optimistic" in words(under(soup, "Step 9, on"))


def test_all_text_stays_text(folder):
    turns = ({"role": HOSTILE, "content": HOSTILE}, {"role": "assistant", "content": "", "tool_calls": [HOSTILE]})
    odd = group(HOSTILE, [0, 0], HOSTILE, label=HOSTILE, reasons={HOSTILE: HOSTILE}, error=HOSTILE)
    log_step(folder, 1, odd, group("turns", [1, 1], messages=turns), answer=HOSTILE)
    folder.metrics.append([{"step": 2, f"rewards/{HOSTILE}": 1, "rewards/r": 1}])
    results = [evaluated(step, odd, group("other", [step, step]), answer=HOSTILE) for step in (0, 1)]
    folder.evaluations.add(results)
    folder.write_identity({"data changes": [{"step": 0, "source": HOSTILE, "was": HOSTILE, "now": None}]})
    save_result(folder, folder.config([f"data.system_prompt={HOSTILE}"]), results)
    soup = page(folder)
    assert not soup(["script", "img", "a", "link"])
    assert soup.get_text().count(HOSTILE) > 20 and "49" not in words(under(soup, "Step 1, repeat"))


@pytest.mark.full
@pytest.mark.parametrize(
    "text", ["Let me think again. " * 5000, support.slow('"\x00\u202e' * 3000)], ids=["long", "escaped"]
)
def test_the_page_stays_under_5_mb_after_5000_steps(folder, text):
    rng, steps = np.random.default_rng(0), range(1, 5001)
    keys = ["reward/mean", "length/mean", "length/max", "entropy", "kl", "logprob_gap/mean", "grad_norm", "time/update"]
    keys += [f"sources/{name}/{key}" for name in MARKS for key in ("reward", "length", "equal_fraction")]
    keys += [f"rewards/{i}" for i in range(30)]
    folder.metrics.append(
        {"step": step} | dict(zip(keys, rng.random(len(keys)).tolist(), strict=True)) for step in steps
    )
    folder.groups.append(
        groups_line(step, [group(f"{step}-{i}", [i % 2] * 2) for i in range(4)], MARKS) for step in steps
    )
    long = [group(text, [0, 1] * 4, text, source=name, reasons={"r": text[:2000]}) for name in MARKS]
    shown = np.linspace(1, 5000, 24).round().astype(int).tolist()
    with open(folder.path / "samples.jsonl", "w") as file:
        for step, (number, each) in ((step, pair) for step in shown for pair in enumerate(long)):
            file.writelines(json.dumps(line) + "\n" for line in sample_records(step, number, each, text, [0] * 8))
    for step in range(0, 5001, 50):
        groups = long[:1] if step in (0, 5000) else [group(text[:9], [0, 1] * 4)]
        folder.evaluations.add([evaluated(step, *groups, name=name) for name in "abcd"])
    for samples in range(1, 6):
        save_result(folder, folder.config([f"eval.samples={samples}"]), [evaluated(step, *long) for step in (0, 5000)])
    html = write_report(folder).read_text()
    assert len(html.encode()) < 5_000_000
    assert "<summary>Step 5000, repeat" in html and "<summary>Step 1, repeat" in html
    assert "characters left out" in html and ("before and after" in html or "\x00" in text)
