"""The models and token lengths that the benchmarks share."""

import dataclasses
from typing import Any

import numpy as np
from scipy import stats

GROUP = 8
PROMPT_TOKENS = {"long": 950, "short": 100}

QWEN3_1P7B: dict[str, Any] = {
    "architectures": ["Qwen3ForCausalLM"],
    "model_type": "qwen3",
    "vocab_size": 151_936,
    "hidden_size": 2048,
    "intermediate_size": 6144,
    "num_hidden_layers": 28,
    "num_attention_heads": 16,
    "num_key_value_heads": 8,
    "head_dim": 128,
    "rope_theta": 1_000_000,
    "max_position_embeddings": 40_960,
    "tie_word_embeddings": True,
}


def smollm2_shape(layers: int) -> dict[str, Any]:
    return {
        "architectures": ["LlamaForCausalLM"],
        "model_type": "llama",
        "vocab_size": 49_152,
        "hidden_size": 576,
        "intermediate_size": 1536,
        "num_hidden_layers": layers,
        "num_attention_heads": 9,
        "num_key_value_heads": 3,
        "head_dim": 64,
        "rms_norm_eps": 1e-5,
        "rope_theta": 1_000_000,  # the only base for which Tunix's Llama3 is correct
        "max_position_embeddings": 8192,
        "tie_word_embeddings": True,
        "eos_token_id": None,  # samples stop at their given lengths alone
    }


@dataclasses.dataclass(frozen=True)
class Workload:
    prompts: list[list[int]]  # one a sample; groups have no prefix in common
    lengths: list[int]
    rewards: list[float]  # all different, so that no advantage is zero

    @property
    def prompt_width(self) -> int:
        return max(map(len, self.prompts))

    @property
    def completion_width(self) -> int:
        return max(self.lengths)


def make_workload(name: str, groups: int) -> Workload:
    """Completion lengths are quantiles of the gamma distribution with GSM8K's mean 129 and 95th percentile 232."""
    random, count = np.random.default_rng(0), groups * GROUP
    lengths = stats.gamma.ppf((np.arange(count) + 0.5) / count, 5.45, scale=129 / 5.45)
    sizes = PROMPT_TOKENS[name] + np.linspace(-10, 10, groups).round().astype(int)
    prompts = [random.integers(1, 49_152, size).tolist() for size in sizes]
    return Workload(
        [prompt for prompt in prompts for _ in range(GROUP)],
        random.permutation(lengths.round().astype(int)).tolist(),
        random.normal(size=count).tolist(),
    )
