"""The report's section on edits of the instruction and of the layout."""

import collections
from collections.abc import Mapping, Sequence
import functools
import math
from typing import Any

from matplotlib import figure as figure_lib
import pandas

from vlatrace_jax.interventions import editing
from vlatrace_jax.probes import masks
from vlatrace_jax.report import bars
from vlatrace_jax.report import comparisons
from vlatrace_jax.report import page
from vlatrace_jax.report import run as run_lib
from vlatrace_jax.report import wording
from vlatrace_jax.storage import store

_RATES = {"unedited": "unedited", "old": "old goal", "new": "new goal"}


def tables(run: run_lib.Run) -> dict[str, pandas.DataFrame]:
  """Returns the rows of `edit_rates.csv`, if there are any."""
  rows = []
  labels = run.labels("edit")
  for (label, suite), entries in run.cells.items():
    if label not in labels:
      continue
    stored = run.manifest.edits[run.manifest.conditions[label]][suite]
    unedited = run_lib.group_by_task(it for it, _ in run.pairs(label, suite))
    for task, every in run_lib.group_by_task(entries).items():
      edit, played = stored[str(task)], run_lib.judged(every)
      usual = unedited.get(task, [])
      scored = played if editing.NEW in edit["goals"] else []
      rows.append(
        {"condition": label, "suite": suite, "task": task}
        | {"edit": _described(edit, run.task(suite, task)["instruction"])}
        | {"episodes": len(played), "errors": len(every) - len(played)}
        | bars.rate("unedited", usual, lambda it: it.outcome == "success")
        | bars.rate("old", played, lambda it: editing.OLD in it.reached)
        | bars.rate("new", scored, lambda it: editing.NEW in it.reached)
        | {"same_goal": edit["goals"].get("new") == edit["goals"]["old"]}
        | {"touched_first": _touched_first(played), "remark": edit["remark"]}
      )
  return {"edit_rates": pandas.DataFrame(rows)} if rows else {}


def sections(
  run: run_lib.Run, found: Mapping[str, pandas.DataFrame]
) -> list[page.Section]:
  """Returns the section, if the run has edits."""
  if "edit_rates" not in found:
    return []
  records = found["edit_rates"].to_dict("records")
  rows = [["condition", "task", "edit", *_RATES.values(), "touched first"]]
  anchors = {}
  for row in records:
    cell = (row["condition"], row["suite"])
    if cell in run.drops:
      anchors[len(rows), 0] = comparisons.anchor(run, *cell)
    unplayed = f" ({row['errors']} starts unplayable)" if row["errors"] else ""
    rows.append(
      [
        *(row["condition"], f"{row['suite']} {row['task']}"),
        row["edit"] + unplayed,
        *(bars.text(row, name) for name in _RATES),
        row["touched_first"],
      ]
    )
  blocks: list[page.Block] = [
    "An edited episode goes on until both goals have held or its steps run "
    "out, so each rate is what a run with that goal alone would give. Unedited "
    "is the baseline on the same starts.",
    page.Table(
      "edits", "Success under each edit (Table 5).", rows, False, anchors
    ),
    page.Figure(
      "edits",
      "The same rates, with 95% intervals.",
      functools.partial(_figure, records),
    ),
  ]
  panels = comparisons.panels(run, run.labels("edit"))
  return [
    page.Section(
      "Input editing", blocks, _finding(records), panels, masks.STAGE
    )
  ]


def _described(edit: Mapping[str, Any], usual: str) -> str:
  parts = [edit["instruction"]] if edit["instruction"] != usual else []
  for change in edit["changes"]:
    how = {
      "move": f" by ({change['offset'][0]:g}, {change['offset'][1]:g}) m",
      "swap": f" and {change['other']}",
      "recolour": f" {change['colour']}",
    }
    parts.append(
      f"{change['kind']} {change['thing']}{how.get(change['kind'], '')}"
    )
  return "; ".join(parts)


def _touched_first(entries: Sequence[store.Entry]) -> str:
  def first(touched: Mapping[str, int]) -> str:
    step = min(touched.values(), default=0)
    return (
      " and ".join(it for it in touched if touched[it] == step) or "nothing"
    )

  counts = collections.Counter(first(it.touched or {}) for it in entries)
  return ", ".join(f"{name} ({count})" for name, count in counts.most_common())


def _figure(records: Sequence[Mapping[Any, Any]]) -> figure_lib.Figure:
  names = [f"{row['condition']}, task {row['task']}" for row in records]
  return bars.figure(names, records, {"success": _RATES})


def _finding(records: Sequence[Mapping[Any, Any]]) -> list[str]:
  """Pools the edits that ask for something else and do nothing more."""
  rows = [
    row
    for row in records
    if not (
      row["same_goal"] or math.isnan(row["new"]) or "+" in row["condition"]
    )
  ]
  if not rows:
    return []
  played = range(sum(row["episodes"] for row in rows))
  new, old = (
    run_lib.share(round(sum(it[name] * it["episodes"] for it in rows)), played)
    for name in ("new", "old")
  )
  return [
    f"Edits that ask for another goal: the policy reaches it in "
    f"{wording.percent(*new)} of {len(played)} episodes, and the old goal in "
    f"{wording.percent(*old)}."
  ]
