"""Runs a function of one example on rows, in batches of one fixed size."""

import collections
from collections.abc import Callable, Iterator, Mapping, Sequence
import functools
import itertools
import logging
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from vlatrace_jax import devices
from vlatrace_jax import policy as policy_lib
from vlatrace_jax.system import limits

# By whether the policy is light. One call of any other fills a CPU's matrix
# units. An accelerator's are upper bounds, which its memory may lower.
_BATCH_ON_CPUS = {False: 1, True: 8}
_BATCH_ON_ACCELERATORS = {False: 64, True: 512}
_FILLER = -1
# XLA would share each of a small model's loops among threads, which takes more
# time than it saves. Whole calls run side by side instead.
_FOR_ONE_CORE = {"xla_disable_hlo_passes": "cpu-parallel-task-assigner"}


class Call(NamedTuple):
  """One call of a program, perhaps still running.

  Attributes:
    rows: Whose result is at each place; negative where a batch was filled up.
    wait: Returns what the program returns, once it has been launched.
  """

  rows: np.ndarray
  wait: Callable[[], Any]

  def part(self, key: Any) -> "Call":
    """Returns the call with only one item of its result."""
    return Call(self.rows, lambda: self.wait()[key])


class Runner:
  """Runs one model's programs on every device of this process.

  Attributes:
    batch_size: Rows in one call, on each replica of the model.
  """

  def __init__(self, policy: policy_lib.Policy, batch_size: int | None):
    self._policy, self._may_shrink = policy, batch_size is None
    self.batch_size = choose_batch_size(policy.description, batch_size)
    self._executables: dict[Any, Any] = {}
    self._take = jax.jit(self._over_rows(lambda whole, rows: whole[rows]))
    self._put = jax.jit(self._over_rows(_put))

  @functools.cached_property
  def _placed(self) -> tuple[Any, jax.sharding.Mesh]:
    return devices.replicate(self._policy.weights)

  @functools.cached_property
  def _own_weight_types(self) -> tuple[Any, ...]:
    # Cached, since flattening a network takes as long as a small model's call.
    return _types(self.weights)

  @functools.cached_property
  def _gives_each_call_a_core(self) -> bool:
    on_one_cpu = jax.default_backend() == "cpu" and self.mesh.size == 1
    return on_one_cpu and self._policy.description.light

  @property
  def weights(self) -> Any:
    """The weights, on every replica."""
    return self._placed[0]

  @property
  def mesh(self) -> jax.sharding.Mesh:
    """The devices, by replica."""
    return self._placed[1]

  def release(self) -> None:
    """Frees its copies of the weights, until they are needed again."""
    vars(self).pop("_placed", None)

  def compile(self, function: Callable[..., Any]) -> Any:
    """Turns `function(weights, *row)` into a program for batches."""
    program = self._over_rows(functools.partial(for_each_row, function), 1)
    program.__name__ = for_each_row.__name__  # For profiles and the cache.
    return jax.jit(program)

  def start(
    self,
    program: Any,
    weights: Any,
    rows: Mapping[int, tuple[Any, ...]],
    replicas: Mapping[int, int | None] | None = None,
    images: jax.Array | None = None,
  ) -> list[Call]:
    """Launches all the calls that some rows need, and waits for none.

    Args:
      program: What `compile` returned.
      weights: Its first argument.
      rows: Its others, for each row.
      replicas: Where some of the rows must run.
      images: Images that are on the device, by row, for `Inputs` without any.
        A row then runs on the replica that holds its block of them.

    Returns:
      The calls.
    """
    count = self.mesh.shape[devices.ROWS]
    if images is not None:
      replicas = {row: row * count // len(images) for row in rows}
    calls = []
    launch: Callable[..., Callable[[], Any]] = devices.launch
    if self._gives_each_call_a_core:
      launch = devices.launch_on_a_core
    is_own = weights is self.weights
    weight_types = self._own_weight_types if is_own else _types(weights)
    for places, batch in batches(rows, self.batch_size, count, replicas):
      if images is not None:
        taken = self._take(images, places % (len(images) // count))
        batch = [
          argument._replace(images=taken)
          if isinstance(argument, policy_lib.Inputs) and argument.images is None
          else argument
          for argument in batch
        ]
      batch = devices.split_rows(batch, self.mesh)
      # Programs are traced on this thread, under the caller's JAX settings.
      signature = (program, weight_types, _types(batch))
      if signature not in self._executables:
        executable = self._compile_to_fit(program, weights, batch)
        if executable is None:
          self.batch_size //= 2
          logging.getLogger(__name__).info(
            "The device's memory lowers --policy_batch_size to %d.",
            self.batch_size,
          )
          return self.start(program, weights, rows, replicas, images)
        self._executables[signature] = executable
      wait = launch(self._executables[signature], weights, *batch)
      calls.append(Call(places, wait))
    return calls

  def gather_on_device(self, calls: Sequence[Call], count: int) -> jax.Array:
    """Puts results at their rows of `count` zeros, each on its replica."""
    first = calls[0].wait()
    whole = jnp.zeros((count, *first.shape[1:]), first.dtype)
    whole = devices.split_rows(whole, self.mesh)
    for rows, wait in calls:
      whole = self._put(whole, rows, wait())
    return whole

  def _over_rows(
    self, function: Callable[..., Any], shared: int = 0
  ) -> Callable[..., Any]:
    # The mesh is known only once the weights are read.
    return lambda *arguments: devices.over_rows(
      function, shared=shared, on=self.mesh
    )(*arguments)

  def _compile_to_fit(self, program: Any, weights: Any, batch: Any) -> Any:
    """Returns an executable, or None if the batch had better be smaller."""
    can_shrink = self._may_shrink and self.batch_size > 1
    options = _FOR_ONE_CORE if self._gives_each_call_a_core else None
    try:
      executable = program.lower(weights, *batch).compile(options)
    except RuntimeError as error:
      # A TPU's compiler refuses a program that does not fit.
      if can_shrink and "RESOURCE_EXHAUSTED" in str(error):
        return None
      raise
    if can_shrink and (room := devices.room()) is not None:
      needs = executable.memory_analysis()
      if needs and needs.temp_size_in_bytes + needs.output_size_in_bytes > room:
        return None
    return executable


def choose_batch_size(described: policy_lib.Description, given: Any) -> int:
  """Returns how many rows one call of a model takes."""
  if given is None:
    on_cpu = jax.default_backend() == "cpu"
    return (_BATCH_ON_CPUS if on_cpu else _BATCH_ON_ACCELERATORS)[
      described.light
    ]
  return limits.check("policy_batch_size", given)


def at_most(batch_size: int | None, rows: int) -> int | None:
  """Lowers a user's batch size to the rows that there will ever be at once.

  Args:
    batch_size: None stands for the default, which stays as it is: on an
      accelerator, rounding would otherwise depend on the amount of work.
    rows: How many there are.

  Returns:
    A size that gives the same results on a CPU.
  """
  if batch_size is None:
    return None
  # A batch of one runs another program; see `for_each_row`.
  return min(batch_size, max(rows, 2))


def batches(
  rows: Mapping[int, tuple[Any, ...]],
  size: int,
  count: int = 1,
  replicas: Mapping[int, int | None] | None = None,
) -> Iterator[tuple[np.ndarray, Any]]:
  """Stacks rows of one shape, in a block for each replica.

  Args:
    rows: Trees of arrays.
    size: The rows of a block. Copies of another row fill it up.
    count: The blocks of a batch.
    replicas: The block that a row must be in, if any.

  Yields:
    What `Call.rows` holds, and the batch.
  """
  leaves, turns = {}, itertools.cycle(range(count))
  groups: dict[Any, Any] = collections.defaultdict(
    lambda: [[] for _ in range(count)]
  )
  for index, row in rows.items():
    leaves[index], structure = jax.tree.flatten(row)
    block = (replicas or {}).get(index)
    group = groups[structure, *map(np.shape, leaves[index])]
    group[next(turns) if block is None else block].append(index)
  for (structure, *_), blocks in groups.items():
    for start in range(0, max(map(len, blocks)), size):
      places = np.full((count, size), _FILLER, np.int32)
      for place, block in zip(places, blocks, strict=True):
        place[: len(block[start : start + size])] = block[start : start + size]
      filled = np.where(places == _FILLER, places.max(), places).ravel()
      columns = zip(*(leaves[index] for index in filled.tolist()), strict=True)
      yield places.ravel(), structure.unflatten(map(np.array, columns))


def for_each_row(function: Callable, weights: Any, *batch: Any) -> Any:
  """Maps `function(weights, *row)` over a batch, inside `jit`."""
  one = functools.partial(function, weights)
  if jax.default_backend() == "cpu" and len(jax.tree.leaves(batch)[0]) > 1:
    # A CPU's kernels round a batch's last rows otherwise than its first.
    return jax.lax.map(lambda row: one(*row), batch)
  return jax.vmap(one)(*batch)


def fetch(calls: Sequence[Call]) -> dict[int, np.ndarray]:
  """Waits for calls that return one array, and returns it by row."""
  return {
    row: values
    for rows, wait in calls
    for row, values in zip(rows.tolist(), np.asarray(wait()), strict=True)
    if row != _FILLER
  }


def _types(tree: Any) -> tuple[Any, ...]:
  """Returns all about some arguments that an executable is compiled for."""
  leaves, structure = jax.tree.flatten(tree)
  return structure, *map(jax.typeof, leaves)


def _put(block: jax.Array, rows: jax.Array, new: jax.Array) -> jax.Array:
  places = jnp.where(rows == _FILLER, len(block), rows % len(block))
  return block.at[places].set(new, mode="drop")
