"""The phases of a step: their times, and their names in a profile."""

import contextlib
import time
from collections import defaultdict
from collections.abc import Iterator

import jax

from tpu_grpo.system import watchdog


class Stopwatch:
    """Times one step, and its phases: `with watch(phase): ...`."""

    def __init__(self) -> None:
        self._start = time.perf_counter()
        self._seconds: defaultdict[str, float] = defaultdict(float)

    @contextlib.contextmanager
    def __call__(self, phase: str) -> Iterator[None]:
        """Adds the block's time to this phase. Its end is progress."""
        start = time.perf_counter()
        with jax.profiler.TraceAnnotation(phase):
            yield
        watchdog.progress()
        self._seconds[phase] += time.perf_counter() - start

    def metrics(self) -> dict[str, float]:
        """Seconds of each phase, and of the whole step so far."""
        seconds = self._seconds | {"step": time.perf_counter() - self._start}
        return {f"time/{phase}": value for phase, value in seconds.items()}
