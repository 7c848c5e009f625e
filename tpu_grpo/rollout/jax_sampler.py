"""The JAX sampler's host side: seats requests in fixed shapes, and drives the jitted programs."""

import itertools
import math
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from tpu_grpo.models import sharding
from tpu_grpo.models.decoder import Decoder, Params
from tpu_grpo.records import common_prefix
from tpu_grpo.rollout.decoding import Decoding, Prompts, Running, Weights
from tpu_grpo.rollout.kv_cache import Cache
from tpu_grpo.rollout.requests import Request, Sample, Sampling, check_requests

_MAX_HALVINGS = 3
_FEW_TOKENS = 8
"""Replies this short are over before a smaller batch repays its compilation. Each doubling allows one halving."""


class JaxSampler:
    """`max_rows` is how many samples one data shard decodes at once; further requests wait their turn.

    `steady` seats requests that share no prompt in all those rows, however few they are. The rounds of
    multi-turn episodes then compile once, though each has fewer requests than the last. It also keeps the
    prompts' KV for the next call, so call `forget` when the weights change.
    """

    def __init__(
        self,
        decoder: Decoder,
        stop_ids: Sequence[int],
        prompt_tokens: int,
        completion_tokens: int,
        max_rows: int,
        steady: bool = False,
    ) -> None:
        self._steady = steady
        self._kept: tuple[Prompts[np.ndarray], Cache] | None = None
        self._decoder, self._stop_ids, self._max_rows = decoder, tuple(stop_ids), max_rows
        self._prompt_tokens, self._completion_tokens = prompt_tokens, completion_tokens
        self._shards = decoder.mesh.shape[sharding.FSDP]
        # Below these sizes a step's time goes to reading the weights, so fewer rows would gain nothing.
        self._min_rows = 4 if sharding.platform(decoder.mesh) == "cpu" else 16

    def forget(self) -> None:
        """Drops the prompts' KV that was kept from the last call."""
        self._kept = None

    def sample(self, params: Params, requests: Sequence[Request], sampling: Sampling) -> list[Sample]:
        """One sample for each request, in order. What does not fit the rows at once is decoded in waves."""
        check_requests(requests, self._decoder.architecture.context or 1 << 31)
        if not requests:
            return []
        decoding = Decoding(self._decoder, self._stop_ids, sampling.top_k, sampling.top_p)
        weights = decoding.weights(params)
        slots = _share_prompts(requests, self._max_rows)
        group = max(map(len, slots))
        most_slots = self._shards * (self._max_rows // group)
        waves = math.ceil(len(slots) / most_slots)
        slots_a_shard = math.ceil(len(slots) / (waves * self._shards))
        per_wave = slots_a_shard * self._shards
        longest = max(len(request.prompt) for request in requests)
        # The configured sizes, unless a request needs more: one shape serves every step.
        prompt_width = _width(self._prompt_tokens, longest)
        if self._steady and (group == 1 or longest > self._prompt_tokens):
            group, per_wave = 1, self._max_rows * self._shards
            slots = _own_slots(requests, per_wave)
            prompt_width = _width(self._prompt_tokens + self._completion_tokens, longest)
        width = _width(self._completion_tokens, max(request.max_tokens for request in requests))
        samples: dict[int, Sample] = {}
        for wave in itertools.batched(slots, per_wave):
            seats = np.full((per_wave, group), -1)
            for slot, members in zip(seats, wave, strict=False):
                slot[: len(members)] = members
            seats = seats.reshape(-1, self._shards, group).swapaxes(0, 1)
            samples |= self._run(decoding, weights, requests, seats, prompt_width, width, sampling.temperature)
        return [samples[i] for i in range(len(requests))]

    def _run(
        self,
        decoding: Decoding,
        weights: Weights,
        requests: Sequence[Request],
        seats: np.ndarray,
        prompt_width: int,
        width: int,
        temperature: float,
    ) -> dict[int, Sample]:
        host_prompts, host_rows = _lay_out(requests, seats, prompt_width)
        prompts, shared = self._prefill(decoding, weights, host_prompts)
        rows: Running[jax.Array] = sharding.put_rows(host_rows, self._decoder.mesh)
        state = decoding.start(rows, width)
        # The batch halves as rows finish. Every call passes through every size, so all compile on the first.
        size = rows.seat.shape[1]
        halvings = min(_MAX_HALVINGS, (width // _FEW_TOKENS).bit_length() - 1)
        halves = [size >> n for n in range(1, halvings + 1)]
        halves = [half for half in halves if half >= self._min_rows]
        guide = _Guide(requests, seats.reshape(rows.seat.shape))
        for floor in [*halves, 0]:
            busy = True
            while busy:
                allowed = sharding.put_rows(guide.allowed, self._decoder.mesh)
                settings = np.float32(temperature), np.int32(floor), allowed
                state, busy = decoding.decode(state, weights, prompts, shared, *settings)
                if allowed is not None:
                    guide.follow(*jax.device_get(decoding.collect((state.step, state.rows))))
            if floor:
                state = decoding.shrink(state, floor)
        tokens, logprobs, lengths = jax.device_get(decoding.collect(state.results))
        samples = {}
        for seat, index in np.ndenumerate(seats.reshape(lengths.shape)):
            if index >= 0:
                length = lengths[seat]
                ids, values = tokens[seat][:length].copy(), logprobs[seat][:length].copy()
                stopped = ids[-1] in self._stop_ids
                samples[int(index)] = Sample(ids, values, "stop" if stopped else "length", stopped)
        return samples

    def _prefill(
        self, decoding: Decoding, weights: Weights, prompts: Prompts[np.ndarray]
    ) -> tuple[Prompts[jax.Array], Cache]:
        """The prompts on the devices, and their KV. What a slot held in the last call is not computed again."""
        if self._kept and self._kept[0].tokens.shape == prompts.tokens.shape:
            before, cache = self._kept
            for slot, length in np.ndenumerate(before.prefilled):
                prompts.cached[slot] = common_prefix(before.tokens[slot][:length], prompts.tokens[slot])
            self.forget()
        else:
            self.forget()  # first, to free its memory
            cache = decoding.empty_slots(*prompts.tokens.shape[1:])
        placed = sharding.put_rows(prompts, self._decoder.mesh)
        cache = decoding.prefill(weights.trunk, placed, cache)
        if self._steady:
            self._kept = prompts, cache
        return placed, cache


class _Guide:
    """The tokens that each seat's grammar allows next, or None if no request has a grammar."""

    def __init__(self, requests: Sequence[Request], seats: np.ndarray) -> None:
        seated = {seat: requests[index] for seat, index in np.ndenumerate(seats) if index >= 0}
        grammars = {seat: request.grammar for seat, request in seated.items() if request.grammar}
        self._cursors = {seat: grammar.cursor() for seat, grammar in grammars.items()}
        self.allowed: Any = None
        if grammars:
            words = next(iter(grammars.values())).words
            self.allowed = np.full((*seats.shape, words), 0xFFFFFFFF, np.uint32)
            for seat, cursor in self._cursors.items():
                self.allowed[seat] = cursor.allowed()

    def follow(self, step: int, rows: Running[np.ndarray]) -> None:
        self.allowed = self.allowed.copy()  # on CPU the device's array aliases the last one
        for shard, row in np.argwhere(rows.live):
            seat = (shard, rows.seat[shard, row])
            cursor = self._cursors.get(seat)
            if cursor is not None and cursor.length < step:
                cursor.advance(rows.token[shard, row])
                self.allowed[seat] = cursor.allowed()


def _share_prompts(requests: Sequence[Request], max_rows: int) -> list[tuple[int, ...]]:
    """The requests of each slot. Slots are equally large, so a few repeats among singles share nothing."""
    runs = [list(run) for _, run in itertools.groupby(range(len(requests)), lambda i: requests[i].sharing_key)]
    group = min(max(map(len, runs)), max_rows)
    slots = [slot for run in runs for slot in itertools.batched(run, group)]
    return slots if len(slots) * group <= 2 * len(requests) else [(i,) for i in range(len(requests))]


def _own_slots(requests: Sequence[Request], count: int) -> list[tuple[int, ...]]:
    """A slot each. Where it can be, that is slot number `group`, so that a conversation finds its KV there."""
    wanted = {request.group: (i,) for i, request in enumerate(requests) if 0 <= request.group < count}
    if len(wanted) < len(requests):
        return [(i,) for i in range(len(requests))]
    return [wanted.get(slot, ()) for slot in range(count)]


def _width(configured: int, needed: int) -> int:
    width = configured if needed <= configured else 1 << (needed - 1).bit_length()
    return width if width <= 128 else math.ceil(width / 128) * 128


def _lay_out(
    requests: Sequence[Request], seats: np.ndarray, prompt_width: int
) -> tuple[Prompts[np.ndarray], Running[np.ndarray]]:
    """`seats` is `[shards, slots, group]`, and holds each seat's index among the requests, or -1 if it is empty."""
    shards, slots, group = seats.shape
    tokens = np.zeros((shards, slots, prompt_width), np.int32)
    prefilled = np.zeros((shards, slots), np.int32)
    key = np.zeros((*seats.shape, 2), np.uint32)
    limit, last = np.zeros((2, *seats.shape), np.int32)
    for seat, index in np.ndenumerate(seats):
        if index >= 0:
            request = requests[index]
            key[seat] = np.random.SeedSequence([len(request.seed), *request.seed]).generate_state(2)
            limit[seat], last[seat] = request.max_tokens, request.prompt[-1]
            shard, slot, place = seat
            if place == 0:
                tokens[shard, slot, : len(request.prompt)] = request.prompt
                prefilled[shard, slot] = len(request.prompt) - 1
    shape = (shards, slots * group)
    rows = Running[np.ndarray](
        seat=np.tile(np.arange(slots * group, dtype=np.int32), (shards, 1)),
        key=key.reshape(*shape, 2),
        limit=limit.reshape(shape),
        token=last.reshape(shape),
        live=(seats >= 0).reshape(shape),
    )
    return Prompts(tokens, prefilled, np.zeros_like(prefilled)), rows
