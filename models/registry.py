"""The list of families, and finding the format of a checkpoint in it."""

from collections.abc import Callable
import pkgutil
from typing import Any

from vlatrace_jax import errors
from vlatrace_jax.models import family as family_lib
from vlatrace_jax.models import openvla
from vlatrace_jax.models import pi05
from vlatrace_jax.models import smolvla
from vlatrace_jax.models import xvla

FAMILIES = [pi05.FAMILY, openvla.FAMILY, xvla.FAMILY, smolvla.FAMILY]

_UNSUPPORTED_TITLES = {"pi0_fast": "π0-FAST", "pi0fast": "π0-FAST"}


def all_options() -> list[family_lib.Option]:
  """Returns each option that some family takes, once."""
  options = [
    option
    for family in FAMILIES
    for file_format in family.formats
    for option in file_format.options
  ]
  return [*dict.fromkeys(options), family_lib.DTYPE]


def find_format(
  clues: family_lib.Clues,
) -> tuple[family_lib.Format, Callable[..., Any]]:
  """Returns a checkpoint's format and the function that loads it."""
  known = [
    (family, file_format)
    for family in FAMILIES
    for file_format in family.formats
  ]
  matches = [
    (family, file_format)
    for family, file_format in known
    if file_format.recognizes and file_format.recognizes(clues)
  ]
  matches += [
    (family, file_format)
    for family, file_format in known
    if file_format.model_type == clues.model_type
  ]
  if not matches:
    kind = _UNSUPPORTED_TITLES.get(clues.model_type, clues.model_type)
    raise errors.UserError(
      f"{clues.folder} holds a model of the kind {kind}, which cannot be run. "
      f"The families are {'; '.join(family.title for family in FAMILIES)}."
    )
  family, file_format = matches[0]
  loader = pkgutil.resolve_name(f"{family.package}.{file_format.loader}")
  return file_format, loader
