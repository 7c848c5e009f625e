"""vllm-tpu's fused decode loop, which samples several tokens without the host, and what it needs to be exact."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

from tpu_grpo.errors import InputError

PASSES = 8
"""Tokens a fused call. A sample idles its row for half as many on average, and the host works this much less often."""

ADDITIONAL_CONFIG = {"enable_continue_decode": True, "max_decode_steps": PASSES}
"""What turns the loop on."""


@contextlib.contextmanager
def whole_calls() -> Iterator[None]:
    """An engine that starts inside this block decodes past stop tokens until its fused call ends. The host cuts there.

    vllm-tpu 0.31.0 leaves the loop as soon as any row stops, which in a large batch is after nearly every pass.
    Its own remedy, CONTINUE_DECODE_EOS_CHECK_INTERVAL, makes a stopped row overwrite its last KV with a pad token's,
    and the prefix cache then serves that to the conversation's next turn.
    """
    import vllm.platforms

    _ = vllm.platforms.current_platform  # resolving it first avoids an import cycle
    from tpu_inference.runner import utils

    original = utils.get_eos_token_id
    utils.get_eos_token_id = lambda model_config: ()
    try:
        yield
    finally:
        utils.get_eos_token_id = original


def keep_scheduled_counts(runner: Any) -> None:
    """Keeps a fused call from changing the scheduler's record of how many tokens it asked for.

    vllm-tpu 0.31.0 writes there how many it sampled. The scheduler's count of tokens in flight then goes below zero,
    and a request that is evicted from a full pool waits for them for ever.
    """
    execute_model = runner.execute_model

    def execute(scheduled: Any, *arguments: Any, **options: Any) -> Any:
        counts = dict(scheduled.num_scheduled_tokens)
        output = execute_model(scheduled, *arguments, **options)
        scheduled.num_scheduled_tokens.update(counts)
        return output

    runner.execute_model = execute


def check(runner: Any, stop_strings: Sequence[str]) -> None:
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
