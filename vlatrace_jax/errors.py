"""Errors that the user can fix, and the checks that raise them."""

from collections.abc import Iterable, Mapping
import difflib
import numbers


class UserError(ValueError):
  """Bad input or a missing prerequisite. The message names cause and fix."""


def unknown(kind: str, value: object, choices: Iterable[str]) -> UserError:
  """Returns the error for a value that is none of the choices."""
  choices = list(choices)
  close = difflib.get_close_matches(str(value).lower(), choices, n=1)
  hint = f" Did you mean {close[0]!r}?" if close else ""
  return UserError(
    f"Unknown {kind} {value!r}.{hint} Choose from: {', '.join(choices)}."
  )


def changed_flags(
  stored: Mapping[str, object], wanted: Mapping[str, object]
) -> str:
  """Says which settings differ, named as flags. One left out differs too."""

  def short(value: object) -> str:
    if value is None:
      return "unset"
    is_digest = isinstance(value, str) and len(value) == 64
    return f"content {str(value)[:12]}" if is_digest else str(value)

  return "; ".join(
    f"--{flag} is {short(wanted.get(flag))} now and was "
    f"{short(stored.get(flag))}"
    for flag in {**wanted, **stored}
    if stored.get(flag) != wanted.get(flag)
  )


def check_count(
  name: str, value: object, *, least: int = 1, most: int | None = None
) -> int:
  """Returns `value` if it is a whole number in range, and raises if not."""
  if isinstance(value, numbers.Integral) and not isinstance(value, bool):
    count = int(value)
    if count >= least and (most is None or count <= most):
      return count
  span = f"of {least} or more" if most is None else f"from {least} to {most}"
  raise UserError(f"{name}={value} is not valid; use a whole number {span}.")


def check_switch(name: str, value: object) -> None:
  """Raises unless `value` is a boolean: the text "false" would be true."""
  if not isinstance(value, bool):
    raise UserError(f"{name}={value!r} must be True or False.")
