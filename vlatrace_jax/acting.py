"""Calls a policy for many episodes, each with its own knockout and noise."""

import collections
from collections.abc import Callable, Iterator, Mapping, Sequence
import functools
from typing import Any, NamedTuple, cast
import zlib

import jax
import jax.numpy as jnp
import numpy as np

from vlatrace_jax import errors
from vlatrace_jax import knockout as knockout_lib
from vlatrace_jax import policy as policy_lib

# By whether the policy is light. One call of any other fills a CPU's matrix
# units.
_BATCH_ON_CPUS = {False: 1, True: 8}
_BATCH_ON_ACCELERATORS = {False: 16, True: 512}


class Query(NamedTuple):
  """One episode's request for actions.

  Attributes:
    instruction: The task's text.
    images: One slot of `env.Observation.images`, or None on the device.
    state: One slot of `env.Observation.state`, likewise.
    knockout: The attention to remove.
    moment: What `moment` returns, which decides the noise.
  """

  instruction: str
  images: Any
  state: Any
  knockout: knockout_lib.Knockout
  moment: np.ndarray


def moment(
  seed: int, suite: str, task: int, trial: int, replan: int
) -> np.ndarray:
  """Names a call. Conditions are left out, so that they share their noise."""
  suite_number = zlib.crc32(suite.encode())
  return np.array([seed, suite_number, task, trial, replan], np.uint32)


def noise(moment: Any, shape: tuple[int, ...]) -> jax.Array:
  """Draws a call's noise, whatever JAX's random settings are."""
  with jax.threefry_partitionable(True):
    key = jax.random.key(0, impl="threefry2x32")
    for part in moment:
      key = jax.random.fold_in(key, part)
    return jax.random.normal(key, shape, np.float32)


def choose_batch_size(described: policy_lib.Description, given: Any) -> int:
  """Returns how many rows one call of a model takes."""
  if given is None:
    on_cpu = jax.default_backend() == "cpu"
    return (_BATCH_ON_CPUS if on_cpu else _BATCH_ON_ACCELERATORS)[
      described.light
    ]
  return errors.check_count("policy_batch_size", given)


def batches(
  rows: Mapping[int, tuple[Any, ...]], size: int
) -> Iterator[tuple[np.ndarray, Any]]:
  """Stacks rows of one shape. A batch's last row fills it up."""
  by_shape = collections.defaultdict(list)
  for index, row in rows.items():
    by_shape[tuple(map(np.shape, jax.tree.leaves(row)))].append(index)
  for group in by_shape.values():
    for start in range(0, len(group), size):
      indices = group[start : start + size]
      indices += indices[-1:] * (size - len(indices))
      chosen = [rows[index] for index in indices]
      batch = jax.tree.map(lambda *leaves: np.stack(leaves), *chosen)
      yield np.array(indices, np.int32), batch


def for_each_row(function: Callable, weights: Any, *batch: Any) -> Any:
  """Maps `function(weights, *row)` over a batch, inside `jit`."""
  one = functools.partial(function, weights)
  if jax.default_backend() == "cpu" and len(jax.tree.leaves(batch)[0]) > 1:
    # A CPU's kernels round a batch's last rows otherwise than its first.
    return jax.lax.map(lambda row: one(*row), batch)
  return jax.vmap(one)(*batch)


@jax.jit
def _scatter(chunks: jax.Array, slots: jax.Array, new: jax.Array) -> jax.Array:
  return chunks.at[slots].set(new)


class Actor:
  """Runs a policy in batches of one fixed size.

  An episode's arithmetic then depends on neither the number of environments
  nor its neighbours, and one program serves every knockout.
  """

  def __init__(self, policy: policy_lib.Policy, batch_size: int | None = None):
    if not policy.description.acts:
      name = policy.description.origins.get("checkpoint", "This checkpoint")
      raise errors.UserError(
        f"{name} is a vision-language model that has not learned to act. Name "
        "a later stage as --checkpoint."
      )
    self.batch_size = choose_batch_size(policy.description, batch_size)
    self.description = policy.description
    self._policy = policy
    self.program = jax.jit(functools.partial(for_each_row, self._act_once))
    self.direct_program = jax.jit(self._act_directly)
    self._direct = cast(policy_lib.DirectPolicy, policy)
    self._tokenize = functools.cache(lambda text: self._direct.tokenize(text))

  def act(self, queries: Sequence[Query]) -> list[np.ndarray]:
    """Returns each query's chunk of simulator actions."""
    policy = self._policy
    rows = {
      index: (policy.prepare(*query[:3]), query.knockout, query.moment)
      for index, query in enumerate(queries)
    }
    # Every batch is dispatched before the first is awaited.
    running = [
      (indices, self.program(policy.weights, *batch))
      for indices, batch in batches(rows, self.batch_size)
    ]
    chunks = {}
    for indices, result in running:
      for index, chunk in zip(indices, np.asarray(result), strict=True):
        chunks[index] = policy.to_env(chunk, queries[index].state)
    return [chunks[index] for index in range(len(queries))]

  def act_directly(
    self, images: jax.Array, queries: Mapping[int, Query]
  ) -> jax.Array:
    """Like `act` for a `DirectPolicy`, but waits for and fetches nothing.

    Args:
      images: What `env.DeviceEnv.look` returned.
      queries: Some of its slots' requests.

    Returns:
      A chunk for every slot, which is zero where there was no query.
    """
    rows = {
      slot: (
        policy_lib.Inputs(None, *self._tokenize(query.instruction)),
        query.knockout,
        query.moment,
      )
      for slot, query in queries.items()
    }
    chunks = None
    for slots, batch in batches(rows, self.batch_size):
      new = self.direct_program(self._policy.weights, images, slots, *batch)
      if chunks is None:
        chunks = jnp.zeros((len(images), *new.shape[1:]), new.dtype)
      chunks = _scatter(chunks, slots, new)
    assert chunks is not None
    return chunks

  def _act_directly(
    self,
    weights: Any,
    images: jax.Array,
    slots: jax.Array,
    prompts: policy_lib.Inputs,
    *rest: Any,
  ) -> jax.Array:
    inputs = prompts._replace(images=images[slots])
    return self._direct.to_env_on_device(self.program(weights, inputs, *rest))

  def _act_once(
    self,
    weights: Any,
    inputs: policy_lib.Inputs,
    knockout: knockout_lib.Knockout,
    moment: jax.Array,
  ) -> jax.Array:
    context, _ = self._policy.encode(weights, inputs, knockout)
    drawn = noise(moment, self.description.noise_shape)
    return self._policy.decode(weights, context, drawn, knockout)[0]


def one_for_each(
  policies: Mapping[str, policy_lib.Policy], batch_size: int | None
) -> dict[str, Actor]:
  """Returns an actor for each suite. Those of one policy share its programs."""
  distinct = {id(policy): policy for policy in policies.values()}
  actors = {key: Actor(policy, batch_size) for key, policy in distinct.items()}
  return {suite: actors[id(policy)] for suite, policy in policies.items()}
