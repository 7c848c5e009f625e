"""Lines that something else wrote into a run's logs."""

import json
import shutil
from pathlib import Path

import pytest

from tpu_grpo import cli
from tpu_grpo.errors import RunError
from tpu_grpo.runs.folder import RunFolder

ANYWHERE = [
    "[1, 2]",
    "7",
    "null",
    '{"note": "hi"}',
    '{"step": "3"}',
    '{"step": 1, "note": "hi"}',
    "[" * 100_000,
    "text",
]
EVALUATION = {"step": 2, "settings": "b77b32e8584c5ecf", "pass_reward": 1.0}
FOREIGN = [(log, line) for log in ("metrics", "samples", "eval") for line in ANYWHERE] + [
    ("metrics", '{"step": 1, "loss": [1]}'),
    ("samples", '{"step": 1, "group": 0, "task_id": "1", "prompt": 3, "completion": "", "reward": "high"}'),
    ("eval", json.dumps(EVALUATION | {"tasks": []})),
    ("eval", json.dumps(EVALUATION | {"tasks": [{"id": "0", "reward": [1] * n, "rewards": {}} for n in (1, 2)]})),
]


@pytest.fixture
def run(tmp_path):
    return shutil.copytree(Path(__file__).parent / "format-1/run", tmp_path / "run")


def append(path, line):
    path.write_text(f"{path.read_text()}{line}\n")
    return path.read_text().count("\n")


@pytest.mark.parametrize(("log", "line"), FOREIGN, ids=lambda value: value[:24])
def test_a_foreign_line_is_one_message_that_says_where(run, capsys, log, line):
    where = f"{log}.jsonl, line {append(run / f'{log}.jsonl', line)}, is"
    assert cli.main(["report", str(run)]) == 1
    (message,) = capsys.readouterr().err.splitlines()
    assert where in message
    folder = RunFolder(str(run))
    with pytest.raises(RunError, match=where):
        folder.continue_with(folder.config(), 2, json.loads((run / "identity.json").read_text()), {})


def test_odd_lines_of_the_right_form_leave_a_report(run):
    (run / "metrics.jsonl").write_text('{"step": 1, "entropy": NaN, "grad_norm": Infinity}\n')
    append(run / "eval.jsonl", json.dumps(EVALUATION | {"tasks": [{"id": "9", "reward": [1], "rewards": {}}] * 2}))
    assert cli.main(["report", str(run)]) == 0
    assert "No verdict" in (run / "report.html").read_text()
