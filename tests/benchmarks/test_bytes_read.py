"""The count of bytes read, against small programs for this CPU whose reads are known."""

import jax
import jax.numpy as jnp
import pytest

from benchmarks import hlo_cost

SHAPE, BYTES = (256, 1024), 256 * 1024 * 4


@pytest.mark.parametrize(
    ("function", "arrays_read"),
    [
        (lambda x, y, i: jnp.sin(x) * x + y, 2),
        (lambda x, y, i: jax.lax.cond(i > 0, jnp.sin, jnp.cos, x * y), 2 + 1),
        (lambda x, y, i: jnp.sin(jax.lax.dynamic_slice_in_dim(x, i, 64)), 1 / 4),
        (lambda x, y, i: jax.lax.fori_loop(0, 7, lambda _, z: jnp.sin(z) + y, x * 2), 1 + 7 * 2),
    ],
    ids=["one fusion", "two fusions", "a slice", "a loop"],
)
def test_each_operand_counts_once_a_fusion_and_a_slice_by_its_size(function, arrays_read):
    array = jax.ShapeDtypeStruct(SHAPE, jnp.float32)
    text = jax.jit(function).lower(array, array, 0).compile().as_text()
    assert hlo_cost.program_cost(text).read_bytes / BYTES == pytest.approx(arrays_read, abs=0.01)
