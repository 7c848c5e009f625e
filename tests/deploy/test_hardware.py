import types

import pytest
from jax._src import mesh_utils

from tpu_grpo import cli
from tpu_grpo.config.loading import load_config
from tpu_grpo.errors import InputError
from tpu_grpo.system import hardware
from tpu_grpo.trainer import assembly


@pytest.mark.parametrize("name", ["tpu7x", "tpu7x-8", "v7", "v7x-16", "V7-8", "tpu-v7x", "Ironwood", "7x-8"])
@pytest.mark.parametrize("command", [["plan"], ["launch", "--image", "image"]])
def test_an_ironwood_slice_is_refused_by_name(command, name, capsys):
    assert cli.main([*command, "--slice", name]) == 2
    assert f"{name} is Ironwood" in capsys.readouterr().err


def test_only_ironwoods_devices_are_refused():
    for kind in (mesh_utils._TPU_7, mesh_utils._TPU_7X):
        with pytest.raises(InputError, match="two JAX devices"):
            hardware.refuse_ironwood(kind)
    for kind in ("cpu", "TPU v4", *(chip.kind for chip in hardware.CHIPS)):
        hardware.refuse_ironwood(kind)


def test_a_run_that_finds_ironwood_is_refused_before_its_model_loads():
    with pytest.raises(InputError, match="TPU7x is Ironwood"):
        assembly.meshes(load_config(), [types.SimpleNamespace(device_kind=mesh_utils._TPU_7X)] * 8)
