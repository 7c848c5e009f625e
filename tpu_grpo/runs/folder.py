"""A run folder: its files, and whether a config may continue it. No JAX."""

import contextlib
import functools
import json
import os
import uuid
from collections.abc import Iterator, Mapping, Sequence

from etils import epath

from tpu_grpo.config.limits import CEILINGS
from tpu_grpo.config.loading import Override, build_config, by_key, dump_config, load_config, parse_sections
from tpu_grpo.config.schema import Config
from tpu_grpo.errors import InputError, classified
from tpu_grpo.protocols import Fields
from tpu_grpo.runs import earlier_releases, log_lines, storage
from tpu_grpo.runs.lock import lock
from tpu_grpo.system import redaction, terminal
from tpu_grpo.tasks import buckets


class RunFolder:
    """The files of one run, in a local folder or a bucket."""

    def __init__(self, path: str, leader: bool = True) -> None:
        """Of several processes only the `leader` keeps the logs."""
        self.path, self.leader = storage.locate(path), leader
        buckets.check_readable(self.path)
        self.checkpoints, self.identity = self.path / "checkpoints", self.path / "identity.json"
        self._metrics_file = self.path / "metrics.jsonl"
        self.metrics = storage.Log(self._metrics_file, leader, log_lines.MetricsLine)
        self.samples = storage.Log(self.path / "samples.jsonl", leader, log_lines.SampleLine)
        self.evaluations = storage.Log(self.path / "eval.jsonl", leader, log_lines.EvaluationLine)
        self._logs = (self.metrics, self.samples, self.evaluations)
        self._config_file = self.path / "config.yaml"
        self._config: Config | None = None

    def holds_run(self) -> bool:
        """Whether a run has started here."""
        return self.identity.exists()

    def has_checkpoints(self) -> bool:
        """Whether there is any checkpoint, sound or not."""
        return self.checkpoints.exists() and any(self.checkpoints.iterdir())

    def has_trained(self) -> bool:
        """Whether a run has taken a step here. Until then, any other run may take the folder."""
        return self.holds_run() and (any(self.logged_metrics()) or self.has_checkpoints())

    def logged_metrics(self) -> Iterator[Fields]:
        """The lines of metrics.jsonl as any host sees them, and not only the leader."""
        return storage.read_lines(self._metrics_file, log_lines.MetricsLine)

    def fingerprint(self, name: str) -> str | None:
        """One of the fingerprints with which the run was started, or None if no run has started here."""
        try:
            with buckets.explained(self.identity):
                return _stored_identity(self.identity).get(name) if self.holds_run() else None
        except OSError as error:
            raise classified(error, f"Cannot read {self.identity}: {error}.") from error

    def config(self, overrides: Sequence[Override] = ()) -> Config:
        """The stored config, with `key=value` overrides. The file is read and parsed only once."""
        if overrides:
            return build_config(self._sections, str(self._config_file), overrides, unlimited=CEILINGS)
        if self._config is None:
            self._config = build_config(self._sections, str(self._config_file), unlimited=CEILINGS)
        return self._config

    @functools.cached_property
    def _sections(self) -> Fields:
        with buckets.explained(self._config_file):
            if not self.path.exists():
                raise InputError(f"There is no run folder {str(self.path)!r}.")
            if not self._config_file.exists():
                raise InputError(f"{self.path} is not a run folder: it has no config.yaml.")
            return parse_sections(self._config_file.read_bytes(), str(self._config_file))

    def record(self, config: Config) -> None:
        """Makes this the stored config."""
        storage.write_whole(self._config_file, dump_config(config))
        earlier_releases.protect_credentials(config, self._config_file)
        self._config, self._sections = config, config.model_dump()

    def continue_with(self, config: Config, step: int) -> None:
        """Goes back to `step`, and records the settings if any step will use them."""
        if not self.leader:
            return
        logged = 0 if step else sum(1 for _ in self.metrics.read())
        if logged:
            terminal.warn(f"{self.path} has no checkpoint, so its {logged} steps are done again.")
        stored = self.config()
        changes = _differences(_settings(stored), _settings(config))
        if step >= config.train.steps:
            terminal.say(f"The run has done {step} steps already, so there is nothing to train.")
            if changes:
                terminal.warn("\n".join(["To use these settings, choose another run.dir or more steps:", *changes]))
        elif stored != config:
            if changes:
                terminal.say("\n".join([f"New settings from step {step + 1} on:", *changes]))
            self.record(config)
        for log in self._logs:
            # With no checkpoint, even the evaluation before training starts afresh: its settings may be new.
            log.rewind(step or -1)

    def flush(self) -> None:
        """Makes the logs durable."""
        for log in self._logs:
            log.flush()


def find_config(name: str, overrides: Sequence[Override] = ()) -> Config:
    """The config that a path or a shipped name stands for. A run's own continues that run, wherever it is now."""
    if os.path.basename(name) == "config.yaml" or os.path.isdir(name):
        place = name if os.path.isdir(name) else os.path.dirname(name) or "."
        folder = RunFolder(place, leader=False)
        if folder.holds_run():
            return folder.config([f"run.dir={place}", *overrides])
    return load_config(name, overrides)


