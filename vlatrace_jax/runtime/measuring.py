"""How far knockouts move one observation's actions, exactly and by gradient."""

from collections.abc import Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from vlatrace_jax import knockout as knockout_lib
from vlatrace_jax import policy as policy_lib
from vlatrace_jax import tokens
from vlatrace_jax.interventions import conditions
from vlatrace_jax.runtime import acting
from vlatrace_jax.runtime import batching
from vlatrace_jax.runtime import querying

Knockout = knockout_lib.Knockout


class Screener:
  """Runs one policy.

  A change is the root mean square, over the actions that would be executed, of
  the difference in the policy's normalized units.

  Attributes:
    prefix: Maps weights and inputs to the baseline's context.
    generate: Maps weights with that context, and a batch of knockouts and
      noise, to whole chunks of actions.
    whole: Does the same from inputs.
  """

  def __init__(self, policy: policy_lib.Policy, batch_size: int | None = None):
    self._policy, self._description = policy, policy.description
    self._runner = batching.Runner(policy, batch_size)
    self._no_knockout = knockout_lib.none(self._description.stack)
    self.prefix = jax.jit(
      lambda weights, inputs: policy.encode(weights, inputs, self._no_knockout)[
        0
      ]
    )
    self.generate, self.whole = map(
      self._runner.compile, (self._generate, self._from_inputs)
    )
    self._slopes = jax.jit(self._find_slopes, static_argnames="shared")
    self._noise = jax.jit(querying.noise, static_argnames="shape")

  def measure(
    self,
    actor: acting.Actor,
    baseline: querying.Query,
    chosen: Sequence[conditions.Condition],
    method: str,
  ) -> Iterator[tuple[conditions.Condition, float]]:
    """Yields each condition's change. Only a knockout has one by gradient."""
    knockouts = [
      condition for condition in chosen if condition.is_only_knockout
    ]
    others = [
      condition for condition in chosen if not condition.is_only_knockout
    ]
    if knockouts:
      measure = self.changes if method == "exact" else self.slopes
      values = measure(
        actor.inputs(baseline.frame),
        baseline.noise_seed,
        [condition.knockout for condition in knockouts],
      )
      yield from zip(knockouts, values, strict=True)
    if others and method == "exact":
      queries = [baseline.replace(condition=condition) for condition in others]
      chunks = actor.normalized_actions([baseline, *queries])
      executed = self._executed(chunks)
      yield from zip(others, _distances_from_first(executed), strict=True)
    else:
      yield from ((condition, np.nan) for condition in others)

  def shares_prefix(self, knockout: Knockout) -> bool:
    """Returns whether a knockout leaves `encode` as it is."""
    others = np.delete(knockout.blocked, tokens.Role.ACTION, axis=2)
    if self._description.stack.encoder is not None:
      others = knockout.encoder
    return self._description.actions_after_prefix and not others.any()

  def changes(
    self,
    inputs: policy_lib.Inputs,
    noise_seed: np.ndarray,
    knockouts: Sequence[Knockout],
  ) -> np.ndarray:
    """Returns each knockout's change."""
    pairs = self.chunks(inputs, noise_seed, knockouts)
    return np.array(
      [_distances_from_first(self._executed(pair))[0] for pair in pairs]
    )

  def chunks(
    self,
    inputs: policy_lib.Inputs,
    noise_seed: np.ndarray,
    knockouts: Sequence[Knockout],
  ) -> list[np.ndarray]:
    """Returns for each knockout the baseline's normalized chunk and its own."""
    weights, found = self._runner.weights, {}
    noise = np.asarray(self._noise(noise_seed, self._description.noise_shape))
    sharing = np.array(
      [self.shares_prefix(knockout) for knockout in knockouts], bool
    )
    for shared in set(sharing.tolist()):
      (chosen,) = np.nonzero(sharing == shared)
      program, given = self.whole, inputs
      if shared:
        program, given = self.generate, self.prefix(weights, inputs)
      # The baseline goes through the same program, so no effect gives 0.
      rows = [
        self._no_knockout,
        *(knockouts[index] for index in chosen.tolist()),
      ]
      numbered = {row: (knockout, noise) for row, knockout in enumerate(rows)}
      by_row = batching.fetch(
        self._runner.start(program, (weights, given), numbered)
      )
      for row, index in enumerate(chosen.tolist(), start=1):
        found[index] = np.stack([by_row[0], by_row[row]])
    return [found[index] for index in range(len(knockouts))]

  def slopes(
    self,
    inputs: policy_lib.Inputs,
    noise_seed: np.ndarray,
    knockouts: Sequence[Knockout],
  ) -> np.ndarray:
    """Estimates the same for all knockouts, from one backward pass.

    An edge's weight is scaled by 1 - s before attention is normalized. The
    gradient at s = 0 is taken of the actions' sum with random signs, so that
    its square is, on average, the squared change to first order.

    Args:
      inputs: The observation.
      noise_seed: Decides its noise, and the signs.
      knockouts: What to score.

    Returns:
      The size of each one's slope.
    """
    shared = all(map(self.shares_prefix, knockouts))
    by_edge = jax.device_get(
      self._slopes(self._policy.weights, inputs, noise_seed, shared=shared)
    )
    return np.abs(
      [
        sum(jax.tree.leaves(jax.tree.map(np.vdot, by_edge, knockout)))
        for knockout in knockouts
      ]
    )

  def _generate(self, given: Any, knockout: Knockout, noise: Any) -> jax.Array:
    return self._policy.decode(given[0], given[1], noise, knockout)[0]

  def _executed(self, chunks: Any) -> Any:
    description = self._description
    return chunks[..., : description.replan_steps, : description.action_values]

  def act(self, given: Any, knockout: Knockout, noise: Any) -> jax.Array:
    """Maps weights with inputs to the executed actions, sharing nothing."""
    return self._executed(self._from_inputs(given, knockout, noise))

  def _from_inputs(
    self, given: Any, knockout: Knockout, noise: Any
  ) -> jax.Array:
    context, _ = self._policy.encode(given[0], given[1], knockout)
    return self._generate((given[0], context), knockout, noise)

  def _find_slopes(
    self, weights: Any, inputs: Any, noise_seed: Any, *, shared: bool
  ) -> Knockout:
    noise = querying.noise(noise_seed, self._description.noise_shape)
    act, given = self._from_inputs, inputs
    if shared:
      act, given = self._generate, self.prefix(weights, inputs)

    def projected(soft: Knockout) -> jax.Array:
      actions = self._executed(act((weights, given), soft, noise))
      signs = jnp.sign(querying.noise([*noise_seed, 1], actions.shape))
      return (actions * signs).sum() / actions.size**0.5

    return jax.grad(projected)(jax.tree.map(jnp.float32, self._no_knockout))


def _distances_from_first(actions: np.ndarray) -> np.ndarray:
  """Returns the root mean square of each later chunk's difference."""
  squares = np.square(actions[1:] - actions[0], dtype=float)
  return np.sqrt(squares.mean(axis=(1, 2)))
