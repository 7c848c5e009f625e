"""The fsdp x tp mesh, and shardings that leave an axis whole where the mesh does not divide it."""

import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental import mesh_utils
from jax.sharding import AbstractMesh, Mesh, NamedSharding, PartitionSpec

FSDP, TP = "fsdp", "tp"
"""The mesh's axes: `fsdp` splits batches and stored weights, and `tp` splits heads and the MLP's width."""

type Axis = str | tuple[str, ...] | None
"""The mesh axes over which one axis of an array is split."""


def make_mesh(devices: Sequence[jax.Device], tp: int = 1) -> Mesh:
    """An fsdp x tp mesh of these devices. A whole TPU slice is ordered to follow its physical links."""
    shape = (len(devices) // tp, tp)
    if devices[0].platform == "tpu" and len(devices) == len(devices[0].client.devices()):
        return Mesh(mesh_utils.create_device_mesh(shape, devices, allow_split_physical_axes=True), (FSDP, TP))
    return Mesh(np.array(devices).reshape(shape), (FSDP, TP))


def standard_mesh(mesh: Mesh) -> Mesh:
    """The same devices in the same order under our axis names: every axis but a last `tp` is `fsdp`."""
    if mesh.empty:
        return make_mesh(jax.local_devices()[:1])
    tp = mesh.devices.shape[-1] if mesh.axis_names[-1] == TP else 1
    return Mesh(mesh.devices.reshape(-1, tp), (FSDP, TP))


def mesh_of(array: jax.Array) -> Mesh:
    """The mesh that the array lives on, under our axis names."""
    if isinstance(array.sharding, NamedSharding) and isinstance(array.sharding.mesh, Mesh):
        return standard_mesh(array.sharding.mesh)
    return make_mesh(list(array.devices()))


def platform(mesh: Mesh | AbstractMesh) -> str:
    """What the mesh's programs compile for, which the host's default device need not be."""
    return mesh.abstract_mesh.abstract_device.platform


def device_kind(mesh: Mesh) -> str:
    """JAX's name for the mesh's devices, such as `TPU v5 lite`."""
    return mesh.abstract_mesh.abstract_device.device_kind


def fit(mesh: Mesh | AbstractMesh, shape: Sequence[int], axes: Sequence[Axis]) -> PartitionSpec:
    """`axes` as a spec, less those that the mesh lacks or that do not divide the shape evenly."""

    def divides(size: int, axis: Axis) -> bool:
        if axis is None:
            return True
        names = (axis,) if isinstance(axis, str) else axis
        if any(name not in mesh.shape for name in names):
            return False
        return size % math.prod(mesh.shape[name] for name in names) == 0

    return PartitionSpec(*(a if divides(size, a) else None for size, a in zip(shape, axes, strict=False)))


def ceil_div[N: (int, jax.Array)](size: N, part: int) -> N:
    """How many parts cover `size`. Unlike `math.ceil`, it also takes a traced integer."""
    return -(-size // part)


def pad_to_multiple(x: jax.Array, multiple: int, axis: int = 0) -> jax.Array:
    """x with zeros at the end of one axis, so that as many devices can split it."""
    widths = [(0, 0)] * x.ndim
    widths[axis] = (0, -x.shape[axis] % multiple)
    return jnp.pad(x, widths)


def constrain(x: jax.Array, mesh: Mesh, *axes: Axis) -> jax.Array:
    """Tells the compiler to split x's leading axes so, as far as they `fit`. With no axes, x is replicated."""
    return jax.lax.with_sharding_constraint(x, NamedSharding(mesh, fit(mesh, x.shape, axes)))


def put_batch(tree: Any, mesh: Mesh) -> Any:
    """Host arrays, which every process holds whole, as device arrays with axis 0 split over `fsdp`."""
    sharding = NamedSharding(mesh, PartitionSpec(FSDP))
    return jax.tree.map(lambda x: jax.make_array_from_callback(x.shape, sharding, x.__getitem__), tree)
