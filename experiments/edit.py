"""Edits instructions or layouts, and scores both the old goal and the new.

By default it runs the paper's Table 5 on LIBERO-10, or for a small model seven
edits of the tabletop.
"""

from __future__ import annotations

from collections.abc import Sequence
import logging
import sys
from typing import TYPE_CHECKING

from absl import flags

from vlatrace_jax import errors
from vlatrace_jax.experiments import command
from vlatrace_jax.experiments import common_flags
from vlatrace_jax.experiments import sweeping

if TYPE_CHECKING:
  from vlatrace_jax import env


def listed(
  values: flags.FlagValues, suites: Sequence[env.Suite]
) -> tuple[list[str], list[int]]:
  """Returns a label for each edit of the chosen tasks, and those tasks."""
  from vlatrace_jax.interventions import edit_lists
  from vlatrace_jax.interventions import editing

  wanted = common_flags.tasks(values)
  rows, names = (
    edit_lists.read_or_built_in(values.edits),
    [it.name for it in suites],
  )
  for row in rows if values.edits else ():
    if row.suite not in ("", *names):
      logging.getLogger("vlatrace_jax").warning(
        "The edit at %s is left out: it is for %s.", row.place, row.suite
      )
  catalog = editing.resolve(rows, suites)
  tasks = {
    name: {task for _, task in edited if wanted is None or task in wanted}
    for name, edited in catalog.items()
  }
  labels = [f"edit={name}" for name in tasks if tasks[name]]
  return labels, sorted(set().union(*tasks.values()))


def _define(values: flags.FlagValues) -> None:
  sweeping.define(values, output_dir="runs/edit")


def _main(values: flags.FlagValues) -> int:
  from vlatrace_jax.interventions import edit_lists

  names = values.suite
  if not names and values.edits:
    names = list(
      dict.fromkeys(
        it.suite for it in edit_lists.read_or_built_in(values.edits)
      )
    )
  if not names or not all(names):
    names = sweeping.suite_names(values, ["tabletop_goal"], ["libero_10"])
  if values.conditions:
    results = sweeping.run(values, names, values.conditions)
  else:
    suites = common_flags.load_suites(values, names)
    labels, tasks = listed(values, suites)
    if not labels:
      raise errors.UserError(
        f"No edit of {values.edits or 'the built-in list'} is for these tasks "
        f"of {', '.join(names)}. Change --suite or --tasks, or give --edits."
      )
    shared = max(tasks) < min(len(suite.tasks) for suite in suites)
    results = sweeping.run(
      values,
      names,
      ["baseline", *labels],
      **({"tasks": tasks} if shared else {}),
    )
  return sweeping.finish(results, "edits")


COMMAND = command.Command("edit", __doc__, _define, _main)

if __name__ == "__main__":
  sys.exit(COMMAND.run(sys.argv[1:]))
