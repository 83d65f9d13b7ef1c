"""Spreads rows over this process's devices, and large weights over several.

Episodes never depend on each other, so no program spans hosts. A mesh has an
axis of replicas, each with its own rows, and one over which a replica's weights
are split.
"""

from collections.abc import Callable
from concurrent import futures
import contextlib
import functools
import os
from typing import Any

import jax
from jax import sharding
import numpy as np

from vlatrace_jax import errors
from vlatrace_jax.system import host

ROWS, WEIGHTS = "rows", "weights"

_SHARDS_VARIABLE = "VLATRACE_WEIGHT_SHARDS"
# The rest of a device is for activations, physics and the renderer.
_MOST_OF_MEMORY = 0.7

# XLA would take 75% of a GPU as it starts, leaving too little for Warp and the
# renderer. It reads this when a device is first used, so it cannot wait.
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")

_launcher = futures.ThreadPoolExecutor(1, thread_name_prefix="launcher")
_cores = futures.ThreadPoolExecutor(host.cores(), thread_name_prefix="core")


def launch(function: Callable[..., Any], *arguments: Any) -> Callable[[], Any]:
  """Calls a function on another thread, after all those launched before it.

  XLA starts a GPU's kernels from the thread that calls a program, and a policy
  has thousands of them. This leaves the caller free to prepare the next batch.

  Args:
    function: It does not see JAX's settings of the calling thread.
    *arguments: What it is called with.

  Returns:
    A function that waits for the result, or raises the error.
  """
  return _launcher.submit(function, *arguments).result


def launch_on_a_core(
  program: Callable[..., Any], *arguments: Any
) -> Callable[[], Any]:
  """Like `launch`, but runs as many CPU programs at once as there are cores."""
  # XLA runs one thread's programs in turn. Waiting for the result keeps the
  # next program for whichever thread is free first.
  return _cores.submit(
    lambda: jax.block_until_ready(program(*arguments))
  ).result


def finish_launching() -> None:
  """Waits until all that was launched has been handed to the devices.

  Warp records a CUDA graph from XLA's stream. Kernels that another thread
  started meanwhile would become part of that graph.
  """
  launch(lambda: None)()


def on_host() -> contextlib.AbstractContextManager[Any]:
  """Runs JAX on the CPU, where it need not queue behind the policy."""
  try:
    return jax.default_device(jax.local_devices(backend="cpu")[0])
  except RuntimeError:  # JAX_PLATFORMS leaves the CPU out.
    return contextlib.nullcontext()


def mesh(weight_shards: int = 1) -> sharding.Mesh:
  """Arranges all devices of this process as `[replicas, weight_shards]`."""
  grid = np.array(jax.local_devices()).reshape(-1, weight_shards)
  return sharding.Mesh(grid, (ROWS, WEIGHTS))


def whole_blocks(rows: int) -> int:
  """Rounds a count up, so that every device gets as many rows."""
  return rows + -rows % jax.local_device_count()


def over_rows(
  function: Callable[..., Any],
  *,
  shared: int = 0,
  on: sharding.Mesh | None = None,
) -> Callable[..., Any]:
  """Gives each replica a block of a batched function's rows, inside `jit`.

  Args:
    function: Its arguments and results have a leading axis of rows, which must
      divide by the number of replicas.
    shared: How many of its first arguments have no such axis.
    on: By default, every device is a replica.

  Returns:
    A function with the same results, in which replicas exchange nothing.
  """

  @functools.wraps(function)
  def spread(*arguments: Any) -> Any:
    grid = mesh() if on is None else on
    if grid.shape[ROWS] == 1:
      return function(*arguments)
    rows = sharding.PartitionSpec(ROWS)
    return jax.shard_map(
      function,
      mesh=grid,
      in_specs=(sharding.PartitionSpec(),) * shared
      + (rows,) * (len(arguments) - shared),
      out_specs=rows,
      # The compiler partitions split weights by itself.
      axis_names={ROWS} if grid.shape[WEIGHTS] > 1 else {ROWS, WEIGHTS},
      check_vma=False,
    )(*arguments)

  return spread


