"""The one way to sample: a stream takes requests at any time, and hands back each sample as it ends."""

import abc
import contextlib
import itertools
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from tpu_grpo.errors import RunError
from tpu_grpo.rollout.requests import Request, Sample, Sampling
from tpu_grpo.system import watchdog


@dataclass(frozen=True)
class Demand:
    """The most that a stream will be asked for. The JAX sampler fixes its shapes by it."""

    groups: int
    """How many prompts may be wanted at once."""
    group_size: int
    """How many samples of each."""
    prompt_tokens: int = 0
    """The longest prompt, where that may exceed the rollout's configured limit."""
    max_tokens: int = 0
    """The longest reply, likewise."""
    conversations: bool = False
    """Whether a prompt may continue an earlier request and its sample."""
    timed: bool = False
    """Whether each sample is awaited, and the clock decides when requests come. No sample may depend on that."""

    def group_of(self, request: Request) -> int:
        """The number of the request's group. A group's conversations have consecutive numbers."""
        return request.group // self.group_size if self.conversations else request.group

    @staticmethod
    def of(requests: Sequence[Request]) -> "Demand":
        """The demand of these requests, all at once. A few repeated prompts among single ones make no groups."""
        runs = itertools.groupby(requests, lambda each: (each.group, np.asarray(each.prompt, np.int32).tobytes()))
        sizes = [len(list(run)) for _, run in runs]
        groups, size = len(sizes), max(sizes)
        if groups * size > 2 * len(requests):
            groups, size = len(requests), 1
        longest_prompt = max(len(request.prompt) for request in requests)
        return Demand(groups, size, longest_prompt, max(request.max_tokens for request in requests))


@dataclass
class Usage:
    """The decoding that a stream has done. One iteration is one pass of the model, which gives each lane a token."""

    iterations: int = 0
    live_lanes: int = 0
    """Summed over the iterations: the lanes that held a request."""
    computed_lanes: int = 0
    """Summed likewise: all the lanes, empty ones included."""

    def metrics(self) -> dict[str, float]:
        """As a step logs them."""
        return {
            "sampler/iterations": self.iterations,
            "sampler/occupancy": self.live_lanes / max(self.computed_lanes, 1),
        }


class Stream(abc.ABC):
    """Samples from one set of weights. The caller gives each request a number that this stream has not seen."""

    def __init__(self, context: int) -> None:
        self._context = context
        self.pending: set[int] = set()
        """The numbers of the requests that wait for a lane, or are being decoded."""
        self.usage = Usage()
        self._tokens_reported = 0

    def add(self, requests: Mapping[int, Request]) -> None:
        """Queues the requests, in order. If one is empty or could outgrow the context, none is queued."""
        _check_requests(requests, self._context)
        self._add(requests)
        self.pending.update(requests)

    def advance(self) -> dict[int, Sample]:
        """Decodes for a short while, and returns the samples that ended meanwhile, which may be none."""
        samples = self._advance() if self.pending else {}
        self.pending.difference_update(samples)
        if self.usage.live_lanes > self._tokens_reported:  # a sampler that spins without decoding makes no progress
            self._tokens_reported = self.usage.live_lanes
            watchdog.progress()
        return samples

    def drain(self) -> dict[int, Sample]:
        """Decodes until nothing is pending."""
        samples: dict[int, Sample] = {}
        while self.pending:
            samples |= self.advance()
        return samples

    def cancel(self, numbers: Iterable[int]) -> None:
        """Drops those of the requests that are pending. They get no sample."""
        dropped = self.pending.intersection(numbers)
        if dropped:
            self.pending -= dropped
            self._cancel(dropped)

    @abc.abstractmethod
    def close(self) -> None:
        """Drops what is pending, and leaves the engine ready for a weight sync."""

    @abc.abstractmethod
    def _add(self, requests: Mapping[int, Request]) -> None: ...

    @abc.abstractmethod
    def _advance(self) -> dict[int, Sample]: ...

    @abc.abstractmethod
    def _cancel(self, numbers: Collection[int]) -> None: ...


class Engine(abc.ABC):
    """A sampler, which opens streams on its present weights. A subclass changes those inside `_syncing`."""

    def __init__(self, context: int) -> None:
        self._context = context
        self._streams: set[Stream] = set()
        self.policy_version = 0
        """How many weight syncs there have been."""

    @contextlib.contextmanager
    def stream(self, sampling: Sampling, demand: Demand) -> Iterator[Stream]:
        """A stream that closes with the block. Until then, a weight sync is an error."""
        with contextlib.closing(self._new_stream(sampling, demand)) as stream:
            self._streams.add(stream)
            try:
                yield stream
            finally:
                self._streams.remove(stream)

    def sample(self, requests: Sequence[Request], sampling: Sampling) -> list[Sample]:
        """One sample for each request, in the order of the requests."""
        if not requests:
            return []
        numbered = dict(enumerate(requests))
        _check_requests(numbered, self._context)  # before a stream makes room for them
        with self.stream(sampling, Demand.of(requests)) as stream:
            stream.add(numbered)
            samples = stream.drain()
        return [samples[number] for number in numbered]

    @abc.abstractmethod
    def _new_stream(self, sampling: Sampling, demand: Demand) -> Stream: ...

    @contextlib.contextmanager
    def _syncing(self) -> Iterator[None]:
        self._refuse_while_sampling()
        yield
        self.policy_version += 1

    def _refuse_while_sampling(self) -> None:
        """A live request would go on under other weights, from KV that is stale or gone."""
        if self._streams:
            raise RunError("The sampler's weights cannot change while it is sampling. Let its requests end first.")


def _check_requests(requests: Mapping[int, Request], context: int) -> None:
    """Raises ValueError for a request that is empty, or that could outgrow `context` tokens."""
    for number, request in requests.items():
        if not len(request.prompt) or request.max_tokens < 1:
            raise ValueError(f"Request {number} needs a prompt and a limit of at least one token.")
        if len(request.prompt) + request.max_tokens > context:
            raise ValueError(
                f"Request {number} has {len(request.prompt)} prompt tokens and asks for {request.max_tokens} more, "
                f"but the sampler holds {context}."
            )
