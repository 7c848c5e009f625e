"""The row size and remat follow the lengths, unless the config sets them."""

import math

import pytest

from tests.deploy.shapes import shaped
from tpu_grpo.config.loading import load_config, override
from tpu_grpo.deploy.plan import estimate
from tpu_grpo.system.hardware import GIB, find_slice
from tpu_grpo.trainer.inputs.loading import configured_model

SMALL, LARGE = "v5e-8-qwen3-1.7b-gsm8k", "v5e-8-qwen3-8b-lora-gsm8k"


def planner(folder, name):
    shipped = load_config(name, [shaped(folder, name)])
    architecture, _ = configured_model(shipped)
    return lambda *settings, on="v5e-8": estimate(override(shipped, settings), architecture, find_slice(on))


@pytest.mark.parametrize(
    ("name", "settings", "rows"),
    [
        (SMALL, "", (4096, False)),
        (SMALL, "rollout.max_completion_tokens=4000", (4608, False)),
        (SMALL, "rollout.max_completion_tokens=16128", (16_384, True)),
        (SMALL, "model.dtype=float32", (2048, False)),
        (SMALL, "rollout.chips=4", (2048, False)),
        (SMALL, "train.prompts_per_step=4", (1024, False)),
        (LARGE, "", (2048, False)),
        (LARGE, "rollout.max_completion_tokens=3840", (4096, True)),
        (SMALL, "model.remat=true", (2048, True)),
        (SMALL, "model.remat=false rollout.max_completion_tokens=16128", (16_384, False)),
        (SMALL, "train.row_tokens=16384", (16_384, True)),
        (SMALL, "train.row_tokens=1152", (1152, False)),
        (SMALL, "train.row_tokens=1152 rollout.max_completion_tokens=1100", (1408, False)),
    ],
)
def test_the_choice(tmp_path, name, settings, rows):
    assert planner(tmp_path, name)(*settings.split()).packs == rows


def test_a_larger_chip_goes_without_remat_for_longer(tmp_path):
    plan, longer = planner(tmp_path, SMALL), "rollout.max_completion_tokens=7936"
    assert (plan(longer).packs.remat, plan(longer, on="v6e-8").packs.remat) == (True, False)


@pytest.mark.parametrize("name", [SMALL, LARGE])
@pytest.mark.parametrize("dtype", ["bfloat16", "float32"])
def test_whatever_length_fits_with_remat_fits_as_it_is(tmp_path, name, dtype):
    plan, fitting = planner(tmp_path, name), 0
    for completion in (256, 768, 1024, 2000, 3000, 4096, 8192, 12_000, 16_000, 30_000):
        settings = [f"model.dtype={dtype}", f"rollout.max_completion_tokens={completion}", "rollout.tp=8"]
        shortest = max(2048, math.ceil((256 + completion) / 128) * 128)
        if plan(*settings, "model.remat=true", f"train.row_tokens={shortest}").update_peak < 15.5 * GIB:
            assert plan(*settings).update_peak < 15.75 * GIB, completion
            fitting += 1
    assert fitting >= 4


@pytest.mark.parametrize("name", ["v5e-8-qwen3-1.7b-reasoning", "v5e-8-qwen3-8b-lora-reasoning"])
def test_the_reasoning_configs_fit_with_a_gib_to_spare(tmp_path, name):
    memory = planner(tmp_path, name)()
    assert memory.fits and max(memory.peaks().values()) <= memory.hbm - GIB
