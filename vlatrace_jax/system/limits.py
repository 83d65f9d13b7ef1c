"""The largest sizes that are accepted, which `docs/limits.md` lists.

Each is far above real use. They stop a slip of the finger from taking all the
memory, or from running for minutes before the first message.
"""

from collections.abc import Mapping

from vlatrace_jax import errors

# By the option's name.
MOST = {
  "trials": 1_000_000,
  "max_steps": 1_000_000,
  "batch_size": 65_536,
  "policy_batch_size": 16_384,
  "sample_count": 100_000,
  "action_horizon": 1_000,
  "view_count": 32,
  "episodes": 1_000_000,
  "max_message_mb": 4_096,
}
# The others start at 1.
_LEAST = {"sample_count": 4, "episodes": 16}
MOST_EPISODES_IN_A_SWEEP = 10_000_000
# In a list such as `0,2,5-7`.
MOST_NUMBERS = 100_000


def check(name: str, value: object, *, least: int | None = None) -> int:
  """Returns an option's value if it is a whole number within its limit."""
  if least is None:
    least = _LEAST.get(name, 1)
  return errors.check_count(name, value, least=least, most=MOST[name])


def refuse_too_large(options: Mapping[str, object]) -> None:
  """Raises if one of some options is above its limit."""
  for name, value in options.items():
    if name in MOST and isinstance(value, int) and value > MOST[name]:
      check(name, value)


def check_episodes(count: int) -> int:
  """Returns the number of a sweep's episodes if it is within the limit."""
  if count > MOST_EPISODES_IN_A_SWEEP:
    raise errors.UserError(
      f"This sweep has {count:,} episodes, and the limit is "
      f"{MOST_EPISODES_IN_A_SWEEP:,}. Lower {errors.option('trials')}, or name "
      "fewer conditions or tasks."
    )
  return count
