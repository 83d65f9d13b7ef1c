"""The observations on which a policy gets to show that knockouts differ."""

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
_MOST_SAMPLES = 3
_MOST_BYTES_TO_COPY = 2**30


class TestInput:
  """One observation and one set of weights, with what each probe gave."""

  def __init__(
    self, policy: Any, weights: Any, sample: observations.Frame, seed: int
  ):
    self.sample, self.weights, self.seed = sample, weights, seed
    self.inputs = calling.prepare(policy, sample)
    self.noise = calling.noise(policy.description, seed)
    self._stack = policy.description.stack
    self.digest = functools.cache(self._digest)

  def run(
    self, program: Callable, probe: knockout_parts.Probe
  ) -> tuple[Any, Any]:
    """Returns the actions and the record, on the host."""
    knockout = knockout_parts.put_together(probe, self._stack)
    return jax.device_get(
      program(self.weights, self.inputs, self.noise, knockout)
    )

  def tells_apart(
    self,
    program: Callable,
    first: knockout_parts.Probe,
    second: knockout_parts.Probe,
  ) -> bool:
    """Returns whether two probes differ in any bit of their results."""
    if self.digest(program, knockout_parts.NOTHING) is None:
      return False
    digests = [self.digest(program, it) for it in (first, second)]
    # Actions that are not finite end an episode as an error, not as a result.
    return None in digests or digests[0] != digests[1]

  def _digest(
    self, program: Callable, probe: knockout_parts.Probe
  ) -> bytes | None:
    actions, record = self.run(program, probe)
    if not np.isfinite(actions).all():
      return None
    arrays = jax.tree.leaves([actions, *map(record.get, _EVIDENCE)])
    # Adding zero makes one number of 0 and -0.
    return hashlib.sha256(
      b"".join((it + 0).tobytes() for it in arrays)
    ).digest()


class TestInputs:
  """All witnesses of one policy. Later ones are called only if need be.

  Attributes:
    policy: The one on trial.
    programs: Its programs.
    real: The witnesses with its own weights.
  """

  def __init__(self, policy: Any, samples: Sequence[observations.Frame]):
    self.policy, self.programs = policy, calling.Programs(policy)
    self._weights = jax.device_put(calling.weights_of(policy))
    # Prompts may differ in the roles that they have.
    by_roles: dict[tuple[int, ...], int] = {}
    for index, sample in enumerate(samples):
      counts = calling.role_counts(policy, calling.prepare(policy, sample))
      by_roles.setdefault(tuple(counts.tolist()), index)
    self._counts = list(map(np.array, by_roles))
    indices = {*by_roles.values(), *range(len(samples))[:_MOST_SAMPLES]}
    chosen = [samples[index] for index in sorted(indices)]
    chosen.append(calling.with_other_pictures(chosen[0]))
    self.real = [
      TestInput(policy, self._weights, it, seed)
      for seed, it in enumerate(chosen)
    ]
    self._effects = functools.cache(self._find_effects)

  def must_differ(
    self, first: knockout_parts.Probe, second: knockout_parts.Probe
  ) -> bool:
    """Returns whether an honest policy's actions depend on the difference."""
    return self._effects(first) != self._effects(second)

  def differ(
    self, first: knockout_parts.Probe, second: knockout_parts.Probe
  ) -> bool:
    """Returns whether any witness tells two probes apart."""
    return any(
      witness.tells_apart(program, first, second)
      for witness, program in self._hearings()
    )

  def everyone(self) -> Iterator[TestInput]:
    """Yields the real witnesses, then those with random weights."""
    yield from self.real
    yield from self._scrambled

  @functools.cached_property
  def has_taps(self) -> bool:
    """Whether it takes taps."""
    try:
      self.real[0].digest(self.programs.tapped, knockout_parts.NOTHING)
    except problems.RefusalError:
      return False
    return True

  @functools.cached_property
  def _taps_count(self) -> bool:
    """Whether its actions, and not only its taps, answer to knockouts."""
    most = knockout_parts.everything(self.policy.description.stack)
    return self.has_taps and any(
      it.tells_apart(self.programs.plain, most, knockout_parts.NOTHING)
      for it in self.everyone()
    )

  def _hearings(self) -> Iterator[tuple[TestInput, Callable]]:
    yield from ((it, self.programs.plain) for it in self.real)
    # Actions in bins hide a small change, which the taps show.
    if self._taps_count:
      yield from ((it, self.programs.tapped) for it in self.real)
    # So does a head that training has silenced, until its weights are random.
    yield from ((it, self.programs.plain) for it in self._scrambled)

  @functools.cached_property
  def _scrambled(self) -> list[TestInput]:
    leaves = jax.tree.leaves(self._weights)
    if not 0 < sum(it.nbytes for it in leaves) <= _MOST_BYTES_TO_COPY:
      return []
    rng = np.random.default_rng(3)

    def scramble(leaf: jax.Array) -> Any:
      if not jnp.issubdtype(leaf.dtype, jnp.floating):
        return leaf
      drawn = rng.standard_normal(leaf.shape, np.float32)
      if leaf.ndim < 2:  # A variance must stay positive.
        return (np.asarray(leaf) + np.abs(drawn) / 10).astype(leaf.dtype)
      return (drawn / max(leaf.shape) ** 0.5).astype(leaf.dtype)

    weights = jax.device_put(jax.tree.map(scramble, self._weights))
    return [
      TestInput(self.policy, weights, it.sample, it.seed) for it in self.real
    ]

  def _find_effects(self, probe: knockout_parts.Probe) -> list[bytes]:
    described: policy_lib.Description = self.policy.description
    return [
      knockout_parts.effect(probe, described.stack, it) for it in self._counts
    ]
