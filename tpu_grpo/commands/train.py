"""What each `tpu-grpo` command does. Each imports what it needs late, so that a wrong config fails at once."""

import argparse
import contextlib
import dataclasses
import os

from tpu_grpo.config.loading import load_config
from tpu_grpo.config.schema import Config
from tpu_grpo.deploy.hardware import find_slice
from tpu_grpo.errors import InputError
from tpu_grpo.system import quiet, terminal
from tpu_grpo.system.signals import StopSignals


def run_train(arguments: argparse.Namespace) -> None:
    config = _config(arguments.words)
    _prepare_host(config)
    from tpu_grpo.runs.dashboards import require_wandb
    from tpu_grpo.runs.folder import RunFolder, claim
    from tpu_grpo.runs.report import write_report
    from tpu_grpo.system import hosts
    from tpu_grpo.trainer.inputs import Inputs, load_inputs

    require_wandb(config)
    with hosts.crash_together(), StopSignals() as signals, contextlib.ExitStack() as stack:

        def start() -> tuple[Inputs, RunFolder]:
            inputs = stack.enter_context(contextlib.closing(load_inputs(config)))
            if not hosts.is_leader():
                return inputs, RunFolder(config.run.dir, leader=False)
            return inputs, stack.enter_context(claim(config, inputs.fingerprints()))

        inputs, folder = hosts.on_each(start)
        terminal.say(f"Training {config.model.name} on {len(inputs.tasks):,} tasks, in {folder.path}.")
        terminal.say(f"The first prompt, as the model sees it:\n{inputs.describe_prompt(inputs.tasks[0])}")
        from tpu_grpo.trainer import loop

        loop.train(inputs, folder, signals)
        report = hosts.on_leader(lambda: str(write_report(folder)))
    terminal.say(f"Finished; a larger train.steps continues the run. The report is {report}")


def run_check(arguments: argparse.Namespace) -> None:
    config = _config(arguments.words)
    from tpu_grpo.trainer.check import check
    from tpu_grpo.trainer.inputs import load_inputs

    inputs = load_inputs(config)
    with contextlib.closing(inputs):
        check(inputs)


def run_eval(arguments: argparse.Namespace) -> None:
    from tpu_grpo.runs.folder import RunFolder, check_adapters

    words = arguments.words
    if words and (folder := RunFolder(words[0])).holds_run():
        config = folder.config(words[1:])
    else:
        config = _config(words)
        folder = RunFolder(config.run.dir)
    if not (config.eval.path or config.eval.holdout):
        raise InputError("There are no held-out tasks. Add eval.path=FILE.")
    trained = folder.config() if folder.holds_run() else config
    check_adapters(trained, config)
    _prepare_host(config)
    from tpu_grpo.trainer.inputs import load_inputs, read_data
    from tpu_grpo.trainer.loop import compare

    inputs = load_inputs(config)
    if (trained.data, trained.eval.holdout) != (config.data, config.eval.holdout):
        # For the warning about overlap, what counts is what the run trained on.
        try:
            inputs = dataclasses.replace(inputs, tasks=read_data(trained)[0])
        except InputError as error:
            terminal.warn(f"Cannot tell whether the run trained on these tasks. {error}")
    with contextlib.closing(inputs):
        compare(inputs, folder)


def run_export(arguments: argparse.Namespace) -> None:
    from tpu_grpo.runs.folder import RunFolder, check_adapters

    folder = RunFolder(arguments.run)
    config = folder.config(arguments.words)
    check_adapters(folder.config(), config)
    os.environ["JAX_PLATFORMS"] = "cpu"  # a chip cannot hold a large model whole, and a live run may have the TPU
    if config.model.maxtext:
        _prepare_host(config)
    from tpu_grpo.trainer.export import export

    step = export(folder, arguments.words, arguments.out, arguments.step, arguments.dtype)
    terminal.say(f"Exported step {step} to {arguments.out}.")


def run_report(arguments: argparse.Namespace) -> None:
    from tpu_grpo.runs.folder import RunFolder
    from tpu_grpo.runs.report import write_report

    terminal.say(f"Wrote {write_report(RunFolder(arguments.run))}.")


def run_plan(arguments: argparse.Namespace) -> None:
    config, target = _config(arguments.words), find_slice(arguments.slice)
    if config.model.maxtext:
        raise InputError("plan knows the memory of our own models only. Remove model.maxtext for a rough guide.")
    from tpu_grpo.deploy import estimate, plan
    from tpu_grpo.trainer.inputs import configured_model

    architecture, _ = configured_model(config)
    memory = estimate.estimate(config, architecture, target)
    if not arguments.quick:
        from tpu_grpo.system import devices

        devices.stay_offline()
        terminal.say(f"Compiling the update for {target.name}, which can take minutes (--quick skips this).")
        with quiet.muffled():
            memory = plan.compiled(config, architecture, target)
    terminal.say(plan.describe(config, architecture, target, memory))
    if not memory.fits:
        raise InputError(f"This config does not fit {target.name}.")


def run_launch(arguments: argparse.Namespace) -> None:
    from tpu_grpo.deploy.launch import launch

    launch(_config(arguments.words), arguments)


def run_translate(arguments: argparse.Namespace) -> None:
    from tpu_grpo.config.maxtext_flags import translate

    text, left = translate(arguments.words)
    print(text, end="")
    if left:
        terminal.warn(f"MaxText settings with no counterpart: {len(left)}. They are listed at the top.")


def run_proxy(arguments: argparse.Namespace) -> None:
    from tpu_grpo.commands import proxy

    proxy.run(arguments)


def _prepare_host(config: Config) -> None:
    from tpu_grpo.rollout import vllm_install
    from tpu_grpo.system import devices

    if devices.process_count() > 1 and (config.rollout.engine == "vllm" or config.rollout.chips):
        raise InputError(
            f"On {devices.process_count()} hosts, rollout.engine=vllm and rollout.chips need Pathways, which "
            "`tpu-grpo launch` sets up. Without it, use rollout.engine=jax on shared chips."
        )
    if config.rollout.engine == "vllm":
        vllm_install.prepare()
    if config.model.maxtext:
        from tpu_grpo.models.maxtext import require_maxtext

        require_maxtext()
    devices.stay_offline()
    devices.configure_jax(config.min_devices, config.model.dtype)
    terminal.console.quiet = devices.join_slice() > 0


def _config(words: list[str]) -> Config:
    named = bool(words) and ("=" not in words[0] or os.path.isfile(words[0]))
    if named and (os.path.basename(words[0]) == "config.yaml" or os.path.isdir(words[0])):
        from tpu_grpo.runs.folder import RunFolder

        # A run's own config continues that run, wherever the folder is now.
        place = words[0] if os.path.isdir(words[0]) else os.path.dirname(words[0]) or "."
        if (folder := RunFolder(place, leader=False)).holds_run():
            return folder.config([f"run.dir={place}", *words[1:]])
    return load_config(words[0] if named else None, words[named:])
