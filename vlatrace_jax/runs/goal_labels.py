"""A user's own faithful and biased labels, which rescore stored episodes."""

import collections
from collections.abc import Mapping
import logging
import pathlib
from typing import Any

from vlatrace_jax import errors
from vlatrace_jax import task as task_lib
from vlatrace_jax.system import lists

_GIVEN = (task_lib.FAITHFUL, task_lib.BIASED)
_COLUMNS: lists.Columns = {"suite": (), "task": ("task_id",)}

# A label for each predicate, by suite and by the task's number as a text.
Labels = dict[str, dict[str, dict[str, str]]]


def read(file: pathlib.Path, suites: Mapping[str, Mapping[str, Any]]) -> Labels:
  """Reads the rows that concern a run, given its manifest's `suites`."""
  columns = {**_COLUMNS, **dict.fromkeys(_GIVEN, ())}
  found: Labels = {}
  by_lower_case = {name.lower(): name for name in suites}
  other_suites, other_tasks = collections.defaultdict(list), []
  for row in lists.read(file, columns, [[name] for name in columns]):
    suite, name = row.text("suite").lower(), row.number_or_name("task")
    if not (suite and name and row.text(task_lib.FAITHFUL)):
      raise row.error("it needs a suite, a task and a faithful predicate.")
    if suite not in by_lower_case:
      other_suites[suite].append(row.place)
      continue
    suite = by_lower_case[suite]
    stored = suites[suite]
    names = [task_name.lower() for task_name in stored.get("task_names", [])]
    if not names:  # A folder of format version 1 keeps no goals.
      other_tasks.append(row.place)
      continue
    name = name.removesuffix(".bddl")
    number = str(names.index(name)) if name in names else name
    if number not in map(str, range(len(names))):
      raise row.error(f"{suite} has no task {name!r}. Numbers count from 0.")
    if number in found.get(suite, {}):
      raise row.error(f"task {number} of {suite} is labelled twice.")
    if task := stored["tasks"].get(number):
      found.setdefault(suite, {})[number] = _labelled(row, task["goals"])
    else:
      other_tasks.append(row.place)
  lists.leave_out(other_suites, suites)
  if other_tasks:
    logging.getLogger(__name__).warning(
      "%s left out: this run has no such task.", lists.some_rows(other_tasks)
    )
  if not found:
    raise errors.UserError(
      f"No row of {file} is about a task of this run, whose suites are "
      f"{', '.join(suites)}."
    )
  return found


def _labelled(row: lists.Row, goals: Mapping[str, Any]) -> dict[str, str]:
  labels = dict.fromkeys(goals, task_lib.OTHER)
  for label in _GIVEN:
    for text in filter(str.strip, row.text(label).split(";")):
      name = " ".join(task_lib.predicate(text))
      if name not in goals:
        raise row.error(str(errors.unknown("predicate", name, goals)))
      if labels[name] not in (task_lib.OTHER, label):
        raise row.error(f"{name} is both faithful and biased.")
      labels[name] = label
  return labels
