"""Imports a package's modules when they are first used as its attributes.

It needs nothing but Python, since `cka` is installed without dependencies.
"""

from collections.abc import Mapping
import importlib
from importlib import util
import sys
from typing import Any


def attach(package: str, aliases: Mapping[str, str] | None = None) -> None:
  """Makes `package.name` import what it names.

  Args:
    package: The name of a package that is being imported.
    aliases: More names, each for a `module` or a `module:member` under it.
  """
  namespace, aliases = vars(sys.modules[package]), aliases or {}

  def look_up(name: str) -> Any:
    path, _, member = aliases.get(name, name).partition(":")
    is_public = name.isidentifier() and not name.startswith("_")
    if not is_public or util.find_spec(f"{package}.{path}") is None:
      raise AttributeError(f"module {package!r} has no attribute {name!r}")
    module = importlib.import_module(f"{package}.{path}")
    return getattr(module, member) if member else module

  namespace["__getattr__"] = look_up
  namespace["__dir__"] = lambda: sorted(
    {*namespace, *namespace.get("__all__", ())}
  )
