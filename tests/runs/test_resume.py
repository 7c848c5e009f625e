import json
import shutil
from pathlib import Path

import numpy as np
import pytest

from tests import support, tiny
from tpu_grpo import cli
from tpu_grpo.config import loading
from tpu_grpo.config.loading import load_config
from tpu_grpo.config.yaml_text import parse_yaml
from tpu_grpo.errors import InputError
from tpu_grpo.runs.checkpoints import DamagedCheckpoint, read_record
from tpu_grpo.runs.folder import RunFolder, claim
from tpu_grpo.trainer.inputs.loading import fingerprints, load_inputs

SETTINGS = ["train.prompts_per_step=4", "rl.num_iterations=2", "run.checkpoint_every=1", "run.keep_checkpoints=3"]
FORMAT_1 = Path(__file__).parent / "format-1"


def train(folder, steps, *more):
    return cli.main(["train", f"run.dir={folder}", f"train.steps={steps}", *SETTINGS, *more])


@pytest.fixture(scope="module")
def whole(tmp_path_factory):
    folder = tmp_path_factory.mktemp("whole")
    assert train(folder, 4) == 0
    assert sorted(path.name for path in (folder / "checkpoints").iterdir()) == ["2", "3", "4"]
    return folder


@pytest.fixture
def copy(whole, tmp_path):
    return shutil.copytree(whole, tmp_path / "run")


def assert_same_run(folder, whole):
    assert support.untimed_metrics(folder) == support.untimed_metrics(whole)
    assert (folder / "samples.jsonl").read_text() == (whole / "samples.jsonl").read_text()
    np.testing.assert_equal(support.saved_arrays(folder, 4), support.saved_arrays(whole, 4))


def test_a_larger_step_count_continues_at_the_next_batch(whole, tmp_path, capsys):
    assert train(tmp_path, 2) == 0
    assert train(tmp_path, 4) == 0
    assert "Resuming after step 2" in capsys.readouterr().out
    assert_same_run(tmp_path, whole)


def test_a_start_parses_the_stored_config_once(copy, monkeypatch):
    parsed = []
    monkeypatch.setattr(loading, "parse_yaml", lambda text, source: parsed.append(source) or parse_yaml(text, source))
    assert train(copy, 5) == 0
    assert parsed.count(str(copy / "config.yaml")) == 1


