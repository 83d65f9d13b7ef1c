"""Errors that the user can fix, and the checks that raise them."""

from collections.abc import Collection, Iterable, Iterator, Mapping
import contextlib
import difflib
import numbers

_SHA256_LENGTH = 64

# The flags of the command that is running. It is not a context variable,
# because a command's threads must see it too.
_flags: Collection[str] = ()


class UserError(ValueError):
  """Bad input or a missing prerequisite. The message names cause and fix."""


def option(name: str) -> str:
  """Returns an option's name for a message, as the user would have typed it.

  That is `--name` while a command with this flag runs, and `name` in Python.

  Args:
    name: The name without dashes, such as `output_dir`.
  """
  return f"--{name}" if name in _flags else name


@contextlib.contextmanager
def naming_flags(names: Collection[str]) -> Iterator[None]:
  """Makes `option` add dashes to a command's flags while the block runs."""
  global _flags
  previous, _flags = _flags, frozenset(names)
  try:
    yield
  finally:
    _flags = previous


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
  """Says which settings differ. One that only one side has differs too."""

  def describe(value: object) -> str:
    if value is None:
      return "unset"
    if isinstance(value, str) and len(value) == _SHA256_LENGTH:
      return f"content {value[:12]}"
    return str(value)

  return "; ".join(
    f"{option(name)} is {describe(wanted.get(name))} now and was "
    f"{describe(stored.get(name))}"
    for name in {**wanted, **stored}
    if stored.get(name) != wanted.get(name)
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
  raise UserError(
    f"{option(name)}={value} is not valid; use a whole number {span}."
  )


def check_switch(name: str, value: object) -> None:
  """Raises unless `value` is a boolean: the text "false" would be true."""
  if not isinstance(value, bool):
    raise UserError(f"{option(name)}={value!r} must be True or False.")
