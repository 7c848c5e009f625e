"""The head's products against NumPy in float64. They are the same code on every platform."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import special

from tests import support
from tpu_grpo.update.scoring import Head


@pytest.mark.parametrize(("dtype", "tolerance"), [("float32", 1e-5), ("bfloat16", 1e-2)])
@pytest.mark.parametrize("grammar", [False, True])
def test_logprobs_and_both_gradients_with_a_padded_vocabulary(dtype, tolerance, grammar):
    vocab, padded, temperature, random = 64, 66, 0.7, np.random.default_rng(0)
    head = Head(support.mesh(3, 2), vocab, temperature)
    states, weight = (jnp.asarray(random.normal(size=shape) / 2, dtype) for shape in [(3, 5, 16), (16, padded)])
    target, scale = random.integers(0, vocab, (3, 5)), random.normal(size=(3, 5))
    ids, chosen = jnp.asarray(target), np.eye(vocab, dtype=bool)[target]
    allowed = chosen | (random.random(chosen.shape) < (0.5 if grammar else 1))
    words = jnp.asarray(np.packbits(allowed, axis=-1, bitorder="little").view(np.uint32)) if grammar else None

    @jax.jit
    def ours(states, weight):
        logp, pull_back = jax.vjp(lambda x: head.read(x, ids, words), head.logits(states, weight))
        (d_logits,) = pull_back(jnp.asarray(scale, jnp.float32))
        return logp, head.states_gradient(d_logits, weight), head.weight_gradient(d_logits, states)

    s, w = np.asarray(states, np.float64), np.asarray(weight, np.float64)[:, :vocab]
    p = special.softmax(np.where(allowed, s @ w / temperature, -np.inf), axis=-1)
    d_logits = (chosen - p) * scale[..., None] / temperature
    d_weight = np.pad(np.tensordot(s, d_logits, ([0, 1], [0, 1])), [(0, 0), (0, padded - vocab)])
    expected = np.log(p[chosen]).reshape(3, 5), d_logits @ w.T, d_weight
    for found, wanted in zip(ours(states, weight), expected, strict=True):
        assert np.linalg.norm(np.asarray(found, np.float64) - wanted) < tolerance * np.linalg.norm(wanted)
