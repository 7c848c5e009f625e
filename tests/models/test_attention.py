"""The kernels against dense attention. The splash cases also fail if JAX changes what its `MaskInfo` means."""

import chex
import jax
import jax.extend
import jax.numpy as jnp
import numpy as np
import pytest

from tests import support
from tests.models import trees
from tpu_grpo.models.attention import splash
from tpu_grpo.models.attention.mask import ATTENTION_RESULT, TreeMask
from tpu_grpo.models.attention.tree import tree_attention
from tpu_grpo.models.pieces import SPLASH_BLOCK

KERNELS = ["xla", "splash"]


def random_qkv(rows, length, dim, heads=(4, 2, 2)):
    random = np.random.default_rng(0)
    q, k, v = (jnp.asarray(random.normal(size=(rows, length, n, dim)), jnp.float32) for n in heads)
    return q / np.sqrt(dim), k, v


def one_row(parents, kernel, window=None):
    end, positions = trees.layout(parents)
    return tree_attention(jnp.asarray(end[None]), jnp.asarray(positions[None]), support.mesh(1, 1), window, kernel)


def assert_equals_dense_attention(forest, qkv, mesh, window, kernel):
    end, positions = np.stack([trees.layout(parents) for parents in forest], axis=1)
    mask = np.stack([trees.dense_mask(parents, window) for parents in forest])[:, None]

    def with_gradients(attend, qkv):
        output, pull_back = jax.vjp(attend, *qkv)
        return output, pull_back(jnp.cos(output))

    @jax.jit
    def ours(qkv, end, positions):
        return with_gradients(tree_attention(end, positions, mesh, window, kernel), qkv)

    @jax.jit
    def dense(qkv, mask):
        return with_gradients(lambda *qkv: jax.nn.dot_product_attention(*qkv, mask=mask, scale=1.0), qkv)

    chex.assert_trees_all_close(*jax.device_get((ours(qkv, end, positions), dense(qkv, mask))), atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("kernel", KERNELS)
@pytest.mark.parametrize(("shape", "dim", "window"), [((1, 1), 64, None), ((2, 2), 128, None), ((2, 1), 64, 150)])
def test_values_and_gradients_equal_dense_attention(kernel, shape, dim, window):
    length = 7 * 128
    forest = [trees.random_tree(length, seed, run=90) for seed in range(shape[0])]
    assert_equals_dense_attention(forest, random_qkv(shape[0], length, dim), support.mesh(*shape), window, kernel)


def test_splash_is_right_on_the_tree_that_fills_its_list():
    forest = [trees.caterpillar(7, 128)]
    assert_equals_dense_attention(forest, random_qkv(1, 7 * 128, 64), support.mesh(1, 1), None, "splash")


def test_splash_is_right_when_the_heads_take_turns(monkeypatch):
    monkeypatch.setattr(splash, "TURN_TOKENS", 128)
    forest = [trees.random_tree(384, 0, run=90)]
    assert_equals_dense_attention(forest, random_qkv(1, 384, 64, (12, 6, 6)), support.mesh(1, 1), None, "splash")


def test_a_row_that_overflows_the_list_is_still_right_beside_one_that_fits(monkeypatch):
    length, window = 5 * 128, 100
    monkeypatch.setattr(splash, "capacity", lambda blocks, windowed: 2 * blocks - 1)
    forest = [trees.chain(length), trees.broom(length, handle=200, bristle=60)]
    masks = [TreeMask(*jnp.asarray(trees.layout(parents)).reshape(2, -1, 128), window) for parents in forest]
    assert [bool(jax.jit(splash.plan)(mask).fits[0]) for mask in masks] == [True, False]
    assert_equals_dense_attention(forest, random_qkv(2, length, 64), support.mesh(2, 1), window, "splash")


@pytest.mark.parametrize("kernel", KERNELS)
@pytest.mark.parametrize("hidden_by", ["tree", "window"])
def test_wholly_masked_blocks_are_never_computed(kernel, hidden_by):
    q, k, v = random_qkv(1, 384, 128)
    parents = trees.chain(384)
    if hidden_by == "tree":
        parents[256] = -1
    attend = jax.jit(lambda *qkv: one_row(parents, kernel, 129 if hidden_by == "window" else None)(*qkv))
    # A block that was computed and then masked would still spread these NaNs, as 0 x NaN.
    v = v.at[:, :128].set(jnp.nan)
    output, pull_back = jax.vjp(lambda q: attend(q, k, v), q)
    assert np.isnan(output[:, :256]).all()
    assert np.isfinite(output[:, 256:]).all()
    assert np.isfinite(pull_back(jnp.ones_like(output))[0][:, 256:]).all()


def equations(jaxpr):
    """Every equation at any depth, but for calls with no result, which the compiler drops."""
    for equation in jaxpr.eqns:
        if not equation.outvars:
            continue
        yield equation
        if equation.primitive.name != "pallas_call":
            for inner in jax.extend.core.jaxprs_in_params(equation.params):
                yield from equations(inner)


def layers_gradient(kernel, length, wrap, window=None):
    """The equations of a gradient through three scanned layers of attention."""

    def loss(x, end, positions):
        attend = tree_attention(end, positions, support.mesh(1, 1), window, kernel)
        return jax.lax.scan(wrap(lambda x, _: (attend(x, x, x), None)), x, length=3)[0].sum()

    x, ints = jax.ShapeDtypeStruct((1, length, 1, 128), jnp.float32), jax.ShapeDtypeStruct((1, length), jnp.int32)
    return list(equations(jax.make_jaxpr(jax.grad(loss))(x, ints, ints).jaxpr))


@pytest.mark.parametrize(("kernel", "primitive", "backward"), [("xla", "while", 1), ("splash", "pallas_call", 2)])
def test_remat_that_saves_the_result_runs_the_forward_kernel_once(kernel, primitive, backward):
    def forward_kernels(*saved):
        policy = jax.checkpoint_policies.save_only_these_names(*saved)
        found = layers_gradient(kernel, 256, lambda layer: jax.checkpoint(layer, policy=policy))
        return sum(equation.primitive.name == primitive for equation in found) - backward

    assert (forward_kernels(), forward_kernels(ATTENTION_RESULT)) == (2, 1)


@pytest.mark.parametrize("wrap", [jax.checkpoint, lambda layer: layer], ids=["remat", "no remat"])
@pytest.mark.parametrize("window", [None, 4096])
def test_no_array_outgrows_the_list_of_patterns_and_no_layer_keeps_a_copy_of_it(wrap, window):
    length = 65536
    largest = max(x.aval.size for equation in layers_gradient("splash", length, wrap, window) for x in equation.outvars)
    assert largest <= (4 if window is None else 8) * SPLASH_BLOCK * length


def test_a_window_must_hold_the_query():
    with pytest.raises(ValueError, match="at least 1"):
        one_row(trees.chain(128), "xla", window=0)
