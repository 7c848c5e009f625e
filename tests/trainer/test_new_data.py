"""A run whose tasks change: what is refused, what is recorded, and which tasks stay held out. No model is loaded."""

import json

import pytest

from tpu_grpo.config.loading import load_config
from tpu_grpo.errors import InputError
from tpu_grpo.records import Task
from tpu_grpo.runs.folder import RunFolder, claim
from tpu_grpo.trainer.inputs.arguments import Supplied
from tpu_grpo.trainer.inputs.loading import fingerprints, load_inputs

ROWS = [f"{letter}{count}=" for letter in "abcd" for count in range(1, 7)]
ACCEPT = "run.accept_new_data=true"
ONE, TWO = "{name: one, path: rows.csv}", "{name: two, path: more.csv, system_prompt: '8'}"


@pytest.fixture
def start(tmp_path, monkeypatch):
    """Starts or resumes the run on these rows, as far as its folder goes, and logs one more step."""
    monkeypatch.chdir(tmp_path)
    (tmp_path / "more.csv").write_text("prompt,answer\ne1=,e\nf1=,f\n")

    def run(rows, *settings, back_to=None, supplied=None):
        (tmp_path / "rows.csv").write_text("prompt,answer\n" + "".join(f"{row},a\n" for row in rows))
        path = [] if any(each.startswith("data.sources=") for each in settings) else ["data.path=rows.csv"]
        config = load_config(None, ["run.dir=run", "eval.holdout=5", *path, *settings])
        inputs = load_inputs(config, supplied=supplied)
        with claim(config, fingerprints(inputs)) as folder:
            step = len(list(folder.metrics.read())) if back_to is None else back_to
            folder.continue_with(config, step, fingerprints(inputs), inputs.holdouts)
            folder.metrics.append([{"step": step + 1}])
        return inputs

    return run


