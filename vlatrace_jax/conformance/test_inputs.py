"""The frames and weights on which a policy must tell knockouts apart."""

from collections.abc import Callable, Iterator, Sequence
import functools
import hashlib
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from vlatrace_jax import observations
from vlatrace_jax import policy as policy_lib
from vlatrace_jax.conformance import calling
from vlatrace_jax.conformance import knockout_parts
from vlatrace_jax.plugins import problems

_EVIDENCE = ("hidden", "attention", "logits")
_MOST_FRAMES = 3
_MOST_BYTES_TO_COPY = 2**30


class TestInput:
  """One observation and one set of weights, with what each knockout gave."""

  def __init__(
    self, policy: Any, weights: Any, frame: observations.Frame, seed: int
  ):
    self.frame, self.weights, self.seed = frame, weights, seed
    self.inputs = calling.prepare(policy, frame)
    self.noise = calling.noise(policy.description, seed)
    self._stack = policy.description.stack
    self.digest = functools.cache(self._digest)

  def run(
    self, program: Callable, parts: knockout_parts.Parts
  ) -> tuple[Any, Any]:
    """Returns the actions and the record, on the host."""
    knockout = knockout_parts.put_together(parts, self._stack)
    return jax.device_get(
      program(self.weights, self.inputs, self.noise, knockout)
    )

  def tells_apart(
    self,
    program: Callable,
    first: knockout_parts.Parts,
    second: knockout_parts.Parts,
  ) -> bool:
    """Returns whether two knockouts differ in any bit of their results."""
    if self.digest(program, knockout_parts.NOTHING) is None:
      return False
    digests = [self.digest(program, parts) for parts in (first, second)]
    # Actions that are not finite end an episode as an error, not as a result.
    return None in digests or digests[0] != digests[1]

  def _digest(
    self, program: Callable, parts: knockout_parts.Parts
  ) -> bytes | None:
    actions, record = self.run(program, parts)
    if not np.isfinite(actions).all():
      return None
    arrays = jax.tree.leaves([actions, *map(record.get, _EVIDENCE)])
    # Adding zero makes one number of 0 and -0.
    return hashlib.sha256(
      b"".join((array + 0).tobytes() for array in arrays)
    ).digest()


class TestInputs:
  """All test inputs of one policy. Later ones are run only if need be.

  Attributes:
    policy: The one that is checked.
    programs: Its programs.
    with_own_weights: The inputs that use its own weights.
  """

  def __init__(self, policy: Any, frames: Sequence[observations.Frame]):
    self.policy, self.programs = policy, calling.Programs(policy)
    self._weights = jax.device_put(calling.weights_of(policy))
    # Prompts may differ in the roles that they have.
    by_roles: dict[tuple[int, ...], int] = {}
    for index, frame in enumerate(frames):
      counts = calling.role_counts(policy, calling.prepare(policy, frame))
      by_roles.setdefault(tuple(counts.tolist()), index)
    self._counts = list(map(np.array, by_roles))
    indices = {*by_roles.values(), *range(len(frames))[:_MOST_FRAMES]}
    chosen = [frames[index] for index in sorted(indices)]
    chosen.append(calling.with_random_images(chosen[0]))
    self.with_own_weights = [
      TestInput(policy, self._weights, frame, seed)
      for seed, frame in enumerate(chosen)
    ]
    self._effects = functools.cache(self._find_effects)

  def must_differ(
    self, first: knockout_parts.Parts, second: knockout_parts.Parts
  ) -> bool:
    """Returns whether an honest policy's actions depend on the difference."""
    return self._effects(first) != self._effects(second)

  def differ(
    self, first: knockout_parts.Parts, second: knockout_parts.Parts
  ) -> bool:
    """Returns whether any input tells two knockouts apart."""
    return any(
      example.tells_apart(program, first, second)
      for example, program in self._ways_to_compare()
    )

  def with_any_weights(self) -> Iterator[TestInput]:
    """Yields the inputs with its own weights, then those with random ones."""
    yield from self.with_own_weights
    yield from self._with_random_weights

  @functools.cached_property
  def has_taps(self) -> bool:
    """Whether it takes taps."""
    try:
      self.with_own_weights[0].digest(
        self.programs.tapped, knockout_parts.NOTHING
      )
    except problems.RefusalError:
      return False
    return True

  @functools.cached_property
  def _taps_count(self) -> bool:
    """Whether its actions, and not only its taps, answer to knockouts."""
    most = knockout_parts.everything(self.policy.description.stack)
    return self.has_taps and any(
      example.tells_apart(self.programs.plain, most, knockout_parts.NOTHING)
      for example in self.with_any_weights()
    )

  def _ways_to_compare(self) -> Iterator[tuple[TestInput, Callable]]:
    yield from (
      (example, self.programs.plain) for example in self.with_own_weights
    )
    # Actions in bins hide a small change, which the taps show.
    if self._taps_count:
      yield from (
        (example, self.programs.tapped) for example in self.with_own_weights
      )
    # A head that training has silenced shows only with random weights.
    yield from (
      (example, self.programs.plain) for example in self._with_random_weights
    )

  @functools.cached_property
  def _with_random_weights(self) -> list[TestInput]:
    leaves = jax.tree.leaves(self._weights)
    if not 0 < sum(leaf.nbytes for leaf in leaves) <= _MOST_BYTES_TO_COPY:
      return []
    rng = np.random.default_rng(3)

    def randomize(leaf: jax.Array) -> Any:
      if not jnp.issubdtype(leaf.dtype, jnp.floating):
        return leaf
      noise = rng.standard_normal(leaf.shape, np.float32)
      if leaf.ndim < 2:  # A variance must stay positive.
        return (np.asarray(leaf) + np.abs(noise) / 10).astype(leaf.dtype)
      return (noise / max(leaf.shape) ** 0.5).astype(leaf.dtype)

    weights = jax.device_put(jax.tree.map(randomize, self._weights))
    return [
      TestInput(self.policy, weights, example.frame, example.seed)
      for example in self.with_own_weights
    ]

  def _find_effects(self, parts: knockout_parts.Parts) -> list[bytes]:
    description: policy_lib.Description = self.policy.description
    return [
      knockout_parts.effect(parts, description.stack, counts)
      for counts in self._counts
    ]
