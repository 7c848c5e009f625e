"""What must stay the same for a run to go on, and what it means when only its tasks have changed. No JAX."""

import json
import os
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field

from tpu_grpo.config.loading import by_key
from tpu_grpo.config.schema import Config
from tpu_grpo.errors import InputError
from tpu_grpo.protocols import Fields
from tpu_grpo.runs import earlier_releases
from tpu_grpo.runs.earlier_releases import DATA_SET, RUN_ID, TOKENIZER
from tpu_grpo.system import redaction
from tpu_grpo.tasks.order import earlier_names

CHAT_TEMPLATE, SOURCES, DATA_CHANGES = "chat template", "sources", "data changes"
"""Keys of an identity. The last two say what the run has been through, and are not compared."""

_SOURCES_SETTINGS = ("system_prompt", "template_kwargs", "shuffle")
_SOURCES_KEYS = (CHAT_TEMPLATE, *(f"data.{key}" for key in _SOURCES_SETTINGS))
_HOW_TO_ACCEPT = "To go on with these tasks, add run.accept_new_data=true. Otherwise restore the earlier ones"

type Fingerprints = Mapping[str, str | None]
"""Digests of what a config only names, under their keys in an identity."""


def key_of(source: str, key: str) -> str:
    """Under which an identity holds this for a source."""
    return f"{key} of {source}" if source else key


def identity_of(config: Config, fingerprints: Fingerprints) -> Fields:
    """What must not change for a checkpoint to mean the same thing."""
    model = config.model
    identity = {
        "model.name": model.name,
        "model.lora": model.lora.model_dump(exclude_none=True) if model.lora else None,
        "model.maxtext": model.maxtext.model_dump(exclude={"overrides"}) if model.maxtext else None,
        "model.dtype": model.dtype if model.lora else None,  # a frozen base is stored in it
        **fingerprints,
    }
    for name, source in config.sources.items():
        identity |= {key_of(name, f"data.{key}"): getattr(source.data, key) for key in _SOURCES_SETTINGS}
    return json.loads(json.dumps(identity | {"run.seed": config.run.seed}))


@dataclass(frozen=True)
class Past:
    """What a stored run knows of a config's sources, under their present names. A new run knows nothing."""

    names: Mapping[str, str] = field(default_factory=dict)
    """For each source that the run has had, its name there."""
    data_sets: Mapping[str, str | None] = field(default_factory=dict)
    """The fingerprints of their tasks."""
    trained: Collection[str] = ()
    """Those that have ever had a weight."""
    dropped: Mapping[str, str | None] = field(default_factory=dict)
    """The fingerprints of the run's sources that the config lacks."""
    has_ever_dropped: bool = False
    """Whether it drops a source now or has before, whose rows a new one may hold."""


def sources_of(config: Config, trained: Collection[str] = ()) -> Fields:
    """For an identity's `SOURCES`: where each comes from, and whether it has a weight or has been `trained` on."""
    weights = config.data.weights
    return {
        name: {"origin": source.data.origin, "trained": weights[name] > 0 or name in trained}
        for name, source in config.sources.items()
    }


def past_of(known: Fields, config: Config) -> Past:
    """`known` is the stored run's identity."""
    earlier = known[SOURCES]
    origins = {name: source.data.origin for name, source in config.sources.items()}
    names = earlier_names(origins, {name: each["origin"] for name, each in earlier.items()})
    dropped = {name: known.get(key_of(name, DATA_SET)) for name in earlier if name not in names.values()}
    return Past(
        names,
        {name: known.get(key_of(old, DATA_SET)) for name, old in names.items()},
        {name for name, old in names.items() if earlier[old]["trained"]},
        dropped,
        bool(dropped) or any(change["now"] is None for change in known.get(DATA_CHANGES, [])),
    )


