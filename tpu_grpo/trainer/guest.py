"""A run inside someone else's process, such as a notebook's: it leaves that process as it found it."""

import asyncio
import contextlib
import gc
import os
import sys
import sysconfig
import traceback
from collections.abc import Iterator
from types import FrameType

import jax

from tpu_grpo.system import quiet, signals

_PACKAGE = os.path.dirname(os.path.dirname(__file__))
_NOT_THE_USERS = tuple(folder + os.sep for folder in (_PACKAGE, *map(sysconfig.get_path, ("purelib", "stdlib"))))


@contextlib.contextmanager
def visit() -> Iterator[None]:
    """Surrounds a training, an evaluation or an export.

    A notebook's event loop waits for the cell anyway, so it is hidden meanwhile. Then all code runs as in a script:
    rewards stay on the main thread, where signals work, and may start loops of their own.
    """
    caller = sys._getframe(2)  # past contextlib's
    outer_loop = asyncio._get_running_loop()
    precision = jax.config.jax_default_matmul_precision
    asyncio._set_running_loop(None)
    try:
        with quiet.without_advice():
            yield
    finally:
        asyncio._set_running_loop(outer_loop)
        jax.config.update("jax_default_matmul_precision", precision)
        if not signals.owns_the_process():  # a command's memory goes with its process, and this takes seconds
            gc.unfreeze()  # a run freezes its objects, and the model's arrays are among them
            _clear_frames_under(caller)
            gc.collect()


def _clear_frames_under(caller: FrameType) -> None:
    """Drops the local variables of the calls that `caller` made, wherever a traceback has kept them.

    They hold the model, the optimiser's state and the KV cache. A notebook keeps its last exception, and vLLM keeps
    one from its first import. The user's own functions keep their variables, for a debugger.
    """
    frames = [each for each in gc.get_objects() if type(each) is FrameType]
    for frame in frames:
        is_under = any(outer is caller for outer, _ in traceback.walk_stack(frame))
        if is_under and frame.f_code.co_filename.startswith(_NOT_THE_USERS):
            with contextlib.suppress(RuntimeError):  # it is still running
                frame.clear()
