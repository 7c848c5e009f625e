"""The stream of a vLLM engine, which batches and refills by itself, and what we take from each of its steps."""

import collections
from collections.abc import Callable, Collection, Mapping
from concurrent.futures import Future
from typing import Any

import numpy as np

from tpu_grpo.errors import RunError
from tpu_grpo.rollout.requests import Request, Sample
from tpu_grpo.rollout.stream import Stream
from tpu_grpo.rollout.tunix.padding import pad_logprobs
from tpu_grpo.rollout.vllm.early_ends import EarlyEnds
from tpu_grpo.rollout.vllm.feeders import Feeder


class PassCounter:
    """Adds each step of the engine to the usage of every open stream.

    A pass counts if it samples a token, so one that only reads part of a prompt does not. A row is live if its
    token is kept, so it is not while a fused call runs on past its end.
    """

    def __init__(self, engine: Any, runner: Any) -> None:
        self.streams: set[Stream] = set()
        self._replicas, self._batch_sizes = runner.dp_size, runner.num_reqs_paddings_per_dp
        scheduler = engine.engine_core.engine_core.scheduler
        self._update_from_output = scheduler.update_from_output
        scheduler.update_from_output = self._counted

    def _counted(self, scheduled: Any, sampled: Any) -> Any:
        passes = max(map(len, sampled.sampled_token_ids), default=0)
        kept = self._update_from_output(scheduled, sampled)
        if passes:
            live_rows = sum(len(output.new_token_ids) for client in kept.values() for output in client.outputs)
            computed_rows = passes * self._padded_rows(scheduled)
            for stream in list(self.streams):
                stream.usage.iterations += passes
                stream.usage.live_rows += live_rows
                stream.usage.computed_rows += computed_rows
        return kept

    def _padded_rows(self, scheduled: Any) -> int:
        """Every replica computes the smallest compiled batch that holds the busiest one's requests."""
        busiest = len(scheduled.num_scheduled_tokens)
        if self._replicas > 1:
            busiest = max(collections.Counter(scheduled.assigned_dp_rank.values()).values())
        return self._replicas * min(size for size in self._batch_sizes if size >= busiest)


def pass_logprobs_as_floats(engine: Any) -> None:
    """Makes a finished request's `logprobs` one float a token, taken straight from the runner.

    vLLM would send them through the schedulers' processes, and then make three objects a token while the chips wait.
    """
    scheduler, states = engine.engine_core.engine_core.scheduler, engine.output_processor.request_states
    update_from_output = scheduler.update_from_output

    def update(scheduled: Any, sampled: Any) -> Any:
        logprobs, sampled.logprobs = sampled.logprobs, None
        kept = update_from_output(scheduled, sampled)
        for output in (output for client in kept.values() for output in client.outputs):
            state = states.get(output.request_id)
            so_far = state.logprobs_processor.logprobs if state else None
            if logprobs is not None and so_far is not None and output.new_token_ids:
                new = logprobs.slice_request(sampled.req_id_to_index[output.request_id], len(output.new_token_ids))
                so_far.extend(new.logprobs[:, 0].tolist())  # the first column is the sampled token's
        return kept

    scheduler.update_from_output = update


class VllmStream(Stream):
    """`parameters` gives a request's SamplingParams."""

    def __init__(
        self,
        feeder: Feeder,
        counter: PassCounter,
        early_ends: EarlyEnds,
        parameters: Callable[[Request], Any],
        stop_ids: Collection[int],
    ) -> None:
        super().__init__(feeder.engine.model_config.max_model_len)
        self._feeder, self._counter, self._parameters, self._stop_ids = feeder, counter, parameters, stop_ids
        self._early_ends = early_ends
        self._names: dict[int, str] = {}
        self._futures: dict[int, Future] = {}
        counter.streams.add(self)

    def close(self) -> None:
        """Drops what is pending, and leaves the engine idle unless another stream is using it."""
        self.pending.clear()
        self._cancel(list(self._names))
        self._counter.streams.discard(self)

    def _add(self, requests: Mapping[int, Request]) -> None:
        try:
            orders = {}
            for number, request in requests.items():
                name = self._names[number] = self._feeder.new_name()
                if request.can_end:
                    self._early_ends.rules[name] = request.can_end
                orders[name] = {"prompt_token_ids": list(map(int, request.prompt))}, self._parameters(request)
            self._futures.update(zip(requests, self._feeder.submit(orders), strict=True))
        except Exception:  # vLLM refuses a request, such as one with an unknown token, after it took those before it
            self._cancel(requests)
            raise

    def _advance(self) -> dict[int, Sample]:
        self._feeder.work(self._futures.values())
        ended = [number for number, future in self._futures.items() if future.done()]
        samples = {number: self._read(number, self._futures[number].result().outputs[0]) for number in ended}
        self._forget(ended)
        return samples

    def _cancel(self, numbers: Collection[int]) -> None:
        self._feeder.abort([self._names[number] for number in numbers if number in self._names])
        self._forget(numbers)

    def _forget(self, numbers: Collection[int]) -> None:
        for number in numbers:
            if number in self._names:
                self._early_ends.rules.pop(self._names.pop(number), None)
            self._futures.pop(number, None)

    def _read(self, number: int, output: Any) -> Sample:
        if output.finish_reason not in ("stop", "length"):
            raise RunError(f"vLLM ended request {number} with finish_reason={output.finish_reason!r}.")
        tokens = np.array(output.token_ids, np.int32)
        try:
            (logprobs,) = pad_logprobs([output.logprobs or []], np.ones((1, len(tokens))))
        except ValueError as error:
            raise ValueError(f"vLLM's logprobs for request {number} are missing or not finite.") from error
        return Sample(tokens, logprobs, output.finish_reason, has_stop_token=tokens[-1] in self._stop_ids)
