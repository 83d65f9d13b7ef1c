"""Tells an author what a policy or an environment of their own gets wrong."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
  from vlatrace_jax.plugins import problems

__all__ = ["check"]


def check(
  policy: Any = None, suite: Any = None, *, action_width: int | None = None
) -> list[problems.Problem]:
  """Tries a policy, a suite, or the two together. See `docs/extending.md`.

  Args:
    policy: A `policy.Policy`. Without a suite it is shown random images of
      224 pixels, and a state of 8 values.
    suite: An `env.Suite`. A few steps are run in its first two scenes.
    action_width: How many values the suite's actions have. By default as many
      as the policy's, or else 7.

  Returns:
    Each problem's `subject`, `fault` and `fix`; nothing if all is well. A fault
    that stops a call hides those that would come after it.
  """
  from vlatrace_jax import errors
  from vlatrace_jax.conformance import checking

  if policy is None and suite is None:
    raise errors.UserError("Give a policy, a suite or both to check.")
  for given, opener in [(policy, "models"), (suite, "envs")]:
    if isinstance(given, str):
      raise errors.UserError(f"Open {given!r} with `{opener}.load` first.")
  if action_width is not None:
    errors.check_count("action_width", action_width)
  checker = checking.Checker(action_width)
  checker.run(policy, suite)
  return list(checker.found.values())
