"""The published recipes train the toy with only their sizes and their task overridden."""

import pytest

from tests import forked, support
from tpu_grpo.config.loading import SHIPPED

TASK = (
    f"model.name=toy data.path={SHIPPED}/data/repeat.jsonl data.subset=null data.answer_column=null "
    f"data.system_prompt=null rewards.0.function={SHIPPED}/data/repeat.py:closeness eval.holdout=4"
)
SIZES = (
    "rollout.tp=1 rollout.max_concurrent=16 rollout.max_prompt_tokens=8 rollout.max_completion_tokens=8 "
    "train.steps=2 train.prompts_per_step=4 train.minibatches=2"
)
OWN_SIZES = {"dapo": ["rewards.1.args.buffer=4"], "dr-grpo": [], "gspo": []}


@pytest.mark.full
@pytest.mark.parametrize("recipe", ["dapo", support.slow("dr-grpo"), support.slow("gspo")])
def test_a_recipe_trains_the_toy(tmp_path, recipe):
    result = forked.run("train", recipe, *TASK.split(), *SIZES.split(), *OWN_SIZES[recipe], f"run.dir={tmp_path}")
    metrics = support.records(tmp_path / "metrics.jsonl")
    assert [line["step"] for line in metrics] == [1, 2]
    assert all(line["updated"] and line["grad_norm"] > 0 for line in metrics)
    assert all(line.startswith("Warning: Step") for line in result.stderr.splitlines()), "no setting is idle"
    before, after = (support.records(tmp_path / "eval.jsonl")[i]["step"] for i in (0, -1))
    assert (before, after) == (0, 2)
