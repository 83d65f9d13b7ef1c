"""Edits of a task's instruction or layout, as `edit=ID`."""

import collections
from collections.abc import Mapping, Sequence
import dataclasses
import hashlib
import logging
import re
from typing import Any, NamedTuple, Protocol, Self, runtime_checkable

from vlatrace_jax import env
from vlatrace_jax import errors
from vlatrace_jax import knockout as knockout_lib
from vlatrace_jax import task as task_lib
from vlatrace_jax.interventions import base
from vlatrace_jax.interventions import edit_ids
from vlatrace_jax.interventions import edit_lists
from vlatrace_jax.interventions import edit_wording
from vlatrace_jax.system import lists

# The names of an edited task's two goals.
OLD, NEW = "old", "new"

Edit = edit_lists.Edit

# The fields that stored digests were made from, in their order.
_DIGESTED_FIELDS = {
  Edit: (
    "suite",
    "task",
    "base_instruction",
    "instruction",
    "replace",
    "goal",
    "change",
  ),
  task_lib.Change: ("kind", "thing", "other", "offset", "colour"),
}
_NOT_DIGESTED = ("id", "place")

_log = logging.getLogger(__name__)


class Edited(NamedTuple):
  """One task under one edit.

  Attributes:
    brief: The task as it is run.
    remark: Why it has no new goal, if it has none.
    replacements: For a task whose text varies, words and what takes their
      place. The brief's instruction then only describes them.
  """

  brief: task_lib.TaskSpec
  remark: str
  replacements: tuple[tuple[str, ...], ...] = ()


@runtime_checkable
class ServedSuite(Protocol):
  """A suite that a client simulates, which applies rows to its texts itself."""

  def apply_edit(self, rows: Sequence[Edit], task: int) -> Edited:
    """Returns a task under the rows of one edit, or refuses them."""


# By an edit's id, then by suite and task.
Catalog = Mapping[str, Mapping[tuple[str, int], Edited]]


@dataclasses.dataclass(frozen=True)
class TaskEdit(base.Intervention):
  """Applies the rows of a list that share an id. Only their tasks are run.

  Attributes:
    id: That id.
    tasks: What becomes of each, by suite and task, once it is bound.
    rows_digest: A digest of what the rows say, likewise.
  """

  kind = "edit"
  syntax = ("edit=ID",)
  once_per_condition = True
  keeps_blanks = True

  id: str
  tasks: Mapping[tuple[str, int], Edited] = dataclasses.field(
    default_factory=dict, compare=False, repr=False
  )
  rows_digest: str = dataclasses.field(default="", repr=False)

  @classmethod
  def parse(cls, term: str) -> Self | None:
    """See `Intervention`."""
    word, _, name = term.partition("=")
    if word != "edit":
      return None
    if not name.strip():
      raise errors.UserError(f"In {term!r}, edit= needs an edit's id after it.")
    return cls(edit_ids.from_label(name))

  @property
  def needs(self) -> frozenset[base.Need]:
    """See `Intervention`."""
    return frozenset({base.Need.EDITABLE_TASK})

  @classmethod
  def check_resources(
    cls, used: Sequence[base.Intervention], resources: base.Resources
  ) -> None:
    """Refuses a malformed list even if no condition uses it."""
    if resources.edits is not None:
      edit_lists.read_or_built_in(resources.edits)

  def bind(self, stack: knockout_lib.Stack, resources: base.Resources) -> Self:
    """Reads its rows, and refuses them unless they fit a task that is run."""
    listed = edit_lists.read_or_built_in(resources.edits)
    name = edit_ids.find(self.id, dict.fromkeys(row.id for row in listed))
    rows = [row for row in listed if row.id == name]
    chosen = [*resources.tasks, *resources.served_tasks]
    suites = [suite for suite, _ in chosen]
    tasks = resolve(rows, suites).get(name, {})
    if not any(
      (suite.name, task) in tasks
      for suite, numbers in chosen
      for task in numbers
    ):
      raise rows[0].error(
        f"edit={self.id} is for {rows[0].suite} task {rows[0].task}, which "
        "this sweep does not run. Change --suite or --tasks, or leave the edit "
        "out."
      )
    if resources.edits is not None:
      leave_out_other_suites(rows, suites)
    for (suite_name, task), edited in tasks.items():
      if edited.remark:
        _log.warning(
          "edit=%s has no new goal on %s task %d: %s.",
          self.id,
          suite_name,
          task,
          edited.remark,
        )
    rows_digest = digest(rows, name)
    return dataclasses.replace(self, tasks=tasks, rows_digest=rows_digest)

  def identity(self) -> str:
    """See `Intervention`."""
    return self.rows_digest

  def applies_to(self, suite: str, task: int) -> bool:
    """See `Intervention`."""
    return (suite, task) in self.tasks

  def check_beside(self, others: Sequence[base.Intervention]) -> None:
    """Refuses to come after another change of the task, which it would undo."""
    first = next(other for other in others if other.overrides("on_task"))
    if first is not self:
      raise errors.UserError(
        f"edit={self.id} would undo {first.kind}. Put the edit first."
      )

  def on_task(
    self, task: task_lib.TaskSpec, start: base.Start
  ) -> task_lib.TaskSpec:
    """See `Intervention`."""
    return self.tasks[start.suite, start.task].brief


