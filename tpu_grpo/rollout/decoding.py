"""The JAX sampler's jitted programs. Device code.

Every array has a leading axis of data shards, and no row ever leaves its shard. A prompt's KV is stored
once, in a slot that up to `group` rows share; each row stores only the KV of its own tokens.
"""

import functools
from dataclasses import dataclass
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int, UInt32

from tpu_grpo.config.schema import SAMPLER_COPY_LIMIT
from tpu_grpo.models import softmax
from tpu_grpo.models.decoder import Decoder, Params, Trunk, matmul
from tpu_grpo.models.sharding import FSDP, TP, ceil_div, constrain
from tpu_grpo.rollout.choice import choose, restrict
from tpu_grpo.rollout.kv_cache import Cache

_PREFILL_CHUNK = 128
_STEPS_A_CALL = 32  # a running program cannot be interrupted, and a stop signal must not wait long


class Weights(NamedTuple):
    """The parameters as decoding reads them: stacked, cast to the compute dtype, and placed."""

    trunk: Trunk
    head: Float[Array, "vocab embed"] | None  # None: tied to the embedding


class Prompts[A](NamedTuple):
    """Each slot's prompt. Its last token is not prefilled: that starts each row's decoding.

    `A` is NumPy's array type on the host, and JAX's on the devices.
    """

    tokens: Int[A, "shards slots tokens"]
    prefilled: Int[A, "shards slots"]  # the prompt's length, less one
    cached: Int[A, "shards slots"]  # how many of the tokens the slot's cache holds already


class Running[A](NamedTuple):
    """The samples that are still being decoded, one a row. `A` is as in `Prompts`."""

    seat: Int[A, "shards rows"]  # slot * group + the row's place among those that share the slot
    key: UInt32[A, "shards rows 2"]  # of the sample's random stream
    limit: Int[A, "shards rows"]  # the most tokens that it may have
    token: Int[A, "shards rows"]  # the next step's input
    live: Bool[A, "shards rows"]


class Results(NamedTuple):
    """What has been sampled. It is kept by seat, since a sample changes its row when the batch shrinks."""

    tokens: Int[Array, "shards seats tokens"]
    logprobs: Float[Array, "shards seats tokens"]
    lengths: Int[Array, "shards seats"]


class State(NamedTuple):
    """What one decode step hands to the next. The cache has the rows' own tokens, not their prompts."""

    step: Int[Array, ""]
    rows: Running[Array]
    cache: Cache
    results: Results


@dataclass(frozen=True)
class Decoding:
    """The programs of one model and one way to truncate. Equal instances share what has been compiled."""

    decoder: Decoder
    stop_ids: tuple[int, ...]
    top_k: int | None = None
    top_p: float | None = None

    @functools.partial(jax.jit, static_argnums=0)
    def weights(self, params: Params) -> Weights:
        """Prepares the parameters for decoding. Each data shard gets its own copy if the model is small enough."""
        a, mesh = self.decoder.architecture, self.decoder.mesh
        size = sum(x.size for x in params.values()) * jnp.dtype(a.dtype).itemsize // mesh.shape[TP]
        whole = size <= SAMPLER_COPY_LIMIT
        trunk = self.decoder.trunk(params, whole=whole)
        head = constrain(self.decoder.head(params).astype(a.dtype), mesh, TP if whole else (FSDP, TP))
        head_is_embedding = a.tied and whole
        return Weights(trunk, None if head_is_embedding else head)

    @functools.partial(jax.jit, static_argnums=(0, 1, 2))
    def empty_slots(self, slots: int, width: int) -> Cache:
        """A cache for `slots` prompts of up to `width` tokens on each shard."""
        return Cache.empty(self.decoder, slots, width, _PREFILL_CHUNK)

    @functools.partial(jax.jit, static_argnums=0, donate_argnums=3)
    def prefill(self, trunk: Trunk, prompts: Prompts[Array], cache: Cache) -> Cache:
        """Runs each prompt once, a chunk at a time, from the end of what is cached to its own end."""
        shards, slots, width = prompts.tokens.shape
        chunk = cache.block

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
            _, cache = self.decoder.hidden(trunk, tokens, positions[None], attend, cache)
            return cache.place(self.decoder)

        def fill(slot: Array, cache: Cache) -> Cache:
            cached, wanted = prompts.cached[:, slot], prompts.prefilled[:, slot]
            # The shards move together, so the loop covers what any of them lacks.
            start = jnp.where(cached < wanted, cached, width).min()
            stop = jnp.where(cached < wanted, wanted, 0).max()
            return jax.lax.fori_loop(start // chunk, ceil_div(stop, chunk), functools.partial(run, slot), cache)

        return jax.lax.fori_loop(0, slots, fill, cache).place(self.decoder)

    @functools.partial(jax.jit, static_argnums=(0, 2))
    def start(self, rows: Running[Array], width: int) -> State:
        """The state before the first step, with room for `width` sampled tokens in each row."""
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
        prompts: Prompts[Array],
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
        self,
        state: State,
        weights: Weights,
        prompts: Prompts[Array],
        shared: Cache,
        temperature: Array,
        allowed: Array | None,
    ) -> State:
        step, rows, cache, results = state
        shards, slots = prompts.prefilled.shape
        seats = results.lengths.shape[1]
        group = seats // slots
        prefilled = jnp.take_along_axis(prompts.prefilled, rows.seat // group, axis=1)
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