def split_rows(tree: Any, on: sharding.Mesh | None = None) -> Any:
  """Puts each replica's block of rows on it. One device needs nothing done."""
  grid = mesh() if on is None else on
  if grid.size == 1:
    return tree
  rows = sharding.NamedSharding(grid, sharding.PartitionSpec(ROWS))
  return jax.device_put(tree, rows)


def free_bytes() -> int | None:
  """Returns what the fullest device can still be given, or None on a CPU."""
  reports = [device.memory_stats() or {} for device in jax.local_devices()]
  if not all("bytes_limit" in report for report in reports):
    return None
  return min(
    report["bytes_limit"] - report.get("bytes_in_use", 0) for report in reports
  )


def room() -> int | None:
  """Returns how much of `free_bytes` one thing may take."""
  free = free_bytes()
  return None if free is None else int(_MOST_OF_MEMORY * free)


def fitting(most: int, bytes_each: int) -> int:
  """Halves a count until that many things have `room` on one device."""
  limit = room()
  while most > 1 and limit is not None and most * bytes_each > limit:
    most //= 2
  return most


def weight_shards(model_bytes: int) -> int:
  """Returns the fewest devices that one copy of a model fits on."""
  count = jax.local_device_count()
  divisors = [size for size in range(1, count + 1) if count % size == 0]
  if chosen := os.environ.get(_SHARDS_VARIABLE, "").strip():
    if chosen not in map(str, divisors):
      raise errors.UserError(
        f"{_SHARDS_VARIABLE}={chosen} does not divide this process's {count} "
        f"devices. Use one of {', '.join(map(str, divisors))}, or unset it."
      )
    return int(chosen)
  limit = room() or np.inf
  return next((size for size in divisors if model_bytes / size <= limit), count)


def put_weight(weight: Any, shards: int, axis: int | None) -> jax.Array:
  """Moves a weight to the first device, or splits it within each replica.

  Args:
    weight: An array on the host.
    shards: How many devices hold one replica.
    axis: Along which it is split. If None, each device holds all of it.

  Returns:
    The weight on its devices.
  """
  if shards == 1:
    return jax.device_put(weight)
  parts: list[str | None] = [None] * weight.ndim
  if axis is not None:
    parts[axis] = WEIGHTS
  spec = sharding.PartitionSpec(*parts)
  return jax.device_put(weight, sharding.NamedSharding(mesh(shards), spec))


def replicate(weights: Any) -> tuple[Any, sharding.Mesh]:
  """Returns weights that every replica has, and the mesh of those replicas."""
  for leaf in jax.tree.leaves(weights):
    held_on = getattr(getattr(leaf, "sharding", None), "mesh", None)
    if held_on is not None and held_on.shape.get(WEIGHTS, 1) > 1:
      return weights, held_on
  grid = mesh()
  if grid.size > 1:
    everywhere = sharding.NamedSharding(grid, sharding.PartitionSpec())
    weights = jax.device_put(weights, everywhere)
  return weights, grid


def is_split(traced: Any) -> bool:
  """Returns whether an array inside `jit` was computed from split weights."""
  meshes = (jax.typeof(traced).sharding.mesh, sharding.get_abstract_mesh())
  return any(grid.shape.get(WEIGHTS, 1) > 1 for grid in meshes)


def kind() -> str:
  """Returns what sort of device this process has, such as `NVIDIA H100`."""
  return jax.local_devices()[0].device_kind


def on_cuda() -> bool:
  """Returns whether JAX runs on NVIDIA GPUs."""
  return "cuda" in jax.local_devices()[0].client.platform_version.lower()


def compute_capability() -> float:
  """Returns an NVIDIA GPU's generation, such as 9.0 for an H100, or else 0."""
  return float(getattr(jax.local_devices()[0], "compute_capability", 0))


def names(on: sharding.Mesh) -> list[str]:
  """Names each replica: its kind, and among several devices, their ids."""
  if jax.device_count() == 1:
    return [kind()]
  return [
    f"{kind()}:{'+'.join(str(device.id) for device in replica)}"
    for replica in on.devices
  ]
