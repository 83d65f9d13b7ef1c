"""Stands in for a user's object, with defaults for what it lacks."""

from collections.abc import Iterable
import inspect
from typing import Any


class Proxy:
  """Forwards to `inner` whatever it does not define itself."""

  def __init__(self, inner: Any, protocols: Iterable[type]):
    """Wraps `inner`, which may implement any of some optional protocols."""
    self.inner = inner
    # From Python 3.12, `isinstance` does not ask `__getattr__` for members.
    for protocol in protocols:
      for name in vars(protocol):
        ours = name.startswith("_") or hasattr(type(self), name)
        if not ours and has(inner, name):
          setattr(self, name, getattr(inner, name))

  def __getattr__(self, name: str) -> Any:
    if name == "inner":  # Not set yet, as in `copy.copy`. Avoid recursing.
      raise AttributeError(name)
    return getattr(self.inner, name)

  def _call_if_defined(self, name: str, default: Any, *arguments: Any) -> Any:
    """Calls a method of `inner` if it has one."""
    if not has(self.inner, name):
      return default
    return getattr(self.inner, name)(*arguments)


def has(thing: Any, name: str) -> bool:
  """Returns whether a member is there, and is no stub of a protocol."""
  found = inspect.getattr_static(thing, name, None)
  if found is None:
    return hasattr(thing, name)
  function = getattr(found, "fget", found)
  stubs = ("vlatrace_jax.policy", "vlatrace_jax.env")
  return not (inspect.isfunction(function) and function.__module__ in stubs)
