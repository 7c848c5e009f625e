"""TensorBoard, and Weights & Biases if asked for. metrics.jsonl stays the record; these are views of it."""

import contextlib
import importlib.util
import tempfile
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from tpu_grpo.config.schema import Config
from tpu_grpo.errors import MissingExtra, RunError
from tpu_grpo.runs import earlier_releases, storage
from tpu_grpo.runs.folder import RunFolder
from tpu_grpo.system import redaction

_UPLOAD_SECONDS = 60


def require_wandb(config: Config) -> None:
    """Raises MissingExtra if the config asks for Weights & Biases and it is not installed."""
    if config.run.wandb_project and importlib.util.find_spec("wandb") is None:
        raise MissingExtra("run.wandb_project needs Weights & Biases: pip install wandb")


class Dashboards(contextlib.ExitStack):
    """The dashboards that the config asks for, continuing after `step`. Only the first host writes."""

    def __init__(self, config: Config, folder: RunFolder, step: int) -> None:
        super().__init__()
        self._board: Any = None
        self._wandb: Any = None
        self._remote, self._uploaded = folder.path / "tensorboard", time.monotonic()
        if config.run.tensorboard and folder.leader:
            from tensorboardX import SummaryWriter

            local = storage.is_local(self._remote)
            self._local = Path(self._remote if local else self.enter_context(tempfile.TemporaryDirectory()))
            self.callback(self._upload)
            # purge_step hides the steps that a killed run logged after its last checkpoint.
            self._board = SummaryWriter(str(self._local), purge_step=step + 1 if step else 0, flush_secs=10)
            self.callback(self._board.close)
        if config.run.wandb_project and folder.leader:
            import wandb

            run_id = earlier_releases.run_id(folder)
            shown = redaction.without_secrets(config.model_dump(mode="json"))
            settings = {"name": folder.path.name, "config": shown, "resume": "allow"}
            try:
                self._wandb = wandb.init(project=config.run.wandb_project, id=run_id, **settings)  # type: ignore[arg-type]
            except wandb.Error as error:
                raise RunError(f"Weights & Biases did not start: {error}") from error
            # Its own step counter drops the steps that a resumed run repeats.
            self._wandb.define_metric("*", step_metric="step")
            self.callback(self._wandb.finish)

    def log(self, step: int, metrics: Mapping[str, float | None]) -> None:
        """Sends the metrics that have a value."""
        known = {name: value for name, value in metrics.items() if value is not None}
        if self._board:
            for name, value in known.items():
                self._board.add_scalar(name, value, step)
            if time.monotonic() - self._uploaded > _UPLOAD_SECONDS:
                with storage.retried_later():
                    self._upload()
        if self._wandb:
            self._wandb.log(known | {"step": step})

    def _upload(self) -> None:
        self._uploaded = time.monotonic()
        if not storage.is_local(self._remote):
            storage.publish(self._local, self._remote)