def test_damaged_and_half_written_checkpoints_fall_back_with_a_warning(whole, copy, capsys):
    largest = max((copy / "checkpoints/4/params").rglob("*"), key=lambda path: path.is_file() * path.stat().st_size)
    data = bytearray(largest.read_bytes())
    data[len(data) // 2] ^= 1
    largest.write_bytes(data)
    shutil.rmtree(copy / "checkpoints/3/optimizer")
    (copy / "checkpoints/5.orbax-checkpoint-tmp").mkdir()
    with (copy / "metrics.jsonl").open("a") as file:
        file.write('{"step": 5, "lo')
    assert train(copy, 4) == 0
    output = capsys.readouterr()
    assert output.err.count("is damaged") == 2
    assert "5.orbax-checkpoint-tmp is half-written" in output.err
    assert "Resuming after step 2" in output.out
    assert_same_run(copy, whole)


@pytest.mark.parametrize(("fault", "message"), [("UNAVAILABLE: 503", "just now"), ("DATA_LOSS", "To start again")])
def test_a_run_that_cannot_read_any_checkpoint_stops_and_loses_nothing(copy, monkeypatch, capsys, fault, message):
    def files():
        return {path: path.read_bytes() for path in copy.rglob("*") if path.is_file()}

    def fail(*_):
        raise ValueError(fault)

    before = files()
    monkeypatch.setattr("orbax.checkpoint.StandardCheckpointer.restore", fail)
    assert train(copy, 5) == 1
    assert message in capsys.readouterr().err
    assert files() == before


def test_eval_warns_of_a_holdout_that_the_run_trained_on(copy, capsys):
    assert cli.main(["eval", str(copy), "eval.holdout=4", "eval.samples=8"]) == 0
    assert "4 of 4 evaluation prompts also occur in training" in capsys.readouterr().err
    assert cli.main(["eval", str(copy), "eval.holdout=4", "model.lora.rank=2"]) == 2
    assert "trained with model.lora (None)" in capsys.readouterr().err


@pytest.mark.full
def test_another_mesh_continues_the_run(whole, copy):
    shutil.rmtree(copy / "checkpoints/4")
    support.run("train", f"run.dir={copy}", "train.steps=4", *SETTINGS, devices=1)
    assert (copy / "samples.jsonl").read_text() == (whole / "samples.jsonl").read_text()
    found = support.saved_arrays(copy, 4)
    for key, expected in support.saved_arrays(whole, 4).items():
        np.testing.assert_allclose(found[key], expected, atol=1e-4, err_msg=key)


@pytest.mark.parametrize(
    ("change", "shown"),
    [
        ("data.system_prompt=a", "data.system_prompt: was None, now 'a'"),
        ("data.task_ids=[1,2]", "data set: was '36 tasks"),
        ("model.lora.rank=2", "model.lora: was None"),
        ("model.name=", "model.name: was 'toy'"),
    ],
)
def test_a_changed_run_is_refused_with_the_difference(whole, copy, capsys, checkpoint, change, shown):
    assert train(copy, 5, change + str(checkpoint("qwen3")) * change.endswith("=")) == 2
    assert shown in capsys.readouterr().err
    assert (copy / "config.yaml").read_text() == (whole / "config.yaml").read_text()


def test_new_settings_are_shown_and_recorded_only_if_a_step_uses_them(whole, copy, capsys):
    assert train(copy, 4, "rl.loss=gspo") == 0
    assert "rl.loss: was 'dapo', now 'gspo'" in capsys.readouterr().err
    assert (copy / "config.yaml").read_text() == (whole / "config.yaml").read_text()
    folder = RunFolder(str(copy))
    config = folder.config(["rl.loss=gspo", "train.steps=5"])
    folder.continue_with(config, 4, fingerprints(load_inputs(config)), {})
    assert "from step 5 on:\n  rl.loss: was 'dapo', now 'gspo'" in capsys.readouterr().out
    assert folder.config().rl.loss == "gspo"


def test_a_finished_run_without_its_checkpoints_keeps_its_logs(whole, copy, capsys):
    shutil.rmtree(copy / "checkpoints")
    assert train(copy, 4) == 2
    assert "would replace its logs" in capsys.readouterr().err
    assert (copy / "metrics.jsonl").read_text() == (whole / "metrics.jsonl").read_text()


def test_a_model_folder_may_move(tmp_path):
    def start(model):
        with claim(load_config(None, [f"model.name={model}", f"run.dir={tmp_path}"]), {}) as folder:
            folder.metrics.append([{"step": 1}])

    start("/disk/base")
    start("/mount/base")
    with pytest.raises(InputError, match="was '/disk/base', now '/disk/tuned'"):
        start("/disk/tuned")


def test_the_fingerprints_notice_an_edit_inside_the_model_folder(tmp_path):
    def current():
        inputs = load_inputs(load_config(None, [f"model.name={tmp_path}"]))
        return fingerprints(inputs)

    tiny.write(tmp_path, "llama3")
    before = current()
    (tiny.write(tmp_path, "llama3", rope_theta=7.0) / "chat_template.jinja").write_text("{{ messages[0].content }}")
    assert [key for key, value in current().items() if value != before[key]] == ["RoPE", "chat template"]


def test_a_record_that_lacks_a_key_is_damaged(copy):
    file = copy / "checkpoints/4/progress/metadata"
    record = json.loads(file.read_text())
    del record["position"]
    file.write_text(json.dumps(record))
    with pytest.raises(DamagedCheckpoint, match="lacks its position"):
        read_record(RunFolder(str(copy)).checkpoints / "4", record["checksums"]["base"])


def test_a_later_format_is_refused_and_left_alone(copy, capsys):
    record = copy / "checkpoints/4/progress/metadata"
    record.write_text(json.dumps(json.loads(record.read_text()) | {"format_version": 2}))
    assert train(copy, 5) == 2
    assert "format version 2" in capsys.readouterr().err
    assert record.exists()


def test_a_run_folder_of_format_1_opens_whole(tmp_path, monkeypatch, capsys):
    """Never regenerate this folder: it stands for what users have stored."""
    monkeypatch.chdir(shutil.copytree(FORMAT_1, tmp_path / "copy"))
    stored = support.records(Path("run/metrics.jsonl"))
    assert cli.main(["report", "run"]) == 0
    assert cli.main(["train", "run/config.yaml", "train.steps=3"]) == 0
    assert "Resuming after step 2" in capsys.readouterr().out
    *kept, last = support.records(Path("run/metrics.jsonl"))
    assert kept == stored
    assert last["step"] == 3
    assert last["verification/reward"] is not None, "the history was restored"
