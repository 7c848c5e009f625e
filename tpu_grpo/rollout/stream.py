"""The one way to sample: a stream takes requests at any time, and hands back each sample as it ends."""

import abc
import itertools
from collections.abc import Collection, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Protocol

import numpy as np

from tpu_grpo.rollout.requests import Request, Sample, Sampling, check_requests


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
    """The decoding that a stream has done. One iteration is one pass of the model, which gives each row a token."""

    iterations: int = 0
    live_rows: int = 0
    """Summed over the iterations: the rows that held a request."""
    computed_rows: int = 0
    """Summed likewise: all the rows, empty ones included."""

    def metrics(self) -> dict[str, float]:
        """As a step logs them."""
        return {"sampler/iterations": self.iterations, "sampler/occupancy": self.live_rows / max(self.computed_rows, 1)}


class Stream(abc.ABC):
    """Samples from one set of weights. The caller gives each request a number that this stream has not seen."""

    def __init__(self, context: int) -> None:
        self._context = context
        self.pending: set[int] = set()
        """The numbers of the requests that wait for a row, or are being decoded."""
        self.usage = Usage()

    def add(self, requests: Mapping[int, Request]) -> None:
        """Queues the requests, in order. If one is empty or could outgrow the context, none is queued."""
        check_requests(requests, self._context)
        self._add(requests)
        self.pending.update(requests)

    def advance(self) -> dict[int, Sample]:
        """Decodes for a short while, and returns the samples that ended meanwhile, which may be none."""
        samples = self._advance() if self.pending else {}
        self.pending.difference_update(samples)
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


class Engine(Protocol):
    """All that episodes need of a sampler. `policy_version` counts its weight syncs."""

    policy_version: int

    def stream(self, sampling: Sampling, demand: Demand) -> AbstractContextManager[Stream]:
        """A stream that closes with the block."""
