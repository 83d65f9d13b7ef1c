"""The report's section on visual masks."""

import functools
import math

from matplotlib import figure as figure_lib
import numpy as np

from vlatrace_jax.interventions import labels as labels_lib
from vlatrace_jax.report import comparisons
from vlatrace_jax.report import page
from vlatrace_jax.report import run as run_lib
from vlatrace_jax.report import style
from vlatrace_jax.report import wording
from vlatrace_jax.storage import artifacts

STAGE = "Stage 3: behaviour"

_COLUMNS = 5


def sections(run: run_lib.Run) -> list[page.Section]:
  """Returns the section, if the run has masks."""
  labels = [it for it in run.labels("mask") if not labels_lib.curve_point(it)]
  if not labels:
    return []
  caption = "Success with a region hidden in every camera (Table 4)."
  blocks: list[page.Block] = [
    comparisons.rates(run, labels, "masks", caption, folded=False),
    *comparisons.drops(run, labels, "mask_drops", folded=False),
  ]
  for suite in run.suites(labels):
    shown = [
      it for it in (run_lib.BASELINE, *labels) if (it, suite) in run.cells
    ]
    blocks.append(_by_task(run, shown, suite))
    seen: dict[str, np.ndarray] = {}
    for label in shown:
      stills = artifacts.stills(
        run.record.folder, run.cells[label, suite][0].key
      )
      seen |= {label: stills[0]} if stills else {}
    if seen:
      blocks.append(
        page.Figure(
          f"seen_{suite}",
          f"What the policy saw at the start of the first episode of {suite}.",
          functools.partial(_sheet, seen),
        )
      )
  rows = [row for (label, _), row in run.drops.items() if label in labels]
  findings = wording.overall(rows, "Visual masks")
  panels = comparisons.panels(run, labels)
  return [page.Section("Visual masking", blocks, findings, panels, STAGE)]


def _by_task(run: run_lib.Run, labels: list[str], suite: str) -> page.Table:
  table = run.by_task[run.by_task["suite"] == suite]
  rates = table.pivot(index="condition", columns="task", values="rate")
  targets = [run.task(suite, it).get("targets", ()) for it in rates.columns]
  rows = [
    ["condition", *(f"task {task}" for task in rates.columns)],
    ["target", *map(" ".join, targets)],
    *(
      [label, *map(wording.percent, row)]
      for label, row in rates.reindex(labels).iterrows()
    ),
  ]
  source = "Tables 7 to 10"
  if suite == "simpler_bridge":
    source = "Table 11"
    rows[0].append("all")
    rows[1].append("")
    for row, label in zip(rows[2:], labels, strict=True):
      row.append(wording.percent(run.rates[label, suite].rate))
  caption = f"Success in each task of {suite} ({source})."
  return page.Table(f"masks_{suite}", caption, rows, folded=True)


def _sheet(seen: dict[str, np.ndarray]) -> figure_lib.Figure:
  height, width, _ = next(iter(seen.values())).shape
  cameras, columns = height // width, min(_COLUMNS, len(seen))
  side = 2.0 / cameras if cameras > 1 else 1.6
  figure, grid = style.panels(
    math.ceil(len(seen) / columns), columns, side * cameras, side + 0.15
  )
  for axes in grid.flat:
    axes.set_axis_off()
  for axes, (label, picture) in zip(grid.flat, seen.items(), strict=False):
    axes.imshow(np.hstack(np.split(picture, cameras)), interpolation="nearest")
    axes.set_title(label)
  return figure