def data_changes(stored: Config, known: Fields, config: Config, wanted: Fields) -> list[Fields]:
    """The `source` whose tasks have changed, with the fingerprints that it `was` and is `now`, or None, for each.

    `known` is the stored run's identity, and `wanted` the config's. Raises InputError for any other difference, and
    for these unless the config accepts them.
    """
    past = past_of(known, config)
    refused = _other_differences(known, wanted, config.sources.keys(), past.names) or _other_prompts(stored, config)
    pairs = {name: (past.data_sets.get(name), wanted.get(key_of(name, DATA_SET))) for name in config.sources}
    pairs |= {name: (was, None) for name, was in past.dropped.items()}
    changes = [{"source": name, "was": was, "now": now} for name, (was, now) in pairs.items() if was != now]
    if refused or (changes and not config.run.accept_new_data):
        lines = [f"{config.run.dir} holds a different run:", *refused, *map(describe_change, changes)]
        advice = "Restore those settings to resume it" if refused else _HOW_TO_ACCEPT
        raise InputError("\n  ".join(lines) + f"\n{advice}, or choose another run.dir.")
    return changes


def continued(stored: Config, known: Fields, config: Config, wanted: Fields, step: int) -> Fields:
    """The identity of the run that goes on after `step` with this config. The arguments are those of `data_changes`."""
    identity = wanted | {key: known[key] for key in known.keys() & {RUN_ID}}
    if TOKENIZER not in known:  # what a run started without, it goes on without; see `earlier_releases`
        identity.pop(TOKENIZER, None)
    identity[SOURCES] = sources_of(config, past_of(known, config).trained if step else ())
    # A change that lay after this step now holds from here on, and one before the first step is none.
    changes = [*known.get(DATA_CHANGES, []), *data_changes(stored, known, config, wanted)] if step else []
    if changes:
        identity[DATA_CHANGES] = [change | {"step": min(change.get("step", step), step)} for change in changes]
    return identity


def describe_change(change: Fields) -> str:
    """One of `data_changes`, for people to read."""
    return f"{key_of(change['source'], DATA_SET)}: was {change['was']!r}, now {change['now']!r}"


def changed_settings(old: Config, new: Config) -> list[str]:
    """A line for each, without those that say only where and how far the run goes."""
    was, now = (by_key(each) | dict.fromkeys(("run.dir", "train.steps")) for each in (old, new))
    return _differences(was, now)


def _other_differences(known: Fields, wanted: Fields, sources: Collection[str], names: Mapping[str, str]) -> list[str]:
    """Between two identities, apart from the tasks, and from sources that are new. See `Past.names`."""
    before, now = earlier_releases.completed_identity(known, wanted), dict(wanted)
    for name in sources:
        now.pop(key_of(name, DATA_SET), None)
        for key in _SOURCES_KEYS:
            if name in names:
                before[key_of(name, key)] = known.get(key_of(names[name], key))
            else:
                now.pop(key_of(name, key), None)
    paths = [str(identity.get("model.name")) for identity in (known, wanted)]
    if all(map(os.path.isabs, paths)) and len(set(map(os.path.basename, paths))) == 1:
        del now["model.name"]  # the folder has moved; a checkpoint checks the weights themselves
    return _differences({key: before.get(key) for key in now}, now)


def _other_prompts(stored: Config, config: Config) -> list[str]:
    """The sets that would take another source's prompt. Their verdicts would then show what that prompt does."""
    lines, earlier = [], stored.eval_sets
    for name, now in config.eval_sets.items():
        was = earlier.get(name, now)
        if (was.data.system_prompt, was.data.template_kwargs) != (now.data.system_prompt, now.data.template_kwargs):
            lines.append(f"{key_of(name, 'eval.source')}: was {was.eval.source!r}, now {now.eval.source!r}")
    return lines


def _differences(old: Fields, new: Fields) -> list[str]:
    was, now = redaction.without_secrets(old), redaction.without_secrets(new)
    return [f"{key}: was {was.get(key)!r}, now {now.get(key)!r}" for key in new | old if old.get(key) != new.get(key)]
