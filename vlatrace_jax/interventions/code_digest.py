"""A digest of a function: its code, and every value that the code can reach.

Stored episodes are reused under the same digest, so whatever cannot be looked
into is refused. Two functions that compute the same may well differ.
"""

from collections.abc import Iterable, Mapping
import enum
import functools
import hashlib
import re
import sys
import types
from typing import Any

import jax
import numpy as np

from vlatrace_jax import errors

# What these export is known by its name, like the rest of the installed code.
_LIBRARIES = frozenset(
  {"chex", "einops", "flax", "jax", "jaxlib", "numpy", "optax", "scipy"}
  | sys.stdlib_module_names
)
# Some of their functions are objects that do not know their own module.
_USUAL_MODULES = ("jax.numpy", "jax.nn", "jax.lax", "numpy")
# Members that Python writes into classes, which no result of a call depends on.
_BOOKKEEPING = re.compile(
  "_abc_impl|_make|_replace|_asdict|__(init|new|repr|eq|hash|setattr|delattr"
  "|getnewargs|replace|getstate|setstate|annotate.*)__"
)
_ARRAYS = (np.ndarray, np.generic, jax.Array)
_PLAIN = (
  type(None),
  type(Ellipsis),
  bool,
  int,
  float,
  complex,
  str,
  bytes,
  range,
  slice,
  np.dtype,
)


def digest(function: Any) -> str:
  """Returns a digest that changes with a function's code or constants."""
  return hashlib.sha256(_Reader().read(function).encode()).hexdigest()


class _Reader:
  """Turns values into texts. A value that holds itself is read once."""

  def __init__(self) -> None:
    self._path: list[int] = []

  def read(self, value: Any, names: frozenset[str] = frozenset()) -> str:
    """Describes a value, given the attributes that code may take of it."""
    if isinstance(value, _ARRAYS):
      return self._array(value)
    if isinstance(value, (*_PLAIN, enum.Enum)):
      return repr(value)
    if name := _library_name(value):
      return name
    if id(value) in self._path:
      return f"again {self._path.index(id(value))}"
    self._path.append(id(value))
    parts = [self.read(part, names) for part in self._parts(value, names)]
    self._path.pop()
    if isinstance(value, set | frozenset):
      parts.sort()  # Their order differs between processes.
    return f"{type(value).__name__}({', '.join(parts)})"

  def _array(self, value: Any) -> str:
    if jax.dtypes.issubdtype(value.dtype, jax.dtypes.prng_key):
      return f"{value.dtype} {self._array(jax.random.key_data(value))}"
    array = np.asarray(value)
    if array.dtype.hasobject:
      return self.read(array.tolist())
    content = hashlib.sha256(array.tobytes()).hexdigest()
    return f"{array.dtype}{array.shape} {content}"

  def _parts(self, value: Any, names: frozenset[str]) -> Iterable[Any]:
    if isinstance(value, Mapping):
      return [*value.items(), *_own_class(value)]
    if isinstance(value, list | tuple | set | frozenset):
      return [*value, *_own_class(value)]
    if isinstance(value, types.CodeType):
      return _code_parts(value)
    if isinstance(value, types.FunctionType):
      return self._function_parts(value)
    if isinstance(value, types.ModuleType):
      return _module_parts(value, names)
    if isinstance(value, types.MethodType):
      return [value.__func__, value.__self__]
    if isinstance(value, functools.partial):
      return [value.func, value.args, value.keywords]
    if isinstance(value, property):
      return [value.fget]
    if isinstance(value, type):
      return _class_parts(value)
    if type(value) is object:  # A mere marker, as `jax.vmap` holds one.
      return []
    is_library_type = _is_library(type(value).__module__)
    if is_library_type and hasattr(value, "__wrapped__"):  # Such as `jax.jit`.
      return [value.__wrapped__]
    if isinstance(value, types.SimpleNamespace) or (
      not is_library_type and hasattr(value, "__dict__")
    ):
      return [type(value), vars(value)]
    raise errors.UserError(
      f"The hook uses a {type(value).__name__}, of which no digest can be "
      "taken, so results could be confused with another hook's. Take the "
      "numbers or arrays out of it first, and use those in the function."
    )

  def _function_parts(self, function: types.FunctionType) -> list[Any]:
    code, names = function.__code__, _names_in(function.__code__)
    reached = [cell.cell_contents for cell in function.__closure__ or ()]
    # By its globals, since a wrapper may have taken another's `__module__`.
    if not _is_library(function.__globals__.get("__name__")):
      for name in sorted(names):
        if name in function.__globals__:
          reached.append((name, function.__globals__[name]))
        elif name in sys.modules:  # It may be imported inside the function.
          reached.append((name, sys.modules[name]))
    reached += [function.__defaults__, function.__kwdefaults__]
    reached += [item for item in vars(function).items() if item[0] in names]
    return [code, self.read(reached, names)]


def _code_parts(code: types.CodeType) -> list[Any]:
  """Leaves out the file, the lines and the function's own name."""
  arguments = code.co_varnames[: code.co_argcount + code.co_kwonlyargcount]
  return [code.co_code, code.co_consts, code.co_names, arguments]


def _names_in(code: types.CodeType) -> frozenset[str]:
  """Returns the globals and attributes that code names, inner functions too."""
  names = set(code.co_names)
  for constant in code.co_consts:
    if isinstance(constant, types.CodeType):
      names |= _names_in(constant)
  return frozenset(names)


def _module_parts(module: types.ModuleType, names: frozenset[str]) -> list[Any]:
  """Returns what code names of a user's module, and all of its constants."""
  return sorted(
    (name, member)
    for name, member in vars(module).items()
    if name in names
    or (isinstance(member, _PLAIN + _ARRAYS) and not name.startswith("__"))
  )


def _class_parts(cls: type) -> list[Any]:
  """Returns a class's methods and constants, without Python's bookkeeping."""
  members = [
    (name, member)
    for name, member in vars(cls).items()
    if not _BOOKKEEPING.fullmatch(name)
    and (not name.startswith("__") or isinstance(member, types.FunctionType))
    and name not in getattr(cls, "_fields", ())
  ]
  return [cls.__name__, cls.__bases__, members]


def _own_class(container: Any) -> list[type]:
  """Returns the class of a named tuple, say, which may have methods."""
  return [] if _is_library(type(container).__module__) else [type(container)]


def _is_library(module: Any) -> bool:
  return str(module).partition(".")[0] in _LIBRARIES


def _library_name(value: Any) -> str | None:
  """Returns the name under which a library exports this very object."""
  name = getattr(value, "__name__", None)
  if not isinstance(name, str):
    return None
  if isinstance(value, types.ModuleType):
    return name if _is_library(name) else None
  for module in (getattr(value, "__module__", None), *_USUAL_MODULES):
    exported = getattr(sys.modules.get(str(module)), name, None)
    if exported is value and _is_library(module):
      return f"{module}.{name}"
  return None
