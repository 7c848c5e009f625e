"""The two ways to keep a vLLM engine going: we step it, or Tunix's server thread does.

Either way a request becomes a future, so several streams and threads can share one engine.
"""

import abc
import concurrent.futures
import contextlib
import itertools
from collections.abc import Callable, Collection, Iterator, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, override

from tpu_grpo.errors import RunError
from tpu_grpo.rollout.vllm.protocols import LLMEngine, Parameters

Order = tuple[dict[str, list[int]], Parameters]
"""A prompt and its SamplingParams, as vLLM takes them."""

_WAIT_SECONDS = 0.05


class Feeder(abc.ABC):
    """Feeds vLLM's `LLMEngine`. A request's future gives vLLM's final output for it."""

    def __init__(self, engine: LLMEngine) -> None:
        self.engine = engine
        self._names = itertools.count()

    def new_name(self) -> str:
        """A request id that the engine has not seen."""
        return f"tpu-grpo-{next(self._names)}"

    @abc.abstractmethod
    def submit(self, orders: Mapping[str, Order]) -> list[Future]:
        """Queues the requests under these names, in order."""

    @abc.abstractmethod
    def work(self, futures: Collection[Future]) -> None:
        """Lets the engine decode for a short while, for a caller that waits for these futures."""

    @abc.abstractmethod
    def abort(self, names: Collection[str]) -> None:
        """Drops those of the requests that have not ended. If no other is left, the engine is then idle."""

    @abc.abstractmethod
    def clear_prefix_cache(self) -> None:
        """Raises RunError if vLLM refuses. Tunix ignores a refusal, and the next policy then reads stale KV."""

    @contextlib.contextmanager
    def promptly(self) -> Iterator[None]:
        """Meanwhile no request waits for others to come."""
        yield

    def _settle(self) -> None:
        """vLLM lets go of an ended request in its next step. Under async scheduling a batch is still in flight."""
        if self.engine.has_unfinished_requests():
            return
        core = self.engine.engine_core.engine_core
        while core.batch_queue or core.scheduler.has_finished_requests():
            self.engine.step()

    def _clear_prefix_cache(self) -> None:
        self._settle()
        if not self.engine.reset_prefix_cache():
            raise RunError(
                "vLLM could not clear its prefix cache, because a request still holds a part of it. "
                "Let every request that was given to the engine end before the weights change."
            )


class SteppingFeeder(Feeder):
    """Steps the engine when asked to, always on one thread of its own.

    Python raises KeyboardInterrupt on the main thread only. In the middle of a step it would lose the donated KV
    cache, or leave the pipes of the data-parallel schedulers out of turn. Here the step ends, and the abort follows it.
    """

    def __init__(self, engine: LLMEngine) -> None:
        super().__init__(engine)
        # Never shut down: Tunix's learner closes the rollout when it ends, and its caller may still sample.
        self._thread = ThreadPoolExecutor(1, "vllm-step")
        self._futures: dict[str, Future] = {}
        self._failure: Exception | None = None

    @override
    def submit(self, orders: Mapping[str, Order]) -> list[Future]:
        return self._call(self._submit, orders)

    def work(self, futures: Collection[Future]) -> None:
        """One step of the engine: one pass of the model, or one fused call."""
        self._call(self._fatal_if_it_fails, self._step)

    def abort(self, names: Collection[str]) -> None:
        """A failure is raised by the next call instead, so that it cannot hide the error that led to the abort."""
        with contextlib.suppress(Exception):
            self._call(self._fatal_if_it_fails, lambda: self._abort(names))

    @override
    def clear_prefix_cache(self) -> None:
        self._call(self._clear_prefix_cache)

    def _call[T](self, function: Callable[..., T], *arguments: object) -> T:
        def unless_failed() -> T:
            if self._failure:
                raise RunError(f"vLLM cannot go on after an earlier failure: {self._failure!r}") from self._failure
            return function(*arguments)

        return self._thread.submit(unless_failed).result()

    def _fatal_if_it_fails(self, function: Callable[[], None]) -> None:
        """After half a step, vLLM's scheduler and its runner disagree about what has been computed."""
        try:
            function()
        except Exception as error:
            self._failure = error
            raise

    def _submit(self, orders: Mapping[str, Order]) -> list[Future]:
        for name, (prompt, parameters) in orders.items():
            self.engine.add_request(name, prompt, parameters)
            self._futures[name] = Future()
        return [self._futures[name] for name in orders]

    def _step(self) -> None:
        for output in self.engine.step():
            if output.finished:
                self._futures.pop(output.request_id).set_result(output)

    def _abort(self, names: Collection[str]) -> None:
        self.engine.abort_request(list(names))
        for name in names:
            self._futures.pop(name, None)
        self._settle()


class ServerFeeder(Feeder):
    """Tunix's server mode, where a `VLLMInProcessDriver` steps the engine whenever it has requests."""

    def __init__(self, server: Any) -> None:
        super().__init__(server.llm_engine)
        self._server = server

    @override
    def submit(self, orders: Mapping[str, Order]) -> list[Future]:
        requests = [
            {"request_id": name, "prompt": prompt, "params": params} for name, (prompt, params) in orders.items()
        ]
        return self._server.submit_requests(requests)

    def work(self, futures: Collection[Future]) -> None:
        """Waits until one of the futures is done, or for a moment."""
        done, _ = concurrent.futures.wait(futures, _WAIT_SECONDS, concurrent.futures.FIRST_COMPLETED)
        failure = self._server.last_error
        if failure and not done:  # the server's thread has ended, and would never answer
            raise RunError(f"vLLM cannot go on after an earlier failure: {failure!r}") from failure

    @override
    def abort(self, names: Collection[str]) -> None:
        if self._server.last_error:
            return
        for name in names:
            self._server.cancel(name)
        with self._server._engine_lock:
            self._settle()

    @override
    def clear_prefix_cache(self) -> None:
        with self._server._engine_lock:
            self._clear_prefix_cache()

    @contextlib.contextmanager
    def promptly(self) -> Iterator[None]:
        """Meanwhile the server does not wait for its threshold of requests."""
        threshold, self._server._submission_threshold = self._server._submission_threshold, 0
        try:
            yield
        finally:
            self._server._submission_threshold = threshold
