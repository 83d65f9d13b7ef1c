"""Turns the rows of an edit list into briefs for the tasks that they name."""

import collections
from collections.abc import Mapping, Sequence
import dataclasses
import hashlib
import re
from typing import NamedTuple

from vlatrace_jax import env
from vlatrace_jax import errors
from vlatrace_jax import task as task_lib
from vlatrace_jax.interventions import edit_lists

OLD, NEW = "old", "new"

Edit = edit_lists.Edit


class Edited(NamedTuple):
  """One task under one edit.

  Attributes:
    brief: What is played.
    remark: Why it has no new goal, if it has none.
  """

  brief: task_lib.TaskSpec
  remark: str


# By an edit's id, then by suite and task.
Catalog = Mapping[str, Mapping[tuple[str, int], Edited]]


def resolve(edits: Sequence[Edit], suites: Sequence[env.Suite]) -> Catalog:
  """Applies each row to its task. Rows of other suites are left out."""
  rows = collections.defaultdict(list)
  for edit in edits:
    chosen = [suite for suite in suites if edit.suite in ("", suite.name)]
    found = [(it, task) for it in chosen for task in _tasks(edit, it)]
    if chosen and not found:
      raise edit.error(
        f"{' or '.join(it.name for it in chosen)} has no task {edit.task!r}"
        + (
          f" that says {edit.base_instruction!r}" * bool(edit.base_instruction)
        )
        + ". Give its number from 0, its name or its instruction."
      )
    if len(found) > 1:
      places = ", ".join(f"{suite.name} task {task}" for suite, task in found)
      raise edit.error(f"it fits {places}. Give the suite and the number.")
    for suite, task in found:
      rows[edit.id, suite, task].append(edit)
  catalog: dict = collections.defaultdict(dict)
  for (name, suite, task), group in rows.items():
    catalog[name][suite.name, task] = _apply(group, env.probed(suite), task)
  return dict(catalog)


def digest(edits: Sequence[Edit], name: str) -> str:
  """Returns a digest of what the rows with an id say."""
  said = [dataclasses.astuple(it)[1:-1] for it in edits if it.id == name]
  return hashlib.sha256(repr(said).encode()).hexdigest()


def _tasks(edit: Edit, suite: env.Suite) -> list[int]:
  wanted = re.sub(r"^(t|task[ _]?)(?=\d+$)", "", edit.task)  # The paper's t3.
  base = edit.base_instruction.lower().rstrip(".")
  return [
    number
    for number, task in enumerate(suite.tasks)
    if wanted.rstrip(".") in (str(number), task.name.lower(), task.instruction)
    and base in ("", task.instruction.lower())
  ]


def _apply(rows: Sequence[Edit], suite: env.ProbedSuite, task: int) -> Edited:
  usual, scenery = suite.brief(task), suite.scenery(task)
  text, remark = usual.instruction, ""
  spelled: tuple[task_lib.Predicate, ...] = ()
  renamed: dict[str, str] = {}
  changes: list[task_lib.Change] = []
  for row in rows:
    try:
      text = _reworded(row, text)
      if row.replace:
        old = _present(row.replace[0], scenery)
        if old not in _owned(task_lib.names_in(usual.asked), scenery):
          raise errors.UserError(f"{old} is not part of the task's goal.")
        if new := scenery.find(row.replace[1]):
          renamed[old] = new
        else:
          remark = _absent(row.replace[1], scenery)
      if row.change:
        changes.append(_named(row.change, scenery))
      spelled = row.goal or spelled
      goal = spelled or tuple(
        (verb, *(_renamed(it, renamed, scenery) for it in names))
        for verb, *names in usual.asked
      )
      checked = () if remark else (task_lib.Goal(NEW, goal),)
      suite.check(
        task, task_lib.TaskSpec(text, checked, (), False, tuple(changes))
      )
    except errors.UserError as error:
      raise row.error(error) from None
  if not changes and text == usual.instruction:
    raise rows[0].error("it leaves the instruction and the layout as they are.")
  told = renamed or spelled
  if text != usual.instruction and not told:
    remark = remark or "the list gives no goal, nor an object's replacement"
  goals = [task_lib.Goal(OLD, usual.asked)]
  targets = usual.targets
  if not remark:
    goals = [dataclasses.replace(goals[0], label=task_lib.BIASED)]
    goals.append(task_lib.Goal(NEW, goal))
    targets = task_lib.names_in(goal) if told else targets
  brief = task_lib.TaskSpec(text, tuple(goals), targets, False, tuple(changes))
  return Edited(brief, remark)


def _reworded(row: Edit, text: str) -> str:
  if row.instruction or not row.replace:
    return row.instruction or text
  old, new = row.replace
  pattern = re.compile(rf"\b{re.escape(old)}\b", re.IGNORECASE)
  if not pattern.search(text):
    raise errors.UserError(
      f"{text!r} does not say {old!r}. Give the new instruction in full."
    )
  return pattern.sub(lambda _: new, text)


def _owned(names: Sequence[str], scenery: task_lib.SceneObjects) -> list[str]:
  return [*names, *scenery.instances(names)]


def _renamed(
  name: str, renamed: Mapping[str, str], scenery: task_lib.SceneObjects
) -> str:
  owner = scenery.owners.get(name) or ""
  if name not in renamed and owner in renamed:  # The same region of another.
    return renamed[owner] + name.removeprefix(owner)
  return renamed.get(name, name)


def _named(
  change: task_lib.Change, scenery: task_lib.SceneObjects
) -> task_lib.Change:
  thing = _present(change.thing, scenery)
  other = change.other and _present(change.other, scenery)
  if thing == other:
    raise errors.UserError(f"it swaps {thing} with itself.")
  return dataclasses.replace(change, thing=thing, other=other)


def _present(text: str, scenery: task_lib.SceneObjects) -> str:
  if name := scenery.find(text):
    return name
  raise errors.UserError(f"{_absent(text, scenery)}.")


def _absent(text: str, scenery: task_lib.SceneObjects) -> str:
  return (
    f"{text!r} is absent from the scene, which has {', '.join(scenery.things)}"
  )
