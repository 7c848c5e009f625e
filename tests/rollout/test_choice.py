import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import stats

from tests import support
from tpu_grpo.rollout.choice import choose
from tpu_grpo.update.scoring import Head


def draws(logits, temperature, count=1500, **truncation):
    draw = jax.vmap(lambda key: choose(key, jnp.asarray(logits, jnp.float32), jnp.float32(temperature), **truncation))
    return jax.device_get(jax.jit(draw)(jax.random.split(jax.random.key(0), count)))


def test_sampler_and_trainer_apply_the_temperature_alike():
    tokens, logprobs = draws([2, 0], 0.5)
    assert set(tokens) == {0, 1}
    assert logprobs[tokens == 0] == pytest.approx(-0.01815, abs=1e-5)
    head = Head(support.mesh(), 2, 0.5)
    logits = jax.jit(head.logits)(jnp.ones((1, 1, 1)), jnp.array([[2.0, 0.0]]))
    logp = jax.jit(head.read)(logits, jnp.zeros((1, 1), int), None)
    assert float(logp[0, 0]) == pytest.approx(-0.01815, abs=1e-5)


def test_draws_follow_the_softmax_across_blocks():
    likely, probabilities = [3, 255, 256, 300, 699], np.array([0.1, 0.3, 0.05, 0.35, 0.2])
    logits = np.full(700, -np.inf)
    logits[likely] = np.log(probabilities) * 0.7 + 9
    tokens, logprobs = draws(logits, 0.7)
    assert stats.chisquare([(tokens == token).sum() for token in likely], probabilities * len(tokens)).pvalue > 0.01
    np.testing.assert_allclose(logprobs, (logits[tokens] - 9) / 0.7, atol=1e-5)
    assert set(draws(logits, 0)[0]) == {300}


@pytest.mark.parametrize("truncation", [{"top_k": 2}, {"top_p": 0.7}, {"top_k": 9, "top_p": 0.6}])
def test_truncation_renormalises(truncation):
    tokens, logprobs = draws(np.log([0.5, 0.3, 0.2]), 1, **truncation)
    assert set(tokens) == {0, 1}
    assert np.exp(logprobs[tokens == 0]) == pytest.approx(0.5 / 0.8, abs=1e-5)
