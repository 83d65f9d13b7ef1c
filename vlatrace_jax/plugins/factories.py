"""`module:factory`, as a user types it. Never pass a name read from a file."""

import ast
from collections.abc import Callable, Iterator, Mapping
import contextlib
import hashlib
import importlib
import inspect
import operator
import os
import re
import sys
from typing import Any

from vlatrace_jax import errors
from vlatrace_jax.plugins import problems

_DOTTED = r"(?!\d)\w+(?:\.(?!\d)\w+)*"
_FACTORY = re.compile(rf"(?:{_DOTTED}|[^:@]*\.py):{_DOTTED}")


def is_factory(name: object) -> bool:
  """Returns whether a name has a factory's form, and is no path here."""
  return (
    isinstance(name, str)
    and _FACTORY.fullmatch(name) is not None
    and not os.path.lexists(os.path.expanduser(name))
  )


def call(flag: str, name: str, arguments: Mapping[str, Any]) -> Any:
  """Imports a factory, and returns what it makes.

  Args:
    flag: The one that named it.
    name: `module:factory`.
    arguments: Other flags that were given. Each must be a parameter of it.
  """
  with _current_folder_first():
    factory = _find(f"{flag}={name}", *name.split(":"))
    try:
      takes = inspect.signature(factory).parameters
    except ValueError:  # It is written in C.
      takes = {}  # type: ignore[assignment]
    for argument in arguments:
      if argument not in takes:
        raise errors.UserError(
          f"--{argument} does not apply to {flag}={name}. Leave it out, or "
          f"give the factory a parameter called {argument}."
        )
    try:
      made = factory(**arguments)
    except (Exception, SystemExit) as error:
      raise errors.UserError(
        f"{flag}={name}: the factory raised {problems.cause(error)}. It is "
        f"called with {', '.join(arguments) or 'no arguments'}."
      ) from error
  if made is None or inspect.isclass(made):
    raise errors.UserError(
      f"{flag}={name}: the factory returned {made}. Return an instance."
    )
  return made


def code_digest(thing: Any, factory: str = "") -> str:
  """Digests the files that define a thing and its factory, less comments."""
  names = [base.__module__ for base in type(thing).__mro__]
  texts = [type(thing).__qualname__, factory]
  for name in dict.fromkeys([*names, factory.partition(":")[0]]):
    library = name.partition(".")[0]
    if library in {"vlatrace_jax", "flax", *sys.stdlib_module_names}:
      continue
    # A notebook's classes have no file.
    with contextlib.suppress(KeyError, TypeError, OSError, SyntaxError):
      texts.append(ast.unparse(ast.parse(inspect.getsource(sys.modules[name]))))
  return hashlib.sha256(repr(texts).encode()).hexdigest()


@contextlib.contextmanager
def _current_folder_first() -> Iterator[None]:
  """Searches as `python -m` does, which a console script would not."""
  here = os.getcwd()
  sys.path.insert(0, here)
  importlib.invalidate_caches()
  try:
    yield
  finally:
    with contextlib.suppress(ValueError):
      sys.path.remove(here)
    # Keep it at the end of the path: the module's later imports then work, and
    # it hides no installed package.
    if here not in sys.path:
      sys.path.append(here)


def _find(typed: str, module_name: str, attribute: str) -> Callable[..., Any]:
  try:
    if module_name.endswith(".py"):
      raise ModuleNotFoundError(name=module_name)
    module = importlib.import_module(module_name)
  except (Exception, SystemExit) as error:
    absent = isinstance(error, ModuleNotFoundError) and error.name
    if absent and f"{module_name}.".startswith(f"{absent}."):
      raise errors.UserError(
        f"{typed} is no path here, and there is no module {module_name} in "
        f"{os.getcwd()} or on PYTHONPATH. For the function `make` in "
        "my_lab.py, write my_lab:make, and run from that file's folder."
      ) from None
    raise errors.UserError(
      f"{typed}: importing {module_name} raised {problems.cause(error)}. Make "
      f"`python -c 'import {module_name}'` work."
    ) from error
  try:
    factory = operator.attrgetter(attribute)(module)
  except AttributeError:
    own = [
      name
      for name, member in vars(module).items()
      if callable(member) and getattr(member, "__module__", "") == module_name
    ]
    file = getattr(module, "__file__", None) or module_name
    unknown = errors.unknown("factory", attribute, own or ["(it has none)"])
    raise errors.UserError(f"{typed}, in {file}: {unknown}") from None
  if not callable(factory):
    raise errors.UserError(
      f"{typed}: {attribute} is a {type(factory).__name__}. Name a function or "
      "a class that makes one."
    )
  return factory
