"""Adapters for benchmarks that run elsewhere, and reach us over a socket."""

from __future__ import annotations

import logging
from typing import TYPE_CHECKING, Any

from vlatrace_jax import errors
from vlatrace_jax.system import limits

if TYPE_CHECKING:
  from vlatrace_jax.serving import adapter

__all__ = ["adapt"]

ANY_LIBERO = "libero"
SUITES = (
  "libero_spatial",
  "libero_object",
  "libero_goal",
  "libero_10",
  "libero_90",
  "calvin",
  "simpler_bridge",
  "robotwin",
)


def adapt(
  policy: Any,
  suite: str = ANY_LIBERO,
  *,
  max_steps: int | None = None,
  env_seed: int | None = None,
) -> adapter.Adapter:
  """Fits a policy to a benchmark, for `serving.server`.

  Args:
    policy: From `models.load`.
    suite: One of `SUITES`. For openpi's protocol, `libero` does too, if the
      policy's statistics are the same in every suite.
    max_steps: When an episode, or a subtask of CALVIN, fails. By default as in
      the family's published evaluation.
    env_seed: Which set of starts, in LIBERO and RoboTwin.

  Returns:
    The adapter.
  """
  # Imported here, so that `vlatrace serve --help` need not load JAX.
  from vlatrace_jax import policy as policy_lib
  from vlatrace_jax.plugins import policies
  from vlatrace_jax.serving.adapters import calvin
  from vlatrace_jax.serving.adapters import libero
  from vlatrace_jax.serving.adapters import robotwin
  from vlatrace_jax.serving.adapters import simpler

  check(suite, max_steps, env_seed)
  policy = policies.complete(policy)
  one_of_several = isinstance(policy, policy_lib.PerSuiteCheckpoint)
  if suite != ANY_LIBERO:
    policy = policy_lib.for_suite(policy, suite)
  elif one_of_several or not hasattr(policy, "description"):
    raise errors.UserError(
      "--checkpoint stands for a policy for each suite. Name one as --suite."
    )
  benchmark = suite.partition("_")[0]
  adapter_class = {
    "libero": libero.Adapter,
    "calvin": calvin.Adapter,
    "simpler": simpler.Adapter,
    "robotwin": robotwin.Adapter,
  }[benchmark]
  if env_seed is None:
    env_seed = policy.description.env_seed if benchmark == "libero" else 0
  trained_for = {name.partition("_")[0] for name in policy.description.suites}
  if trained_for and benchmark not in trained_for:
    logging.getLogger(__name__).warning(
      "This policy was trained for %s, and will fail in %s whatever is knocked "
      "out. Did you forget --checkpoint?",
      ", ".join(sorted(trained_for)),
      suite,
    )
  return adapter_class(
    suite, policy, max_steps, env_seed, one_of_several=one_of_several
  )


def check(suite: str, max_steps: int | None, env_seed: int | None) -> None:
  """Refuses what is wrong for any policy, before one is opened."""
  if suite not in (*SUITES, ANY_LIBERO):
    raise errors.unknown("suite", suite, SUITES)
  if max_steps is not None:
    limits.check("max_steps", max_steps)
  if env_seed is not None:
    errors.check_count("env_seed", env_seed, least=0, most=9999)
    if suite in ("calvin", "simpler_bridge"):
      raise errors.UserError(
        f"{suite} has one set of starts. Leave out --env_seed."
      )
