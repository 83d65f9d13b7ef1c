"""From an edit's id, which may be any text, to its label and back."""

from collections.abc import Collection
import logging
import re
from urllib import parse

from vlatrace_jax import errors

# Labels are split at `+` and `@`, so those are written as in a URL.
_CODES = "2B|40|25"
_RESERVED = re.compile(rf"[+@]|%(?={_CODES})")
_ESCAPED = re.compile(rf"%(?:{_CODES})")


def label(name: str, ids: Collection[str], stored: Collection[str]) -> str:
  """Returns an edit's label.

  Args:
    name: Its id.
    ids: All of its list.
    stored: The labels that the run folder has.
  """
  usual = "edit=" + _RESERVED.sub(lambda sign: parse.quote(sign[0]), name)
  earlier = f"edit={_shortened(name)}"
  if usual in stored or earlier not in stored:
    return usual
  if _shortening_to(_shortened(name), ids) != [name]:
    return usual
  logging.getLogger(__name__).warning(
    "%s stays %s, as this folder began.", usual, earlier
  )
  return earlier


def from_label(text: str) -> str:
  """Returns the id that follows `edit=`."""
  name = _ESCAPED.sub(lambda code: parse.unquote(code[0]), text)
  return " ".join(name.split())


def find(name: str, ids: Collection[str]) -> str:
  """Returns the id that is meant, as it was typed or as release 0.1 had it."""
  if name in ids:
    return name
  fitting = _shortening_to(name, ids)
  if len(fitting) > 1:
    raise errors.UserError(
      f"edit={name} could be {' or '.join(map(repr, fitting))}. Write one of "
      "those."
    )
  if not fitting:
    raise errors.unknown("edit", name, ids)
  return fitting[0]


def _shortened(name: str) -> str:
  return re.sub(r"[^\w.-]+", "_", name)


def _shortening_to(short: str, ids: Collection[str]) -> list[str]:
  return [name for name in ids if _shortened(name) == short]
