"""Keeps credentials out of a config, which is stored, shown and sent to a cluster. Imports no JAX."""

from tpu_grpo.config.marks import marked
from tpu_grpo.config.schema import Config, Holds
from tpu_grpo.errors import InputError
from tpu_grpo.system import credentials


def settings_for_secrets(config: Config) -> dict[str, object]:
    """By dotted key, the settings that may say `${env:NAME}`."""
    return {key: section[name] for key, holds, section, name in marked(config.model_dump()) if Holds.SECRETS in holds}


def written_credentials(config: Config) -> dict[str, str]:
    """The key of each credential that the config writes out, by its text."""
    found = credentials.literals(settings_for_secrets(config))
    return {text: key for key, text, is_plain in found if is_plain}


def refuse_credentials(config: Config, stored: Config | None = None) -> None:
    """Raises InputError for any, but for those that the `stored` config of a run has already."""
    known = written_credentials(stored) if stored else {}
    keys = list(dict.fromkeys(key for text, key in written_credentials(config).items() if text not in known))
    if keys:
        raise InputError(
            f"A credential is written out in {', '.join(keys)}, and the config is stored and shown. Put it in an "
            "environment variable, and write ${env:NAME} in its place, in single quotes on a command line."
        )
