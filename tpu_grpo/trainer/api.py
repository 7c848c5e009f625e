"""Training, evaluation and export from start to end. The commands call these, and so can a Python program.

Tunix and vLLM are imported late: the host must be set up first, and a wrong input should not wait for them.
"""

import contextlib

from tpu_grpo.config.schema import Config
from tpu_grpo.errors import InputError
from tpu_grpo.rollout import vllm_install
from tpu_grpo.runs.dashboards import require_wandb
from tpu_grpo.runs.folder import RunFolder, check_adapters, claim
from tpu_grpo.runs.report import write_report
from tpu_grpo.system import devices, extras, hosts, terminal
from tpu_grpo.system.signals import StopSignals
from tpu_grpo.trainer import data
from tpu_grpo.trainer.inputs import Inputs, fingerprints, load_inputs


def train(config: Config) -> str:
    """Trains, or resumes, the run in `run.dir` up to `train.steps`. Returns the path of its report."""
    _prepare_host(config)
    require_wandb(config)
    with hosts.crash_together(), StopSignals() as signals, contextlib.ExitStack() as stack:

        def start() -> tuple[Inputs, RunFolder]:
            unclaimed = RunFolder(config.run.dir, leader=False)
            inputs = stack.enter_context(contextlib.closing(load_inputs(config, unclaimed)))
            if not hosts.is_leader():
                return inputs, unclaimed
            contents = fingerprints(inputs.tasks, inputs.architecture, inputs.tokenizer.chat_template)
            return inputs, stack.enter_context(claim(config, contents))

        inputs, folder = hosts.on_each(start)
        terminal.say(f"Training {config.model.name} on {len(inputs.tasks):,} tasks, in {folder.path}.")
        (first,) = inputs.preparer.first(inputs.tasks, 1)
        terminal.say(f"The first prompt, as the model sees it:\n{inputs.prompts.describe(first.prompt)}")
        from tpu_grpo.trainer import training

        training.train(inputs, folder, signals)
        return hosts.on_leader(lambda: str(write_report(folder)))


def evaluate(config: Config, folder: RunFolder) -> None:
    """Shows how the base model and the folder's last checkpoint, if any, do on held-out tasks. It writes nothing."""
    if not (config.eval.path or config.eval.holdout):
        raise InputError("There are no held-out tasks. Add eval.path=FILE.")
    trained = folder.config() if folder.holds_run() else config
    check_adapters(trained, config)
    _prepare_host(config)
    with contextlib.closing(load_inputs(config, folder)) as inputs:
        trained_on = inputs.tasks
        if (trained.data, trained.eval.holdout) != (config.data, config.eval.holdout):
            try:
                trained_on, _ = data.read_data(trained, folder)
            except InputError as error:
                terminal.warn(f"Cannot tell whether the run trained on these tasks. {error}")
        tasks = data.usable_eval_tasks(inputs.eval_tasks, trained_on, inputs.preparer)
        from tpu_grpo.trainer import comparison

        comparison.compare(inputs, tasks, folder)


def export(config: Config, folder: RunFolder, out: str, step: int | None = None, dtype: str = "float32") -> int:
    """Writes a checkpoint, by default the last, to `out` as a Hugging Face folder. Returns its step.

    It loads the whole model on JAX's first device, so on a TPU host set JAX_PLATFORMS=cpu before JAX is imported.
    """
    check_adapters(folder.config(), config)
    if config.model.maxtext:
        _prepare_host(config)
    from tpu_grpo.trainer.export import write_export

    return write_export(config, folder, out, step, dtype)


def _prepare_host(config: Config) -> None:
    if devices.process_count() > 1 and (config.rollout.engine == "vllm" or config.rollout.chips):
        raise InputError(
            f"On {devices.process_count()} hosts, rollout.engine=vllm and rollout.chips need Pathways, which "
            "`tpu-grpo launch` sets up. Without it, use rollout.engine=jax on shared chips."
        )
    if config.rollout.engine == "vllm":
        vllm_install.prepare()
    if config.model.maxtext:
        extras.require_maxtext()
    devices.stay_offline()
    devices.configure_jax(config.min_devices, config.model.dtype)
    terminal.console.quiet = devices.join_slice() > 0
