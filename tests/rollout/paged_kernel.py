"""Runs the Python body of vllm-tpu's paged attention kernel on a CPU, over NumPy arrays.

Pallas's interpreters cannot, since the kernel reshapes and bitcasts its buffers and copies slices of run-time size.
Here a copy ends as it starts, so this shows the kernel's arithmetic and none of its races.
"""

import contextlib
from types import SimpleNamespace
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu


class Buffer:
    """A view of flat `memory`. The last axis of `places` lists the elements that a bitcast has packed into one."""

    def __init__(self, memory, places, dtype):
        self.memory, self.places, self.dtype, self.shape = memory, places, jnp.dtype(dtype), places.shape[:-1]

    @classmethod
    def of(cls, array):
        return cls(np.array(array).ravel(), np.arange(array.size).reshape(*array.shape, 1), array.dtype)

    @property
    def at(self):
        return Views(self)

    def places_at(self, index):
        def plain(part):
            if isinstance(part, pl.Slice):
                return slice(int(part.start), int(part.start + part.size * part.stride), part.stride)
            return part if part is ... or isinstance(part, slice) else int(part)

        return self.places[tuple(map(plain, index if isinstance(index, tuple) else (index,)))]

    def __getitem__(self, index):
        return jnp.asarray(np.ascontiguousarray(self.memory[self.places_at(index)]).view(self.dtype)[..., 0])

    def __setitem__(self, index, value):
        self.memory[self.places_at(index)] = np.array(value, self.dtype, order="C")[..., None].view(self.memory.dtype)

    def __jax_array__(self):
        return self[...]

    def reshape(self, *shape):
        return Buffer(self.memory, self.places.reshape(*shape, -1), self.dtype)

    def bitcast(self, dtype):
        """A TPU packs neighbouring rows, not neighbouring columns."""
        *outer, _, lanes = self.shape
        packed = jnp.dtype(dtype).itemsize // self.dtype.itemsize
        return Buffer(self.memory, self.places.reshape(*outer, -1, packed, lanes).swapaxes(-1, -2), dtype)


class Views:
    def __init__(self, buffer):
        self.buffer = buffer

    def __getitem__(self, index):
        return Buffer(self.buffer.memory, self.buffer.places_at(index), self.buffer.dtype)


def bitcast(x, dtype):
    if jnp.dtype(dtype).itemsize >= x.dtype.itemsize:
        return Buffer.of(x).bitcast(dtype)[...]
    parts = np.array(x)[..., None].view(dtype)
    return jnp.asarray(parts.swapaxes(-1, -2).reshape(-1, x.shape[-1]))


def make_async_copy(source, target, semaphore):
    def start():
        target.memory[target.places] = source.memory[source.places]

    return SimpleNamespace(start=start, wait=lambda: None)


def loop(start, stop, **options):
    return lambda body: [body(jnp.int32(i)) for i in range(int(start), int(stop))]


def pallas_call(body, *, grid_spec, input_output_aliases, **options):
    def unwritten(spec):  # NaN, so that a read of stale memory shows
        is_float = jnp.issubdtype(spec.dtype, jnp.floating)
        return np.full(spec.shape, np.nan, spec.dtype) if is_float else np.zeros(spec.shape, np.int32)

    def call(*arrays):
        inputs = [Buffer.of(x) for x in arrays]
        outputs = [inputs[i] for i in input_output_aliases]
        body(*inputs, *outputs, *(Buffer.of(unwritten(spec)) for spec in grid_spec.scratch_shapes))
        return [x[...] for x in outputs]

    return call


def real_kernel(kernel, *arrays, **options):
    """The `ragged_paged_attention` of this module, with a v5e's block sizes."""
    with contextlib.ExitStack() as stack:
        stack.enter_context(jax.disable_jit())
        stack.enter_context(mock.patch.object(kernel, "get_tpu_version", lambda: 5))
        stack.enter_context(mock.patch.multiple(pl, pallas_call=pallas_call, loop=loop))
        stack.enter_context(mock.patch.multiple(pltpu, bitcast=bitcast, make_async_copy=make_async_copy))
        return kernel.ragged_paged_attention(*arrays, vmem_limit_bytes=1 << 27, **options)
