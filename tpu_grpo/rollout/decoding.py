"""The JAX sampler's jitted programs. Device code.

Every array has a leading axis of data shards, and no row ever leaves its shard. A prompt's KV is stored
once, in a slot that up to `group` rows share; each row stores only the KV of its own tokens.
"""

import functools
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array

from tpu_grpo.config.schema import SAMPLER_COPY_LIMIT
from tpu_grpo.models import softmax
from tpu_grpo.models.decoder import Decoder, Params, Trunk, matmul
from tpu_grpo.models.sharding import FSDP, TP, constrain
from tpu_grpo.rollout.choice import choose, restrict
from tpu_grpo.rollout.kv_cache import Cache

_PREFILL_CHUNK = 128
_STEPS_A_CALL = 32  # a running program cannot be interrupted, and a stop signal must not wait long


class Weights(NamedTuple):
    trunk: Trunk
    head: Array | None  # None: tied to the embedding


class Prompts(NamedTuple):
    """`[shards, slots, ...]`. A prompt's last token is not prefilled: it starts each row's decoding."""

    tokens: Any
    prefilled: Any
    cached: Any  # how many of the tokens the slot's cache holds already


class Rows(NamedTuple):
    """`[shards, rows, ...]`: the samples that are still being decoded."""

    seat: Any  # slot * group + the row's place among those that share the slot
    key: Any
    limit: Any
    token: Any
    live: Any


class Results(NamedTuple):
    """`[shards, seats, ...]`."""

    tokens: Array
    logprobs: Array
    lengths: Array


class State(NamedTuple):
    step: Array
    rows: Rows
    cache: Cache
    results: Results


