"""The report's second stage: knockouts at all layers and in windows."""

import collections
import functools

from vlatrace_jax.interventions import labels as labels_lib
from vlatrace_jax.probes import counterfactuals
from vlatrace_jax.report import comparisons
from vlatrace_jax.report import curves
from vlatrace_jax.report import page
from vlatrace_jax.report import run as run_lib
from vlatrace_jax.report import wording

STAGE = "Stage 2: causal pathways"

_KINDS_WITH_A_SECTION = {"mask", "edit", *counterfactuals.KINDS}


def sections(run: run_lib.Run) -> list[page.Section]:
  """Returns those that the run has conditions for."""
  labels = list(dict.fromkeys(label for label, _ in run.cells))
  windowed = [it for it in labels if labels_lib.curve_point(it)]
  whole = [
    it
    for it in labels
    if not (labels_lib.kinds_in(it) or labels_lib.curve_point(it))
  ]
  found = []
  if set(whole) - {run_lib.BASELINE} or whole == labels != []:
    caption = "Success, its 95% interval and the counts (Tables 2 and 6)."
    blocks: list[page.Block] = [
      comparisons.rates(run, whole, "knockouts", caption, folded=False),
      *comparisons.drops(run, whole, "knockout_drops", folded=False),
    ]
    rows = [row for (label, _), row in run.drops.items() if label in whole]
    findings = wording.overall(rows, "Knockouts at all layers")
    panels = comparisons.panels(run, whole)
    title = "Knockouts at all layers" if whole[1:] or rows else "Success"
    found.append(page.Section(title, blocks, findings, panels, STAGE))
  if windowed:
    found.append(_windows(run, windowed))
  others = [
    label
    for label in labels
    if labels_lib.kinds_in(label) - _KINDS_WITH_A_SECTION
    and label not in windowed
  ]
  if others:
    found.append(_other_kinds(run, others))
  return found


def _other_kinds(run: run_lib.Run, labels: list[str]) -> page.Section:
  """Shows the conditions whose kind has no section of its own."""
  caption = "Success, its 95% interval and the counts."
  shown = [label for label, _ in run.cells if label == run_lib.BASELINE][
    :1
  ] + labels
  rows = [row for (label, _), row in run.drops.items() if label in labels]
  return page.Section(
    title="Other interventions",
    blocks=[
      comparisons.rates(run, shown, "interventions", caption, folded=False),
      *comparisons.drops(run, labels, "intervention_drops", folded=False),
    ],
    findings=wording.overall(rows, "Other interventions"),
    panels=comparisons.panels(run, labels),
    stage=STAGE,
  )


def _windows(run: run_lib.Run, labels: list[str]) -> page.Section:
  blocks: list[page.Block] = [
    "Layers count from 0, and a window is clipped at the ends. Bars and bands "
    "are 95% intervals. A filled point differs from the baseline after "
    "correcting for all comparisons. Choose a point to see its episodes."
  ]
  for suite in run.suites(labels):
    marks = {
      label: curves.Mark(comparisons.anchor(run, label, suite), row.decided)
      for (label, of), row in run.drops.items()
      if of == suite
    }
    blocks.append(
      page.Figure(
        f"layers_{suite}",
        f"Success on {suite} against the window's middle layer (Figure 4).",
        functools.partial(curves.draw, run.results.summary, suite, marks),
        svg="" if run.prefix else f"layers_{suite}.svg",
      )
    )
    if suite == "robotwin":
      names = run.manifest.suites[suite]["task_names"]
      blocks.append(
        page.Figure(
          f"layers_by_task_{suite}",
          "The same for each task, where no point is tested (Figures 14 and "
          "15).",
          functools.partial(curves.draw_by_task, run.by_task, suite, names),
        )
      )
  blocks += [
    comparisons.rates(run, labels, "windows", "The rates", folded=True),
    *comparisons.drops(run, labels, "window_drops", folded=True),
  ]
  return page.Section(
    "Knockouts in a window of layers",
    *(blocks, _where(run), comparisons.panels(run, labels), STAGE),
  )


def _where(run: run_lib.Run) -> list[str]:
  """Names the narrowest windows that matter, for the strongest series."""
  by_curve: dict = collections.defaultdict(dict)
  for (label, suite), row in run.drops.items():
    if point := labels_lib.curve_point(label):
      by_curve[point.width, point.series, suite][point.center] = row
  rows = [row for curve in by_curve.values() for row in curve.values()]
  telling = {
    key: [center for center, row in curve.items() if row.decided]
    for key, curve in by_curve.items()
    if any(row.decided for row in curve.values())
  }
  if not telling:
    return wording.overall(rows, "Windows of layers")
  narrowest = min(width for width, *_ in telling)
  tops = {
    key: wording.strongest(by_curve[key].values())
    for key in telling
    if key[0] == narrowest
  }
  key = max(tops, key=lambda it: abs(tops[it].drop))
  where = "layer" if narrowest == 1 else f"{narrowest} layers around"
  return [
    f"Layers: {key[1]} has an effect when it is limited to {where} "
    f"{wording.span(telling[key])}. The largest, {tops[key].condition}, "
    f"{wording.effect(tops[key])}."
  ]
