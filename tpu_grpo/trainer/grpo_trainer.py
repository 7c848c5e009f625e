"""`GRPOTrainer`: training, evaluation and export from start to end, for the commands and for Python programs.

Tunix and vLLM are imported late: the host must be set up first, and a wrong input should not wait for them.
"""

import contextlib
import dataclasses
import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from tpu_grpo.config.schema import Config
from tpu_grpo.errors import InputError, memory_explained
from tpu_grpo.rollout.vllm import install
from tpu_grpo.runs.dashboards import require_wandb
from tpu_grpo.runs.folder import RunFolder, check_adapters, claim
from tpu_grpo.runs.monitor import Callback
from tpu_grpo.runs.pages.report import write_report
from tpu_grpo.system import devices, extras, guest, hosts, quiet, terminal
from tpu_grpo.system.signals import StopSignals
from tpu_grpo.trainer import task_split
from tpu_grpo.trainer.arguments import read_arguments
from tpu_grpo.trainer.length import with_length
from tpu_grpo.trainer.loading import Inputs, fingerprints, load_inputs


class GRPOTrainer:
    """One run, in the folder `run.dir`. Each method loads what it needs, and frees it before it returns.

    `config` is a dict of sections, a YAML file's path, a run folder or a shipped config's name.
    `overrides` changes its settings: a list of the command line's `key=value` words, or a dict by dotted key.
    `tasks` and `eval_tasks` replace `data.path` and `eval.path`: a `datasets.Dataset`, or a sequence of rows or of
    `Task`. `rewards` replaces the config's: an item is a callable, a name, or a dict like the config's items, whose
    `function` may be a callable. Each of the `callbacks` is called after each step, with its metrics as a dict.

    A wrong input raises `InputError`, and a run that cannot go on raises `RunError`.
    """

    def __init__(
        self,
        config: Mapping[str, Any] | str | os.PathLike[str] | Config,
        *,
        overrides: Sequence[str] | Mapping[str, Any] | None = None,
        tasks: Iterable[Any] | None = None,
        eval_tasks: Iterable[Any] | None = None,
        rewards: Sequence[Callable[..., Any] | str | Mapping[str, Any]] | None = None,
        callbacks: Sequence[Callback] = (),
    ) -> None:
        self._config, self._supplied = read_arguments(config, tasks, eval_tasks, rewards, overrides)
        if not isinstance(callbacks, Sequence) or not all(map(callable, callbacks)):
            raise InputError("callbacks must be a list of functions, each of which takes a step's metrics as a dict.")
        self._callbacks = tuple(callbacks)

    def train(self) -> str:
        """Trains, or resumes, the run up to its last step. Returns the path of its report."""
        with guest.visit(), memory_explained():
            _prepare_host(self._config)
            require_wandb(self._config)
            with hosts.crash_together(), StopSignals() as signals, contextlib.ExitStack() as stack:
                inputs, folder = hosts.on_each(lambda: self._start(stack))
                terminal.say(f"Training {self._config.model.name} on {len(inputs.tasks):,} tasks, in {folder.path}.")
                (first,) = inputs.preparer.first(inputs.tasks, 1)
                terminal.say(f"The first prompt, as the model sees it:\n{inputs.prompts.describe(first.prompt)}")
                from tpu_grpo.trainer import training

                training.train(inputs, folder, signals, self._callbacks)
                return hosts.on_leader(lambda: str(write_report(folder)))

    def evaluate(self, step: int | None = None) -> dict[str, Any]:
        """Shows how the base model and a checkpoint, by default the last, do on held-out tasks. It writes nothing.

        Returns `base` and `trained`, each with its `step` and its means by name, and the `verdict`. The last two are
        None if there is no checkpoint.
        """
        config, folder = self._config, RunFolder(self._config.run.dir)
        if not (config.eval.path or config.eval.holdout):
            raise InputError("There are no held-out tasks. Add eval.path=FILE, or give GRPOTrainer eval_tasks.")
        trained = folder.config() if folder.holds_run() else config
        check_adapters(trained, config)
        with guest.visit(), memory_explained():
            _prepare_host(config)
            with contextlib.closing(load_inputs(config, folder, self._supplied)) as inputs:
                trained_on = inputs.tasks
                if (trained.data, trained.eval.holdout) != (config.data, config.eval.holdout):
                    try:
                        trained_on, _ = task_split.read_data(trained, folder, self._supplied)
                    except InputError as error:
                        terminal.warn(f"Cannot tell whether the run trained on these tasks. {error}")
                tasks = task_split.usable_eval_tasks(inputs.eval_tasks, trained_on, inputs.preparer)
                from tpu_grpo.trainer import comparison

                if config.train.epochs:  # a reward may ask for the number of steps
                    inputs = dataclasses.replace(inputs, config=with_length(config, len(inputs.tasks), folder))
                return comparison.compare(inputs, tasks, folder, step)

    def export(self, folder: str | os.PathLike[str], *, step: int | None = None, dtype: str = "float32") -> int:
        """Writes a checkpoint, by default the last, as a Hugging Face folder. Returns its step."""
        if dtype not in ("float32", "bfloat16"):
            raise InputError(f"dtype must be 'float32' or 'bfloat16', not {dtype!r}.")
        config, run = self._config, RunFolder(self._config.run.dir)
        check_adapters(run.config(), config)
        with guest.visit(), memory_explained():
            devices.stay_offline()
            if config.model.maxtext:
                _prepare_host(config)
            from tpu_grpo.trainer.export import write_export

            return write_export(config, run, os.fspath(folder), step, dtype)

    def _start(self, stack: contextlib.ExitStack) -> tuple[Inputs, RunFolder]:
        """Loads the inputs and, on the leader, claims the folder. `stack` ends both."""
        unclaimed = RunFolder(self._config.run.dir, leader=False)
        inputs = stack.enter_context(contextlib.closing(load_inputs(self._config, unclaimed, self._supplied)))
        config = with_length(self._config, len(inputs.tasks), unclaimed)
        inputs = dataclasses.replace(inputs, config=config)
        if not hosts.is_leader():
            return inputs, unclaimed
        return inputs, stack.enter_context(claim(config, fingerprints(inputs)))


def _prepare_host(config: Config) -> None:
    if devices.process_count() > 1 and (config.rollout.engine == "vllm" or config.rollout.chips):
        raise InputError(
            f"On {devices.process_count()} hosts, rollout.engine=vllm and rollout.chips need Pathways, which "
            "`tpu-grpo launch` sets up. Without it, use rollout.engine=jax on shared chips."
        )
    if config.rollout.engine == "vllm":
        quiet.quiet_vllm()
        install.prepare()
    if config.model.maxtext:
        extras.require_maxtext()
    devices.stay_offline()
    devices.configure_jax(config.min_devices, config.model.dtype)
    terminal.console.quiet = devices.join_slice() > 0