def as_stored(
  interventions: Sequence[base.Intervention],
) -> dict[str, dict[str, Any]]:
  """Returns what a manifest keeps of a condition's edit, by suite and task."""
  stored: dict[str, dict[str, Any]] = collections.defaultdict(dict)
  for edit in interventions:
    if not isinstance(edit, TaskEdit):
      continue
    for (suite, task), (spec, remark, _) in edit.tasks.items():
      stored[suite][str(task)] = {
        "instruction": spec.instruction,
        "goals": {goal.name: goal.predicates for goal in spec.goals},
        "changes": [dataclasses.asdict(change) for change in spec.changes],
        "remark": remark,
      }
  return dict(stored)


def from_stored(
  name: str, stored: Mapping[str, Any], suite: env.Suite
) -> TaskEdit:
  """Undoes `as_stored` for one suite, so that no list of edits is needed."""
  tasks = {}
  for number, edit in stored.items():
    goals = {
      name: tuple(map(tuple, predicates))
      for name, predicates in edit["goals"].items()
    }
    changes = [
      task_lib.Change(**change | {"offset": tuple(change["offset"])})
      for change in edit["changes"]
    ]
    spec = _edited_spec(
      env.probed(suite).brief(int(number)),
      edit["instruction"],
      goals.get(NEW),
      changes,
      has_new_targets=goals.get(NEW, goals[OLD]) != goals[OLD],
    )
    tasks[suite.name, int(number)] = Edited(spec, edit["remark"])
  return TaskEdit(name, tasks)


def resolve(edits: Sequence[Edit], suites: Sequence[env.Suite]) -> Catalog:
  """Applies each row to its task. Rows of other suites are left out."""
  rows = collections.defaultdict(list)
  for edit in edits:
    if place := _find_task(edit, suites):
      rows[edit.id, *place].append(edit)
  catalog: dict = collections.defaultdict(dict)
  for (name, suite, task), group in rows.items():
    _refuse_overriding(group)
    catalog[name][suite.name, task] = (
      suite.apply_edit(group, task)
      if isinstance(suite, ServedSuite)
      else _apply(group, env.probed(suite), task)
    )
  return dict(catalog)


def leave_out_other_suites(
  edits: Sequence[Edit], suites: Sequence[env.Suite]
) -> None:
  """Names the rows that `resolve` leaves out, or refuses a misspelled suite."""
  places = collections.defaultdict(list)
  for edit in edits:
    if not _suites_named(edit, suites):
      places[edit.suite].append(edit.place)
  lists.leave_out(places, [suite.name for suite in suites])


def digest(edits: Sequence[Edit], name: str) -> str:
  """Returns a digest of what the rows with an id say."""
  rows = [_digested(edit) for edit in edits if edit.id == name]
  return hashlib.sha256(repr(rows).encode()).hexdigest()


def _digested(value: Any) -> Any:
  """Turns rows into tuples. A new field counts only where it is not default."""
  known = next(
    (
      names
      for kind, names in _DIGESTED_FIELDS.items()
      if isinstance(value, kind)
    ),
    None,
  )
  if known is None:
    return value
  newer = [
    (field.name, getattr(value, field.name))
    for field in dataclasses.fields(value)
    if field.name not in (*known, *_NOT_DIGESTED)
    and getattr(value, field.name) != field.default
  ]
  return (*(_digested(getattr(value, name)) for name in known), *newer)


def _suites_named(edit: Edit, suites: Sequence[env.Suite]) -> list[env.Suite]:
  exact = [suite for suite in suites if edit.suite in ("", suite.name.lower())]
  return exact or [
    suite
    for suite in suites
    if isinstance(suite, env.FileSuite)
    and edit.suite in map(str.lower, suite.spellings)
  ]


def _find_task(
  edit: Edit, suites: Sequence[env.Suite]
) -> tuple[env.Suite, int] | None:
  """Returns the one task that a row names, or None if it is another suite's."""
  candidates = _suites_named(edit, suites)
  if not candidates:
    return None
  found = [
    (suite, task) for suite in candidates for task in _matching(edit, suite)
  ]
  if not found:
    names = " or ".join(suite.name for suite in candidates)
    says = (
      f" that says {edit.base_instruction!r}" if edit.base_instruction else ""
    )
    raise edit.error(
      f"{names} has no task {edit.task!r}{says}. Give its number from 0, its "
      "name or its instruction."
    )
  if len(found) > 1:
    places = ", ".join(f"{suite.name} task {task}" for suite, task in found)
    raise edit.error(f"it fits {places}. Give the suite and the number.")
  return found[0]


