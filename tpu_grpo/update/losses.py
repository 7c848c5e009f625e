"""The policy losses, a token at a time. How tokens are averaged is in `weights`."""

from dataclasses import dataclass

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

type Tokens = Float[Array, "*tokens"]
"""One number for each scored token, in any layout."""

_MAX_LOG_RATIO = 20.0  # keeps exp() finite, so that a zero weight times a ratio is never NaN


def kl_penalty(logp: Float[Array, "*tokens"], ref_logp: Float[Array, "*tokens"]) -> Float[Array, "*tokens"]:
    """Schulman's k3 estimator, e^d - d - 1. Near d = 0 the difference cancels, so the series stands in."""
    d = ref_logp - logp
    return jnp.where(jnp.abs(d) < 1e-2, d * d * (1 / 2 + d * (1 / 6 + d / 24)), jnp.expm1(d) - d)


def clipped_surrogate(
    ratio: Float[Array, "*tokens"], advantage: Float[Array, "*tokens"], low: float, high: float
) -> tuple[Float[Array, "*tokens"], Bool[Array, "*tokens"]]:
    """-min(r A, clip(r, 1 - low, 1 + high) A) (Schulman et al., 2017), and where the clip is active."""
    plain, bounded = ratio * advantage, jnp.clip(ratio, 1 - low, 1 + high) * advantage
    clipped = bounded < plain
    return -jnp.where(clipped, bounded, plain), clipped


def cispo(
    logp: Float[Array, "*tokens"],
    ratio: Float[Array, "*tokens"],
    advantage: Float[Array, "*tokens"],
    cap: float,
) -> tuple[Float[Array, "*tokens"], Bool[Array, "*tokens"]]:
    """-stop_gradient(min(r, cap)) A logp (MiniMax, 2025), and where the cap is active."""
    return -jax.lax.stop_gradient(jnp.minimum(ratio, cap)) * advantage * logp, ratio > cap


@dataclass(frozen=True)
class Objective:
    """The choice of loss and its constants, named as in the config's `rl` section."""

    loss: str = "dapo"
    clip_low: float = 0.2
    clip_high: float = 0.2
    cispo_cap: float = 5.0
    kl_weight: float = 0.0
    importance_cap: float | None = 2.0

    def token_losses(
        self,
        logp: Tokens,
        old_logp: Tokens,
        sampler_logp: Tokens,
        ref_logp: Tokens | None,
        advantage: Tokens,
        sequence_log_ratio: Tokens,
    ) -> tuple[Tokens, dict[str, Array]]:
        """Each token's loss, differentiable in `logp` alone, and its statistics."""
        log_ratio = logp - old_logp
        if self.loss == "gspo":
            # GSPO-token (Zheng et al., 2025, section 4.3): summed over a sequence with weights 1/length,
            # this has the value and the gradient of the sequence's geometric-mean ratio.
            log_ratio = sequence_log_ratio + (logp - jax.lax.stop_gradient(logp))
        ratio = jnp.exp(jnp.minimum(log_ratio, _MAX_LOG_RATIO))
        if self.loss == "cispo":
            loss, clipped = cispo(logp, ratio, advantage, self.cispo_cap)
        else:
            loss, clipped = clipped_surrogate(ratio, advantage, self.clip_low, self.clip_high)
        if self.importance_cap is not None:
            # The tokens came from the sampler, whose arithmetic differs a little from the trainer's.
            loss *= jnp.minimum(jnp.exp(old_logp - sampler_logp), self.importance_cap)
        statistics = {"clip_fraction": clipped.astype(jnp.float32)}
        if ref_logp is not None:
            statistics["kl"] = kl_penalty(logp, ref_logp)
            loss += self.kl_weight * statistics["kl"]
        return loss, statistics
