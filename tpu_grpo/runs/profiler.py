"""XProf traces of the steps that `run.profile_steps` names, kept in the run folder."""

import contextlib
import os
import tempfile
from collections.abc import Iterator
from pathlib import Path

import jax
from etils import epath

from tpu_grpo.config.schema import Config
from tpu_grpo.errors import InputError, RunError
from tpu_grpo.runs import storage
from tpu_grpo.system import devices, terminal


def check_profile_steps(config: Config) -> None:
    """Refuses a profile that could not be written, and warns of steps that the run does not have."""
    steps = config.run.profile_steps
    if steps and devices.uses_pathways() and storage.is_local(storage.locate(config.run.dir)):
        raise InputError("Pathways writes a profile only to a bucket. Set run.dir to one, or run.profile_steps=null.")
    beyond = [step for step in steps if step > config.train.steps]
    if beyond:
        terminal.warn(f"run.profile_steps has {beyond}, but the run ends with step {config.train.steps}.")


@contextlib.contextmanager
def profiled(config: Config, step: int) -> Iterator[None]:
    """Surrounds a step, and traces it if it is one of `run.profile_steps`. Each host writes a file of its own."""
    if step not in config.run.profile_steps:
        yield
        return
    folder, options = storage.locate(config.run.dir) / "profile", jax.profiler.ProfileOptions()
    options.session_id = f"step-{step}"  # the name of its folder, and so of its entry in XProf
    options.python_tracer_level = 0  # recording each Python call would slow the step, and swamp the trace
    # Pathways' workers write their part themselves. The others' profiler is not trusted with the bucket: after a
    # failed write it cannot be started again.
    place = contextlib.nullcontext(os.fspath(folder)) if devices.uses_pathways() else _copied_to(folder)
    with place as path, jax.profiler.trace(path, profiler_options=options):
        yield


@contextlib.contextmanager
def _copied_to(folder: epath.Path) -> Iterator[str]:
    """A temporary folder, whose files are copied if the block succeeds. A lost profile is no reason to end a run."""
    with tempfile.TemporaryDirectory(prefix="tpu-grpo-profile-") as scratch:
        yield scratch
        try:
            with storage.writing(folder):
                for file in filter(Path.is_file, Path(scratch).rglob("*")):
                    target = folder / file.relative_to(scratch)
                    target.parent.mkdir(parents=True, exist_ok=True)
                    epath.Path(file).copy(target, overwrite=True)
        except RunError as error:
            terminal.warn(f"The step's profile is lost. {error}", this_host_only=True)
        else:
            terminal.say(f"The step's profile is in {folder}.")
