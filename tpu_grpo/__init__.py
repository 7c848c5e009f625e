"""Exact, fast GRPO training on TPU. Public names load on first use, so importing this is instant."""

import importlib
from typing import Any

__version__ = "0.1.0"

_HOMES = {
    "JaxRollout": "rollout.jax_rollout",
    "MaskedMaxTextVllmRollout": "rollout.maxtext_rollout",
    "MaskedVllmRollout": "rollout.vllm_rollout",
    "ShardedRLCluster": "cluster",
    "capture_stream": "agents.capture",
    "capture_tokens": "agents.capture",
    "completion_logprobs": "update.logprobs",
    "group_advantages": "update.advantages",
    "load_model": "models.loading",
    "math_answer": "rewards.builtin",
    "pad_logprobs": "rollout.padding",
    "parse_action": "episodes.actions",
    "read_recording": "agents.recording",
    "read_tasks": "tasks.reading",
}

__all__ = [name for name in _HOMES if "Vllm" not in name]  # `import *` must not need vLLM


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