@dataclass(frozen=True)
class Decoding:
    decoder: Decoder
    stop_ids: tuple[int, ...]
    top_k: int | None = None
    top_p: float | None = None

    @functools.partial(jax.jit, static_argnums=0)
    def weights(self, params: Params) -> Weights:
        a, mesh = self.decoder.architecture, self.decoder.mesh
        size = sum(x.size for x in params.values()) * jnp.dtype(a.dtype).itemsize // mesh.shape[TP]
        whole = size <= SAMPLER_COPY_LIMIT
        trunk = self.decoder.trunk(params, whole=whole)
        head = constrain(self.decoder.head(params).astype(a.dtype), mesh, TP if whole else (FSDP, TP))
        return Weights(trunk, None if a.tied and whole else head)

    @functools.partial(jax.jit, static_argnums=(0, 1, 2))
    def empty_slots(self, slots: int, width: int) -> Cache:
        return Cache.empty(self.decoder, slots, width, _PREFILL_CHUNK)

    @functools.partial(jax.jit, static_argnums=0, donate_argnums=3)
    def prefill(self, trunk: Trunk, prompts: Prompts, cache: Cache) -> Cache:
        """Runs each prompt once, a chunk at a time, from the end of what is cached to its own end."""
        (shards, slots, width), chunk = prompts.tokens.shape, cache.block

        def run(slot: Array, i: Array, cache: Cache) -> Cache:
            positions = i * chunk + jnp.arange(chunk)

            def attend(cache: Cache, layer: Array, q: Array, k: Array, v: Array) -> tuple[Cache, Array]:
                cache = cache.write(layer, slot, i * chunk, k.swapaxes(1, 2)[:, None], v.swapaxes(1, 2)[:, None])
                queries = q.swapaxes(1, 2).reshape(shards, 1, k.shape[2], -1, q.shape[-1])
                own = jnp.tile(positions, q.shape[2] // k.shape[2])[:, None]
                partial = softmax.Partial.empty(queries.shape)
                partial = cache.attend(partial, queries, layer, slot, (i + 1) * chunk, lambda keys: keys <= own)
                return cache, partial.output().reshape(shards, -1, chunk, q.shape[-1]).swapaxes(1, 2).astype(q.dtype)

            tokens = jax.lax.dynamic_slice_in_dim(prompts.tokens[:, slot], i * chunk, chunk, axis=1)
            return self.decoder.hidden(trunk, tokens, positions[None], attend, cache)[1].place(self.decoder)

        def fill(slot: Array, cache: Cache) -> Cache:
            cached, wanted = prompts.cached[:, slot], prompts.prefilled[:, slot]
            start, stop = jnp.where(cached < wanted, cached, width).min(), jnp.where(cached < wanted, wanted, 0).max()
            return jax.lax.fori_loop(start // chunk, -(-stop // chunk), functools.partial(run, slot), cache)

        return jax.lax.fori_loop(0, slots, fill, cache).place(self.decoder)

    @functools.partial(jax.jit, static_argnums=(0, 2))
    def start(self, rows: Rows, width: int) -> State:
        shape = (*rows.seat.shape, width)
        results = Results(jnp.zeros(shape, jnp.int32), jnp.zeros(shape), jnp.zeros(shape[:2], jnp.int32))
        return self._place(State(jnp.int32(0), rows, Cache.empty(self.decoder, shape[1], width), results))

    @functools.partial(jax.jit, static_argnums=(0, 2))
    def shrink(self, state: State, size: int) -> State:
        """Keeps `size` rows of each shard, the live ones among them."""
        kept = jnp.argsort(~state.rows.live, axis=1)[:, :size]
        rows = jax.tree.map(lambda x: jax.vmap(lambda x, index: x[index])(x, kept), state.rows)
        return self._place(state._replace(rows=rows, cache=state.cache.take(kept)))

    @functools.partial(jax.jit, static_argnums=0, donate_argnums=1)
    def decode(
        self,
        state: State,
        weights: Weights,
        prompts: Prompts,
        shared: Cache,
        temperature: Array,
        floor: Array,
        allowed: Array | None,
    ) -> tuple[State, Array]:
        """Decodes for a while, and says whether any shard still has more than `floor` live rows.

        `allowed` has a grammar's bitmask for each seat, which holds for one step.
        """

        def busy(state: State) -> Array:
            return state.rows.live.sum(axis=1).max() > floor

        pause = state.step + (_STEPS_A_CALL if allowed is None else 1)
        state = jax.lax.while_loop(
            lambda state: busy(state) & (state.step < pause),
            lambda state: self._place(self._step(state, weights, prompts, shared, temperature, allowed)),
            state,
        )
        return state, constrain(busy(state), self.decoder.mesh)

    @functools.partial(jax.jit, static_argnums=0)
    def collect[T](self, arrays: T) -> T:
        """Replicated, so that every host can read them."""
        return jax.tree.map(lambda x: constrain(x, self.decoder.mesh), arrays)

    def _step(
        self, state: State, weights: Weights, prompts: Prompts, shared: Cache, temperature: Array, allowed: Array | None
    ) -> State:
        step, rows, cache, results = state
        shards, slots = prompts.prefilled.shape
        seats = results.lengths.shape[1]
        prefilled = jnp.take_along_axis(prompts.prefilled, rows.seat // (seats // slots), axis=1)
        longest = jnp.where(rows.live, prefilled, 0).max()

        def attend(cache: Cache, layer: Array, q: Array, k: Array, v: Array) -> tuple[Cache, Array]:
            cache = cache.write(layer, 0, step, k[..., None, :], v[..., None, :])
            queries = q.reshape(*k.shape[:3], -1, q.shape[-1])
            # The rows of a slot read its prompt's KV together, as one matrix product.
            seated = jax.vmap(lambda x, seat: jnp.zeros((seats, *x.shape[1:]), x.dtype).at[seat].set(x))
            grouped = seated(queries, rows.seat).reshape(shards, slots, -1, *queries.shape[2:]).swapaxes(2, 3)
            flat = grouped.reshape(*grouped.shape[:3], -1, q.shape[-1])
            ends = prompts.prefilled[..., None, None, None]
            partial = shared.attend(softmax.Partial.empty(flat.shape), flat, layer, 0, longest, lambda i: i < ends)

            def by_row(x: Array) -> Array:
                x = x.reshape(*grouped.shape[:-1], -1).swapaxes(2, 3).reshape(shards, seats, *queries.shape[2:4], -1)
                return jax.vmap(lambda x, seat: x[seat])(x, rows.seat)

            partial = cache.attend(jax.tree.map(by_row, partial), queries, layer, 0, step + 1, lambda i: i <= step)
            return cache, partial.output().reshape(q.shape).astype(q.dtype)

        hidden, cache = self.decoder.hidden(weights.trunk, rows.token, prefilled + step, attend, cache)
        head = weights.trunk.embedding if weights.head is None else weights.head
        logits = constrain(matmul("drh,vh->drv", hidden, head, jnp.float32), self.decoder.mesh, FSDP)
        if allowed is not None:
            logits = restrict(logits, jax.vmap(lambda masks, seat: masks[seat])(allowed, rows.seat))

        def draw(key: Array, logits: Array) -> tuple[Array, Array]:
            key = jax.random.fold_in(jax.random.wrap_key_data(key, impl="threefry2x32"), step)
            return choose(key, logits, temperature, self.top_k, self.top_p)

        token, logprob = jax.vmap(jax.vmap(draw))(rows.key, logits)
        record = jax.vmap(lambda table, seat, value: table.at[seat, step].set(value))
        results = Results(
            record(results.tokens, rows.seat, token),
            record(results.logprobs, rows.seat, logprob),
            jax.vmap(lambda table, seat, live: table.at[seat].add(live))(results.lengths, rows.seat, rows.live),
        )
        live = rows.live & (step + 1 < rows.limit) & ~jnp.isin(token, jnp.array(self.stop_ids, jnp.int32))
        return State(step + 1, rows._replace(token=token, live=live), cache, results)

    def _place(self, state: State) -> State:
        mesh = self.decoder.mesh
        rows, results = jax.tree.map(lambda x: constrain(x, mesh, FSDP), (state.rows, state.results))
        return State(constrain(state.step, mesh), rows, state.cache.place(self.decoder), results)
