"""Edits of the instruction, for tasks that a client simulates and scores."""

from collections.abc import Iterator, Sequence
import re
from typing import Any

from vlatrace_jax import errors
from vlatrace_jax import task as task_lib
from vlatrace_jax.interventions import base
from vlatrace_jax.interventions import conditions
from vlatrace_jax.interventions import edit_wording
from vlatrace_jax.interventions import editing
from vlatrace_jax.interventions import labels
from vlatrace_jax.serving import adapter as adapter_lib

_REMARK = "the client scores only the task's own goal"


class Suite:
  """Implements `editing.ServedSuite`."""

  def __init__(self, adapter: adapter_lib.Adapter):
    self._adapter = adapter
    self.name, self.tasks = adapter.name, adapter.tasks

  def apply_edit(
    self, rows: Sequence[editing.Edit], task: int
  ) -> editing.Edited:
    """See `editing.ServedSuite`."""
    for row in rows:
      if row.change:
        raise row.error(
          f"an edit of the type {row.change.kind} cannot be served, since the "
          "client builds the scene. Only the instruction can be edited."
        )
    replacements: tuple[tuple[str, ...], ...] = ()
    if not self._adapter.instruction_varies:
      text = _reworded(rows, self.tasks[task].instruction)
    elif any(row.instruction for row in rows):
      text = self._whole_instruction(rows)
    else:
      replacements = self._replacements(rows)
      text = ", ".join(f"{new!r} for {old!r}" for old, new in replacements)
    spec = task_lib.TaskSpec(
      text, goals=(task_lib.Goal(editing.OLD, ()),), targets=()
    )
    return editing.Edited(spec, _REMARK, replacements)

  def _whole_instruction(self, rows: Sequence[editing.Edit]) -> str:
    for row in rows:
      if not row.instruction or row.base_instruction:
        raise row.error(
          f"the instructions of {self.name} vary, so a new one replaces them "
          "all. Give it alone, without base_instruction or other rows."
        )
    return rows[0].instruction

  def _replacements(
    self, rows: Sequence[editing.Edit]
  ) -> tuple[tuple[str, ...], ...]:
    """Refuses words that no instruction has, which would change nothing."""
    phrases = self._adapter.phrases
    found: dict[str, str] = {}
    for row in rows:
      old, new = row.replace
      if not phrases:
        raise row.error(
          f"{self.name} words its instructions anew for each episode, so they "
          f"may not say {old!r}. Give the new instruction in full."
        )
      if not any(_pattern([old]).search(phrase) for phrase in phrases):
        raise row.error(
          f"no instruction of {self.name} is known to say {old!r}. Choose "
          f"words from: {', '.join(phrases)}."
        )
      if old.lower() in (new.lower(), *found):
        raise row.error(f"it replaces {old!r} by itself, or a second time.")
      found[old.lower()] = new
    return tuple(found.items())


def refuse_other_task_changes(specs: Sequence[labels.Spec]) -> None:
  """Refuses whatever changes a task, unless it is an edit from a list."""
  for spec in specs:
    for intervention in _with_donors(spec):
      is_edit = isinstance(intervention, editing.TaskEdit)
      if base.Need.EDITABLE_TASK in intervention.needs and not is_edit:
        labels.refuse_needs([spec], [base.Need.EDITABLE_TASK], "served")


def new_instructions(chosen: Sequence[conditions.Condition]) -> list[str]:
  """Returns the edited instructions that are known before a client comes."""
  return [
    edited.brief.instruction
    for condition in chosen
    if (edit := _edit_of(condition))
    for edited in edit.tasks.values()
    if not edited.replacements
  ]


def as_stored(condition: conditions.Condition) -> dict[str, dict[str, Any]]:
  """Returns what a manifest keeps of a condition's edit."""
  return editing.as_stored(condition.interventions)


def instruction(
  condition: conditions.Condition | None,
  adapter: adapter_lib.Adapter,
  task: int | None,
  said: str,
) -> str:
  """Returns what the policy is told under a condition's edit, if it has one.

  Args:
    condition: The episode's, or its donor.
    adapter: The benchmark.
    task: The episode's task, or None to find it by its instruction.
    said: What the policy would be told without an edit.
  """
  edit = condition and _edit_of(condition)
  if not edit:
    return said
  numbers = [number for _, number in edit.tasks if task in (None, number)]
  if not adapter.instruction_varies:
    numbers = [
      number
      for number in numbers
      if _words(adapter.tasks[number].instruction) == _words(said)
    ]
  elif task is None and len(adapter.tasks) > 1:
    raise errors.UserError(
      f"edit={edit.id} needs to know the task. Send 'task' and 'trial'."
    )
  if not numbers:
    raise errors.UserError(
      f"edit={edit.id} is not for the task {said[:200]!r}. Run only the tasks "
      "that its rows name, with their usual instructions."
    )
  edited = edit.tasks[adapter.name, numbers[0]]
  if not edited.replacements:
    return edited.brief.instruction
  # All at once, so that two words can be exchanged.
  new = {old: word for old, word in edited.replacements}
  return _pattern(list(new)).sub(lambda old: new[old[0].lower()], said)


def _reworded(rows: Sequence[editing.Edit], usual: str) -> str:
  text = usual
  for row in rows:
    try:
      text = edit_wording.reworded(row, text, original=usual)
    except errors.UserError as error:
      raise row.error(error) from None
  if text == usual:
    raise rows[0].error("it leaves the instruction as it is.")
  return text


def _edit_of(condition: conditions.Condition) -> editing.TaskEdit | None:
  for intervention in condition.interventions:
    if isinstance(intervention, editing.TaskEdit):
      return intervention
  return None


def _with_donors(spec: labels.Spec) -> Iterator[base.Intervention]:
  for term in labels.read(spec):
    yield term.intervention
    if donor := term.intervention.donor:
      yield from _with_donors(donor.condition)


def _pattern(phrases: Sequence[str]) -> re.Pattern[str]:
  longest_first = sorted(phrases, key=len, reverse=True)
  options = "|".join(map(re.escape, longest_first))
  return re.compile(rf"\b(?:{options})\b", re.IGNORECASE | re.ASCII)


def _words(text: str) -> list[str]:
  return re.findall(r"\w+", text.lower())
