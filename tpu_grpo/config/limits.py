"""The largest inputs that are accepted. Each limit is far above real use, and is listed in docs/configuration.md."""

from collections.abc import Collection, Iterator
from typing import Any

from tpu_grpo.config.schema import Config

MAX_DEPTH = 100
"""Of lists and mappings within one another, in a config or a row. Python copies and prints them by recursion."""

TOO_DEEP = f"lists and mappings are nested deeper than the limit of {MAX_DEPTH}"

SIZES = {
    **dict.fromkeys(("rollout.max_prompt_tokens", "rollout.max_completion_tokens", "episode.max_turn_tokens"), 2**21),
    "train.row_tokens": 2**22,
    **dict.fromkeys(("train.prompts_per_step", "train.minibatches"), 2**16),
    "rl.max_draw_factor": 2**10,
    **dict.fromkeys(("rl.num_generations", "eval.samples", "rl.num_iterations", "model.lora.rank"), 2**13),
    **dict.fromkeys(("mesh.fsdp", "mesh.tp", "rollout.chips", "rollout.tp"), 2**14),
}
"""The keys for which a run pays in memory or time."""

CEILINGS = {
    **dict.fromkeys(("rollout.max_concurrent", "episode.max_concurrent", "episode.max_turns", "eval.top_k"), 2**20),
    **dict.fromkeys(("data.history_size", "eval.holdout", "eval.max_tasks", "run.logged_groups"), 10**8),
    **dict.fromkeys(("train.steps", "train.epochs", "train.warmup_steps", "train.schedule_steps"), 10**9),
    "train.patience": 10**9,
    **dict.fromkeys(("eval.every", "run.checkpoint_every", "run.keep_checkpoints", "run.profile_steps"), 10**9),
}
"""The keys that a run need never reach. A run folder may therefore hold a larger value, and still opens."""

_CONTAINERS = (dict, list, tuple)  # built once, since every data row is checked
_NAMED_ITEMS = 256
_EPISODES_A_STEP = 2**20
_TOKENS_A_STEP = 2**34
_SCHEMA_ITEMS = 65_000  # llguidance writes a rule for each item, and panics at 65,535 rules
# The keywords that count a string's characters or an object's properties cost it no memory.
_COUNTING_KEYWORDS = ("minItems", "maxItems")


def nests_too_deep(value: object) -> bool:
    """Whether lists and mappings lie within one another more than `MAX_DEPTH` deep."""
    level = [value]
    for _ in range(MAX_DEPTH + 1):
        containers = [each for each in level if isinstance(each, _CONTAINERS)]
        if not containers:
            return False
        level = [item for each in containers for item in (each.values() if isinstance(each, dict) else each)]
    return True


def exceeded_limits(config: Config, exempt: Collection[str] = ()) -> list[str]:
    """A sentence for each limit that the config exceeds. The keys in `exempt` are not looked at."""
    amounts = [(key, _value(config, key), limit) for key, limit in (SIZES | CEILINGS).items() if key not in exempt]
    for index, each in enumerate(config.eval.sets):
        own = {key: value for key, value in each if isinstance(value, int)}
        amounts += [
            (f"eval.sets.{index}.{key}", value, (SIZES | CEILINGS)[f"eval.{key}"]) for key, value in own.items()
        ]
    episodes = config.train.prompts_per_step * config.rl.num_generations
    amounts += [
        ("The length of data.sources", len(config.data.sources), _NAMED_ITEMS),
        ("The length of eval.sets", len(config.eval.sets), _NAMED_ITEMS),
        ("train.prompts_per_step x rl.num_generations", episodes, _EPISODES_A_STEP),
        (
            "train.prompts_per_step x rl.num_generations x (rollout.max_prompt_tokens + rollout.max_completion_tokens)",
            episodes * config.rollout.total_tokens,
            _TOKENS_A_STEP,
        ),
    ]
    if config.rl.dynamic_sampling:
        most = config.most_draws * config.rl.num_generations
        amounts.append(("rl.max_draw_factor x train.prompts_per_step x rl.num_generations", most, _EPISODES_A_STEP))
    for keyword, count in _item_counts(config.rollout.json_schema):
        amounts.append((f"{keyword} in rollout.json_schema", count, _SCHEMA_ITEMS))
    return [f"{what} is {amount:,}, above the limit of {limit:,}." for what, amount, limit in amounts if amount > limit]


def _value(config: Config, key: str) -> float:
    """0 if it is not set, and of a list the largest."""
    value: Any = config
    for name in key.split("."):
        value = getattr(value, name, None)
    return max(value, default=0) if isinstance(value, tuple) else value or 0


def _item_counts(schema: object) -> Iterator[tuple[str, float]]:
    if isinstance(schema, list):
        for part in schema:
            yield from _item_counts(part)
    elif isinstance(schema, dict):
        for keyword, part in schema.items():
            if keyword in _COUNTING_KEYWORDS and isinstance(part, int | float):
                yield keyword, part
            yield from _item_counts(part)