def _matching(edit: Edit, suite: env.Suite) -> list[int]:
  wanted = re.sub(r"^(t|task[ _]?)(?=\d+$)", "", edit.task)  # The paper's t3.
  wanted = wanted.rstrip(".")
  named = [
    number
    for number, task in enumerate(suite.tasks)
    if wanted in (str(number), task.name.lower(), task.instruction.lower())
  ]
  if not edit.base_instruction:
    return named
  said = [task.instruction for task in suite.tasks]
  # A part will do, unless it is all that another task says.
  is_whole = any(edit_wording.is_whole(edit, text) for text in said)
  fits = edit_wording.is_whole if is_whole else edit_wording.is_part
  return [number for number in named if fits(edit, said[number])]


def _apply(rows: Sequence[Edit], suite: env.ProbedSuite, task: int) -> Edited:
  usual, objects = suite.brief(task), suite.scenery(task)
  text, remark = usual.instruction, ""
  given_goal: tuple[task_lib.Predicate, ...] = ()
  renamed: dict[str, str] = {}
  changes: list[task_lib.Change] = []
  for row in rows:
    try:
      text = edit_wording.reworded(row, text, original=usual.instruction)
      if not row.goal and edit_wording.drops_words(row, usual.instruction):
        remark = "its base_instruction is only a part of the task's"
      if row.replace:
        old = _present(row.replace[0], objects)
        if old not in _owned(task_lib.names_in(usual.asked), objects):
          raise errors.UserError(f"{old} is not part of the task's goal.")
        if new := objects.find(row.replace[1]):
          renamed[old] = new
        else:
          remark = _absent(row.replace[1], objects)
      if row.change:
        changes.append(_named(row.change, objects))
      given_goal = row.goal or given_goal
      goal = given_goal or tuple(
        (verb, *(_renamed(name, renamed, objects) for name in names))
        for verb, *names in usual.asked
      )
      checked = () if remark else (task_lib.Goal(NEW, goal),)
      suite.check(
        task,
        task_lib.TaskSpec(
          text, goals=checked, targets=(), changes=tuple(changes)
        ),
      )
    except errors.UserError as error:
      raise row.error(error) from None
  if not changes and text == usual.instruction:
    raise rows[0].error("it leaves the instruction and the layout as they are.")
  has_new_goal = renamed or given_goal
  if text != usual.instruction and not has_new_goal:
    remark = remark or "the list gives no goal, nor an object's replacement"
  new_goal = None if remark else goal
  spec = _edited_spec(
    usual, text, new_goal, changes, has_new_targets=bool(has_new_goal)
  )
  return Edited(spec, remark)


def _edited_spec(
  usual: task_lib.TaskSpec,
  instruction: str,
  goal: tuple[task_lib.Predicate, ...] | None,
  changes: Sequence[task_lib.Change],
  *,
  has_new_targets: bool,
) -> task_lib.TaskSpec:
  """Returns a task that is scored on its old goal, and on any new one."""
  goals = [task_lib.Goal(OLD, usual.asked)]
  targets = usual.targets
  if goal is not None:
    goals = [dataclasses.replace(goals[0], label=task_lib.BIASED)]
    goals.append(task_lib.Goal(NEW, goal))
    targets = task_lib.names_in(goal) if has_new_targets else targets
  return task_lib.TaskSpec(
    instruction, goals=tuple(goals), targets=targets, changes=tuple(changes)
  )


def _refuse_overriding(rows: Sequence[Edit]) -> None:
  """Refuses rows of one edit and task, of which only the last would count."""
  for field in ("instruction", "goal"):
    giving = [row for row in rows if getattr(row, field)]
    for row in giving[1:]:
      if getattr(row, field) != getattr(giving[0], field):
        raise row.error(
          f"{giving[0].place} gives this edit another {field}. Keep one, or "
          "give each row an id of its own."
        )


def _owned(names: Sequence[str], objects: task_lib.SceneObjects) -> list[str]:
  return [*names, *objects.instances(names)]


def _renamed(
  name: str, renamed: Mapping[str, str], objects: task_lib.SceneObjects
) -> str:
  owner = objects.owners.get(name) or ""
  if name not in renamed and owner in renamed:  # The same region of another.
    return renamed[owner] + name.removeprefix(owner)
  return renamed.get(name, name)


def _named(
  change: task_lib.Change, objects: task_lib.SceneObjects
) -> task_lib.Change:
  thing = _present(change.thing, objects)
  other = change.other and _present(change.other, objects)
  if thing == other:
    raise errors.UserError(f"it swaps {thing} with itself.")
  return dataclasses.replace(change, thing=thing, other=other)


def _present(text: str, objects: task_lib.SceneObjects) -> str:
  if name := objects.find(text):
    return name
  raise errors.UserError(f"{_absent(text, objects)}.")


def _absent(text: str, objects: task_lib.SceneObjects) -> str:
  return (
    f"{text!r} is absent from the scene, which has {', '.join(objects.things)}"
  )