def files(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def questions(source):
    return {task.question for task in source.tasks}


def changes():
    found = RunFolder("run").data_changes()
    return [
        (each["step"], each["source"], *(text and text.split()[0] for text in (each["was"], each["now"])))
        for each in found
    ]


def test_new_tasks_are_accepted_only_on_request_and_only_once(start, tmp_path, capsys):
    trained = start(ROWS).leading.tasks
    fewer, before = [row for row in ROWS if row != trained[0].question], files(tmp_path / "run")
    with pytest.raises(InputError, match=r"was '19 tasks.* now '18 tasks.*\n.*add run.accept_new_data=true"):
        start(fewer)
    with pytest.raises(InputError, match=r"run.seed: was 0, now 1(.|\n)*Restore those settings"):
        start(fewer, ACCEPT, "run.seed=1")
    assert files(tmp_path / "run") == before
    run_id = RunFolder("run").fingerprint("run id")
    start(fewer, ACCEPT)
    assert "from step 2 on:\n  data set: was '19 tasks" in capsys.readouterr().out
    start(fewer)
    assert changes() == [(1, "", "19", "18")]
    assert (RunFolder("run").fingerprint("run id"), RunFolder("run").config().run.accept_new_data) == (run_id, False)
    with pytest.raises(InputError, match="holds a different run"):
        start(ROWS)


def test_a_change_is_dated_anew_if_the_run_goes_back_before_it(start):
    for _ in range(3):
        start(ROWS)
    start([*ROWS, "e2="], ACCEPT)
    start([*ROWS, "e2="], back_to=1)
    assert changes() == [(1, "", "19", "20")]


def test_the_held_out_tasks_stay_the_same_when_every_row_gets_another_number(start):
    first = start(ROWS)
    held_out, bad = first.sets[""].tasks, first.leading.tasks[3].question
    rows = ["e5=", *(row for row in reversed(ROWS) if row != bad), held_out[0].question]
    for inputs in (start(rows, ACCEPT), start(rows)):
        assert inputs.sets[""].tasks == held_out
        assert questions(inputs.leading) == questions(first.leading) - {bad} | {"e5="}


def test_a_held_out_row_that_is_removed_leaves_the_set_and_none_takes_its_place(start):
    first = start(ROWS)
    gone, *kept = first.sets[""].tasks
    inputs = start([row for row in ROWS if row != gone.question], ACCEPT)
    assert (inputs.sets[""].tasks, questions(inputs.leading)) == (kept, questions(first.leading))
    with pytest.raises(InputError, match="None of the tasks that the run has held out is left"):
        start(questions(first.leading), ACCEPT)


def test_tasks_that_were_trained_on_are_never_held_out(start):
    start(ROWS)
    with pytest.raises(InputError, match="may have trained on the tasks that it would hold out"):
        start(ROWS, ACCEPT, "eval.holdout=8")
    start(ROWS, ACCEPT, "eval.holdout=null")
    with pytest.raises(InputError, match="may have trained on the tasks that it would hold out"):
        start(ROWS, ACCEPT)


def test_a_run_without_a_record_of_its_holdout_makes_one_from_its_earlier_data(start, tmp_path):
    held_out = start(ROWS).sets[""].tasks
    (tmp_path / "run/holdout.json").unlink()
    with pytest.raises(InputError, match="first resume it with its earlier data"):
        start(["e5=", *ROWS], ACCEPT)
    start(ROWS)
    assert start(["e5=", *ROWS], ACCEPT).sets[""].tasks == held_out


def test_a_run_of_one_file_may_become_a_mix_and_keeps_its_holdout(start):
    held_out = start(ROWS).sets[""].tasks
    start(ROWS, f"data.sources=[{ONE}]")
    assert changes() == []
    with pytest.raises(InputError, match="data set of two: was None"):
        start(ROWS, f"data.sources=[{ONE}, {TWO}]", "eval.source=one")
    assert start(["e5=", *ROWS], f"data.sources=[{TWO}, {ONE}]", "eval.source=one", ACCEPT).sets[""].tasks == held_out
    start(ROWS, f"data.sources=[{TWO}]", "eval.holdout=null", ACCEPT)
    assert changes() == [(2, "two", None, "2"), (2, "one", "19", "20"), (3, "one", "20", None)]
    with pytest.raises(InputError, match=r"data.system_prompt of two: was '8', now '7'"):
        start(ROWS, f"data.sources=[{TWO}]", "eval.holdout=null", "data.sources.two.system_prompt=7", ACCEPT)


def test_a_set_cannot_move_to_a_source_with_another_prompt(start):
    settings = [f"data.sources=[{ONE}, {TWO}]", "eval.holdout=null", "eval.path=more.csv"]
    start(ROWS, *settings, "eval.source=one")
    with pytest.raises(InputError, match=r"eval.source: was 'one', now 'two'"):
        start(ROWS, *settings, "eval.source=two", ACCEPT)


def test_rows_that_differ_only_in_an_object_are_held_out_again(start, tmp_path):
    tasks = [Task(str(i), [{"role": "user", "content": "a"}], {"answer": "a", "game": object()}) for i in range(9)]
    (tmp_path / "hook.py").write_text("def same(task, history, rng): return task")
    settings = ["data.path=<python>", "data.task_hook=hook.py:same"]
    first, again = (start([], *settings, supplied=Supplied(tasks)) for _ in range(2))
    assert (len(again.leading.tasks), again.sets[""].tasks) == (4, first.sets[""].tasks)
    assert json.loads((tmp_path / "run/holdout.json").read_text())[""]["holdouts"]["5"]["by"] == "id and prompt"


def test_a_source_with_a_new_name_and_path_is_known_by_its_rows(start, tmp_path):
    first = start(ROWS)
    (tmp_path / "clean.csv").write_text("prompt,answer\ne5=,a\n" + "".join(f"{row},a\n" for row in ROWS))
    moved = start([], "data.sources=[{name: clean, path: clean.csv}]", ACCEPT)
    assert moved.sets[""].tasks == first.sets[""].tasks


@pytest.mark.parametrize("meanwhile", [[], [f"data.sources=[{TWO}]", ACCEPT]], ids=["at once", "later"])
def test_the_rows_of_a_dropped_source_get_no_holdout_under_another_name(start, tmp_path, meanwhile):
    start(ROWS, "eval.holdout=null")
    start(ROWS, "eval.holdout=null", *meanwhile)
    (tmp_path / "clean.csv").write_text((tmp_path / "rows.csv").read_text())
    with pytest.raises(InputError, match="may have trained on the tasks that it would hold out"):
        start([], f"data.sources=[{TWO}, {{name: clean, path: clean.csv}}]", "eval.source=clean", ACCEPT)


def test_a_new_source_may_have_a_holdout_and_an_old_one_a_smaller(start):
    first = start(ROWS).sets[""].tasks
    sets = "eval.sets=[{name: one, holdout: 3}, {name: two, holdout: 1}]"
    inputs = start(["e5=", *ROWS], f"data.sources=[{ONE}, {TWO}]", "eval.holdout=null", sets, ACCEPT)
    assert (inputs.sets["one"].tasks, len(inputs.sets["two"].tasks)) == (first[:3], 1)


def test_a_kill_between_the_identity_and_the_config_of_a_renamed_source_loses_nothing(start, tmp_path):
    start(ROWS)
    config = (tmp_path / "run/config.yaml").read_text()
    for next_start in ([f"data.sources=[{ONE}]"], []):
        start(ROWS, f"data.sources=[{ONE}]")
        (tmp_path / "run/config.yaml").write_text(config)
        start(ROWS, *next_start)
    assert changes() == []


def test_only_a_source_that_has_had_a_weight_counts_as_training(start):
    settings = [f"data.sources=[{ONE}, {TWO}]", "eval.holdout=null", "eval.path=more.csv", "eval.source=two"]
    runs = [start(ROWS, *settings, f"data.sources.two.weight={weight}") for weight in (0, 0, 1, 0, 0)]
    assert [inputs.usable_sets()[""].overlap for inputs in runs] == [0, 0, 2, 2, 2]
