"""What a task says once a row of an edit list is applied to it.

In the authors' lists `base_instruction` may be only a part of the task's, such
as `put the butter in the basket` where two things go into the basket.
"""

import re

from vlatrace_jax import errors
from vlatrace_jax.interventions import edit_lists


def is_whole(row: edit_lists.Edit, original: str) -> bool:
  """Returns whether a row's `base_instruction` is all that a task says."""
  return _words(row.base_instruction) == _words(original)


def is_part(row: edit_lists.Edit, original: str) -> bool:
  """Returns whether a task says the words of `base_instruction`, in order."""
  remaining = iter(_words(original))
  return all(word in remaining for word in _words(row.base_instruction))


def reworded(row: edit_lists.Edit, text: str, *, original: str) -> str:
  """Returns the new instruction.

  Args:
    row: The edit.
    text: The instruction as the edit's earlier rows left it.
    original: The task's own.
  """
  if _rewords_a_part(row, original):
    return _within_whole(row, text) or row.instruction
  if row.instruction or not row.replace:
    return row.instruction or text
  old, new = row.replace
  if replaced := _replaced(text, old, new):
    return replaced
  raise errors.UserError(
    f"{text!r} does not say {old!r}. Give the new instruction in full."
  )


def drops_words(row: edit_lists.Edit, original: str) -> bool:
  """Returns whether the rest of the task's goal may no longer be asked for."""
  return _rewords_a_part(row, original) and not _within_whole(row, original)


def _rewords_a_part(row: edit_lists.Edit, original: str) -> bool:
  has_both = bool(row.instruction and row.base_instruction)
  return has_both and not is_whole(row, original)


def _within_whole(row: edit_lists.Edit, text: str) -> str | None:
  """Changes a whole instruction as the row changes its part, if it can."""
  part, new_part = row.base_instruction.rstrip("."), row.instruction.rstrip(".")
  if _words(part) == _words(new_part):
    return text
  if replaced := _replaced(text, part, new_part):
    return replaced
  if row.replace:
    old, new = (name.replace("_", " ") for name in row.replace)
    if _words(_replaced(part, old, new) or "") == _words(new_part):
      return _replaced(text, old, new)
  return None


def _replaced(text: str, old: str, new: str) -> str | None:
  """Returns a text with other words in place of some, or None without them."""
  pattern = re.compile(rf"\b{re.escape(old)}\b", re.IGNORECASE)
  return pattern.sub(lambda _: new, text) if pattern.search(text) else None


def _words(text: str) -> list[str]:
  return re.findall(r"\w+", text.lower())
