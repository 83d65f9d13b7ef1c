"""What is wrong with a user's policy or environment, and how to say it."""

from collections.abc import Iterable, Iterator, Mapping
import contextlib
import os
import sysconfig
import traceback
from typing import Any, NamedTuple

import numpy as np

from vlatrace_jax import errors
from vlatrace_jax.plugins import proxy

_NOT_THE_USERS = (
  os.path.dirname(os.path.dirname(__file__)) + os.sep,
  *(sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib")),
  "<frozen",
)


class Problem(NamedTuple):
  """One fault.

  Attributes:
    subject: The member at fault, such as `policy.decode`.
    fault: What it does.
    fix: What to do about it.
  """

  subject: str
  fault: str
  fix: str

  def __str__(self) -> str:
    return f"{self.subject}: {self.fault} {self.fix}"


class RefusalError(errors.UserError):
  """Some problems that leave no way to go on."""

  def __init__(self, *found: Problem):
    self.problems = found
    super().__init__("\n".join(map(str, found)))


def refuse(found: Iterable[Problem]) -> None:
  """Raises if there are any problems."""
  if found := list(found):
    raise RefusalError(*found)


def cause(error: BaseException) -> str:
  """Names an exception, and the last line of the user's that it came from."""
  frames = traceback.extract_tb(error.__traceback__)
  own = [
    frame for frame in frames if not frame.filename.startswith(_NOT_THE_USERS)
  ]
  text = str(error).strip().partition("\n")[0].rstrip(".")
  where = f" ({own[-1].filename}, line {own[-1].lineno})" if own else ""
  return f"{type(error).__name__}: {text}{where}"


@contextlib.contextmanager
def blamed_on(subject: str, fix: str) -> Iterator[None]:
  """Turns whatever a user's code raises into a problem."""
  try:
    yield
  except (RefusalError, MemoryError):
    raise
  except Exception as error:
    if "RESOURCE_EXHAUSTED" in str(error):
      raise
    fault = f"It raised {cause(error)}."
    raise RefusalError(Problem(subject, fault, fix)) from error


def missing(
  subject: str, thing: Any, members: Mapping[str, str]
) -> Iterator[Problem]:
  """Yields a problem for each member that is absent, given what each is."""
  for name, meaning in members.items():
    if not proxy.has(thing, name):
      fault = f"{type(thing).__name__} has none."
      yield Problem(f"{subject}.{name}", fault, f"Add {meaning}.")


def is_count(value: Any, least: int = 1) -> bool:
  """Returns whether a value is a whole number, and large enough."""
  whole = isinstance(value, int | np.integer) and not isinstance(value, bool)
  return whole and value >= least


def describe(value: Any) -> str:
  """Returns an array's type and shape, or else a value's type."""
  if hasattr(value, "shape") and hasattr(value, "dtype"):
    return f"{value.dtype}{list(value.shape)}"
  return type(value).__name__
