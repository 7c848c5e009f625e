"""vllm-tpu's fused decode loop, which samples several tokens without the host, and when it is not exact."""

from collections.abc import Sequence

from tpu_grpo.errors import InputError
from tpu_grpo.rollout.vllm.protocols import ModelRunner

PASSES = 8
"""Tokens a fused call. A sample idles its lane for half as many on average, and the host works this much less often."""

ADDITIONAL_CONFIG = {"enable_continue_decode": True, "max_decode_steps": PASSES}
"""What turns the loop on."""


def check(runner: ModelRunner, stop_strings: Sequence[str]) -> None:
    """Refuses what makes the loop inexact. Tunix, MaxText and vLLM each have defaults, so it asks the runner."""
    scheduler = runner.scheduler_config
    if scheduler.async_scheduling:
        raise InputError(
            "vLLM's fused decode loop (enable_continue_decode) gives wrong logprobs under async scheduling. "
            "Set rollout_vllm_async_scheduling=False (in MaxText, async_scheduling=false), or turn the loop off."
        )
    if scheduler.max_num_batched_tokens <= scheduler.max_num_seqs:
        raise InputError(
            "vLLM's fused decode loop (enable_continue_decode) takes a prompt that is read one token at a time for "
            f"a reply. Raise rollout_vllm_max_num_batched_tokens ({scheduler.max_num_batched_tokens}) above "
            f"rollout_vllm_max_num_seqs ({scheduler.max_num_seqs}), or turn the loop off."
        )
    if stop_strings:
        raise InputError(
            "vLLM's fused decode loop (enable_continue_decode) samples on past a stop string. "
            "Use stop_token_ids in rollout_vllm_sampling_kwargs, or turn the loop off."
        )
