"""Calls a policy for many episodes, each with its own knockout and noise."""

import collections
from collections.abc import Sequence
from typing import Any, NamedTuple
import zlib

import jax
import numpy as np

from vlatrace_jax import errors
from vlatrace_jax import knockout as knockout_lib
from vlatrace_jax import policy as policy_lib

_BATCH_ON_ACCELERATORS = 16


class Query(NamedTuple):
  """One episode's request for actions.

  Attributes:
    instruction: The task's text.
    images: One slot of `env.Observation.images`.
    state: One slot of `env.Observation.state`.
    knockout: The attention to remove.
    moment: What `moment` returns, which decides the noise.
  """

  instruction: str
  images: np.ndarray
  state: np.ndarray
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


class Actor:
  """Runs a policy in batches of one fixed size.

  An episode's arithmetic then depends on neither the number of environments
  nor its neighbours, and one program serves every knockout.
  """

  def __init__(self, policy: policy_lib.Policy, batch_size: int | None = None):
    if batch_size is None:
      # One call already fills a CPU's matrix units.
      on_cpu = jax.default_backend() == "cpu"
      batch_size = 1 if on_cpu else _BATCH_ON_ACCELERATORS
    self.batch_size = errors.check_count("policy_batch_size", batch_size)
    self.description = policy.description
    self._policy = policy
    self.program = jax.jit(jax.vmap(self._act_once, in_axes=(None, 0, 0, 0)))

  def act(self, queries: Sequence[Query]) -> list[np.ndarray]:
    """Returns each query's chunk of simulator actions."""
    policy = self._policy
    by_length = collections.defaultdict(list)
    for index, query in enumerate(queries):
      inputs = policy.prepare(query.instruction, query.images, query.state)
      row = (inputs, query.knockout, query.moment)
      by_length[len(inputs.token_ids)].append((index, row))
    # Every batch is dispatched before the first is awaited.
    running = []
    for group in by_length.values():
      for start in range(0, len(group), self.batch_size):
        indices, rows = zip(
          *group[start : start + self.batch_size], strict=True
        )
        rows += rows[-1:] * (self.batch_size - len(rows))
        batch = jax.tree.map(lambda *leaves: np.stack(leaves), *rows)
        running.append((indices, self.program(policy.weights, *batch)))
    chunks = {}
    for indices, result in running:
      for index, chunk in zip(indices, np.asarray(result), strict=False):
        chunks[index] = policy.to_env(chunk, queries[index].state)
    return [chunks[index] for index in range(len(queries))]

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
