"""`run.profile_steps`, with JAX's real profiler."""

import subprocess
import sys

import jax
import pytest

from tests import support
from tests.runs.test_object_store import emulated  # noqa: F401
from tpu_grpo import GRPOTrainer
from tpu_grpo.config.loading import load_config
from tpu_grpo.errors import InputError
from tpu_grpo.runs.profiler import check_profile_steps, profiled
from tpu_grpo.system import devices
from tpu_grpo.system.signals import Stopped


@pytest.mark.full
def test_a_resumed_run_traces_the_chosen_step_with_its_phases(tmp_path):
    settings = f"run.dir={tmp_path} run.tensorboard=false train.prompts_per_step=1 rl.num_generations=2".split()
    GRPOTrainer("quickstart", overrides=[*settings, "train.steps=1"]).train()
    assert not (tmp_path / "profile").exists()
    GRPOTrainer("quickstart", overrides=[*settings, "train.steps=4", "run.profile_steps=3"]).train()
    (file,) = (tmp_path / "profile").rglob("*.xplane.pb")
    assert file.parent == tmp_path / "profile/plugins/profile/step-3"
    planes = jax.profiler.ProfileData.from_file(str(file)).planes
    names = [event.name for plane in planes for line in plane.lines for event in line.events]
    phases = ["sample", "reward", "update", "sync"]
    assert [name for name in names if name in phases] == phases


@pytest.mark.parametrize("error", [RuntimeError("the step failed"), Stopped(15)])
def test_a_step_that_does_not_finish_leaves_the_profiler_free(tmp_path, error):
    config = load_config(None, [f"run.dir={tmp_path}", "run.profile_steps=[1, 2]"])
    with pytest.raises(type(error)), profiled(config, 1):
        raise error
    with profiled(config, 2):
        pass
    assert [path.name for path in tmp_path.glob("profile/plugins/profile/*")] == ["step-2"]


IN_A_BUCKET = """
from tpu_grpo.runs.profiler import profiled, storage
from tpu_grpo.config.loading import load_config
with profiled(load_config(None, ["run.dir=gs://emulated/run", "run.profile_steps=1"]), 1):
    pass
print([file.suffix for file in storage.locate("gs://emulated/run/profile/plugins/profile/step-1").iterdir()])
"""


@pytest.mark.slow
def test_a_trace_reaches_a_bucket(tmp_path, emulated):  # noqa: F811
    options = {"cwd": tmp_path, "env": support.environment(**emulated), "text": True, "timeout": 600}
    assert "'.pb'" in subprocess.check_output([sys.executable, "-c", IN_A_BUCKET], **options)
    assert not any(tmp_path.iterdir())


def test_a_trace_that_cannot_be_written_is_a_warning(tmp_path, capsys):
    (tmp_path / "profile").touch()
    with profiled(load_config(None, [f"run.dir={tmp_path}", "run.profile_steps=1"]), 1):
        pass
    assert "profile is lost" in capsys.readouterr().err


@pytest.mark.parametrize("value", ["0", "-1", "2.5", "true", "first", "3-5", "[1, x]", "{a: 1}"])
def test_a_bad_step_is_refused(value):
    with pytest.raises(InputError, match=r"run\.profile_steps.*should"):
        load_config(None, [f"run.profile_steps={value}"])


def test_a_profile_that_cannot_be_taken_is_known_at_the_start(capsys, monkeypatch):
    config = load_config(None, ["train.steps=5", "run.profile_steps=[5, 6]"])
    check_profile_steps(config)
    assert "has [6], but the run ends with step 5" in capsys.readouterr().err
    monkeypatch.setattr(devices, "uses_pathways", lambda: True)
    with pytest.raises(InputError, match="only to a bucket"):
        check_profile_steps(config)