@contextlib.contextmanager
def claim(config: Config, fingerprints: Mapping[str, str | None]) -> Iterator[RunFolder]:
    """Locks `run.dir`, checks that it is new or holds this same run, and records the config."""
    path = storage.locate(config.run.dir)
    storage.check_writable(path)
    if config.model.maxtext and config.model.maxtext.checkpoint:
        buckets.check_readable(config.model.maxtext.checkpoint)
    with storage.writing(path):
        path.mkdir(parents=True, exist_ok=True)
    with lock(path):
        folder = RunFolder(config.run.dir)  # read under the lock, whatever was read before
        # A resumed run may yet be refused, and then must leave the folder as it was.
        if not would_resume(folder, config, fingerprints):
            identity = _identity(config, fingerprints)
            storage.write_whole(
                folder.identity,
                json.dumps(identity | {earlier_releases.RUN_ID: uuid.uuid4().hex[:16]}, indent=2) + "\n",
            )
            folder.record(config)
        try:
            yield folder
        finally:
            folder.flush()


def would_resume(folder: RunFolder, config: Config, fingerprints: Mapping[str, str | None]) -> bool:
    """Whether this config continues the folder's run, or else starts one. Raises InputError if it can do neither."""
    if not folder.holds_run():
        taken = [name for name in _RUN_FILES if (folder.path / name).exists()]
        if taken:
            raise InputError(
                f"{folder.path} is not a run folder, and a run would replace its {taken[0]}. Choose another run.dir."
            )
    if not folder.has_trained():
        return False
    stored = folder.config()  # it refuses a later format
    _check_same(_stored_identity(folder.identity), _identity(config, fingerprints), folder)
    _refuse_if_only_logs_remain(folder, stored.train.steps)
    return True


_RUN_FILES = ("config.yaml", "metrics.jsonl", "samples.jsonl", "eval.jsonl", "checkpoints", "report.html")


def _identity(config: Config, fingerprints: Mapping[str, str | None]) -> Fields:
    """What must not change for a checkpoint to mean the same thing."""
    model = config.model
    identity = {
        "model.name": model.name,
        "model.lora": model.lora.model_dump(exclude_none=True) if model.lora else None,
        "model.maxtext": model.maxtext.model_dump(exclude={"overrides"}) if model.maxtext else None,
        "model.dtype": model.dtype if model.lora else None,  # a frozen base is stored in it
        **fingerprints,
        "data.system_prompt": config.data.system_prompt,
        "data.template_kwargs": config.data.template_kwargs,
        "data.shuffle": config.data.shuffle,
        "run.seed": config.run.seed,
    }
    return json.loads(json.dumps(identity))


def check_adapters(trained: Config, wanted: Config) -> None:
    """Refuses to open a run's checkpoints with other LoRA settings than it was trained with."""
    if trained.model.lora != wanted.model.lora:
        raise InputError(f"The run was trained with model.lora ({trained.model.lora}), which cannot change now.")


def _stored_identity(file: epath.Path) -> Fields:
    content = file.read_bytes()
    try:
        return dict(json.loads(content))
    except (ValueError, TypeError, RecursionError) as error:
        raise InputError(f"{file} is damaged ({error}). Restore it, or choose another run.dir.") from error


def _refuse_if_only_logs_remain(folder: RunFolder, steps: int) -> None:
    """An unfinished run with no checkpoint starts again, as it must after an early pre-emption."""
    if folder.has_checkpoints() or not (folder.path / "report.html").exists():
        return
    if any(record["step"] >= steps for record in folder.logged_metrics()):
        raise InputError(
            f"{folder.path} holds a finished run without its checkpoints, and starting again would replace its logs. "
            "Choose another run.dir, or delete that folder."
        )


def _settings(config: Config) -> Fields:
    """By dotted key, without the two that say only where and how far the run goes."""
    return {key: value for key, value in by_key(config).items() if key not in ("run.dir", "train.steps")}


def _differences(old: Fields, new: Fields) -> list[str]:
    was, now = redaction.without_secrets(old), redaction.without_secrets(new)
    return [f"  {key}: was {was.get(key)!r}, now {now[key]!r}" for key in new if old.get(key) != new[key]]


def _check_same(stored: Fields, wanted: Fields, folder: RunFolder) -> None:
    paths = [str(identity.get("model.name")) for identity in (stored, wanted)]
    if all(map(os.path.isabs, paths)) and len(set(map(os.path.basename, paths))) == 1:
        stored = stored | {"model.name": paths[1]}  # the folder has moved; a checkpoint checks the weights themselves
    changes = _differences(earlier_releases.completed_identity(stored, wanted), wanted)
    if changes:
        lines = [f"{folder.path} holds a different run:", *changes]
        raise InputError("\n".join([*lines, "Restore those settings to resume it, or choose another run.dir."]))
