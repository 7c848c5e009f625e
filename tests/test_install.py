"""A host without TPU chips needs no libtpu, and one with chips never goes without it unasked."""

import importlib.metadata
import os
import re
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest

from tpu_grpo.rollout.vllm import plugin
from tpu_grpo.system import extras

ROOT = Path(__file__).parents[1]
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())

# JAX finds chips on the PCI bus. Python runs this first, so it sees a number of them there, and no libtpu.
HOST = """
import sys
sys.modules["libtpu"] = None
from jax._src import hardware_utils
hardware_utils.num_available_tpu_chips_and_device_id = lambda: ({chips}, None)
"""


def on_host(folder, chips, *words, **variables):
    (folder / "sitecustomize.py").write_text(HOST.format(chips=chips))
    inherited = {name: value for name, value in os.environ.items() if name not in ("JAX_PLATFORMS", "MAKEFLAGS")}
    environment = inherited | {"PYTHONPATH": str(folder)} | variables
    return subprocess.run(words, env=environment, cwd=ROOT, capture_output=True, text=True, timeout=600)


def pinned(name):
    return dict(re.findall(r"^([\w.-]+)==(\S+)", (ROOT / f"requirements/{name}.txt").read_text(), re.MULTILINE))


def test_libtpu_has_one_pin_file_of_its_own():
    assert pinned("tpu") == {"libtpu": extras.LIBTPU_VERSION}
    assert PROJECT["project"]["optional-dependencies"]["tpu"][0].startswith(f"libtpu=={extras.LIBTPU_VERSION};")
    assert not any("libtpu" in pinned(name) for name in ("base", "vllm", "test"))


def test_the_image_has_libtpu_and_no_test_tools_and_its_other_pins_are_the_tested_ones():
    files = re.findall(r"-r \S+/(\w+)\.txt", (ROOT / "gke/Dockerfile").read_text())
    image = {name: version for file in files for name, version in pinned(file).items()}
    assert {"libtpu", "vllm-tpu", "maxtext", "wandb"} <= image.keys()
    tools = {name for group in PROJECT["dependency-groups"].values() for name in group}
    assert tools & image.keys() == {"openai", "psutil", "pytest", "wandb"}, "vLLM needs the first three itself"
    assert image.items() - pinned("test").items() == pinned("tpu").items()


@pytest.mark.parametrize("platforms", [{}, {"JAX_PLATFORMS": "tpu,cpu"}])
def test_a_trainer_with_chips_and_no_libtpu_stops_with_the_command(tmp_path, platforms):
    result = on_host(tmp_path, 8, sys.executable, "-m", "tpu_grpo.train", f"run.dir={tmp_path}/run", **platforms)
    assert result.returncode == 2, result.stderr
    assert extras.libtpu_command() in result.stderr
    assert "JAX_PLATFORMS=cpu" in result.stderr
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize(
    ("chips", "platforms", "adds"),
    [(8, {}, True), (0, {}, False), (8, {"JAX_PLATFORMS": "cpu"}, False), (0, {"JAX_PLATFORMS": "proxy"}, False)],
)
def test_make_train_adds_libtpu_only_for_chips_that_it_will_use(tmp_path, chips, platforms, adds):
    # The installer only prints its arguments, and the trainer only its help.
    settings = [f"BIN={Path(sys.executable).parent}", "INSTALL=echo installing", "ARGS=--help"]
    make = "make --old-file=.venv/.base"
    result = on_host(tmp_path, chips, *make.split(), "train", *settings, f"MAKE={make}", **platforms)
    assert result.returncode == 0, result.stderr
    assert ("installing -r requirements/tpu.txt" in result.stdout) == adds
    assert "usage:" in result.stdout


def test_vllms_plugin_chooses_nothing_until_we_rehearse(monkeypatch):
    monkeypatch.setattr(os, "environ", {})
    (entry,) = importlib.metadata.entry_points(group="vllm.platform_plugins", name="tpu_grpo")
    assert entry.load()() is None
    plugin.rehearse()
    assert entry.load()() == "vllm.platforms.tpu.TpuPlatform"
