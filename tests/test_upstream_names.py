"""The private upstream names that we rely on. A failure here names what an upgrade has moved."""

import asyncio
import inspect

import jax
import pytest
from jax._src import hardware_utils, xla_bridge
from tunix.generate import utils
from tunix.rl.rl_cluster import RLCluster


@pytest.mark.parametrize("name", ["_anchor_policy_state", "_rollout_released_for_training", "_weight_placement"])
def test_the_cluster_attributes_that_our_subclass_uses(name):
    assert f"self.{name}" in inspect.getsource(RLCluster.__init__)


def test_the_steps_of_tunixs_transfer_that_our_sync_calls():
    source = inspect.getsource(utils.transfer_state_with_mappings)
    steps = [
        "_apply_transpose(val, flat_src_key, transpose_keys)",
        "key_mapping_hook_fns[",
        "_align_shape(val, tgt_val",
    ]
    assert sorted(steps, key=source.index) == steps


def test_jax_counts_tpu_chips_without_a_backend():
    assert hardware_utils.num_available_tpu_chips_and_device_id()[0] >= 0


def test_jax_says_whether_it_has_started():
    jax.devices()
    assert xla_bridge.backends_are_initialized()


def test_asyncio_lets_a_running_loop_be_hidden():
    async def main():
        loop = asyncio._get_running_loop()
        asyncio._set_running_loop(None)
        assert asyncio.run(asyncio.sleep(0, "inner")) == "inner"
        asyncio._set_running_loop(loop)

    asyncio.run(main())
