"""Attention knockouts, at all layers and in windows of layers."""

import collections
import dataclasses
import functools
from typing import Any

from vlatrace_jax import policy as policy_lib
from vlatrace_jax import tokens
from vlatrace_jax.interventions import building
from vlatrace_jax.interventions import labels as labels_lib
from vlatrace_jax.interventions import matched_control
from vlatrace_jax.probes import base
from vlatrace_jax.probes import chains
from vlatrace_jax.probes.recordings import questions
from vlatrace_jax.probes.recordings import study as data_study
from vlatrace_jax.report import comparisons
from vlatrace_jax.report import curves
from vlatrace_jax.report import page
from vlatrace_jax.report import run as run_lib
from vlatrace_jax.report import wording
from vlatrace_jax.runs import opening
from vlatrace_jax.runs import study as study_lib

# With the baseline, these are the conditions of the paper's Table 2.
_PAPER_CONDITIONS = (
  "prefill",
  "gen_no_text",
  "gen_no_image",
  "prefill+gen_no_text",
  "prefill+gen_no_image",
)


@dataclasses.dataclass(frozen=True)
class Knockouts(base.Probe):
  """Sweeps attention knockouts, and reports success rates with intervals.

  Attributes:
    prefill_directions: Whether `prefill` is joined, at all layers, by each of
      its two directions alone.
  """

  prefill_directions: bool = False

  table_names = chains.TABLE_NAMES
  printed_tables = (
    "knockouts",
    "windows",
    "masks",
    "controls",
    "interventions",
  )

  def conditions(self, study: study_lib.Study) -> list[str]:
    """See `base.Probe`."""
    return list(_PAPER_CONDITIONS)

  def for_trace(self, traced: opening.OpenedStudy) -> opening.OpenedStudy:
    """Takes the trace's own conditions, windows, heads and videos."""
    study = traced.study
    return (
      super()
      .for_trace(traced)
      .replace(
        conditions=["baseline", *(study.conditions or _PAPER_CONDITIONS)],
        windows=study.windows,
        heads=study.heads,
        videos=study.videos,
      )
    )

  def sweeps(self, opened: opening.OpenedStudy) -> list[opening.OpenedStudy]:
    """See `base.Probe`."""
    if not (directions := self._directions(opened.study, opened.description)):
      return [opened]
    at_all_layers = opened.replace(
      conditions=["baseline", *directions],
      windows=["all"],
      heads=["all"],
      videos=0,
    )
    return [at_all_layers, opened]

  def _directions(
    self, study: study_lib.Study, description: policy_lib.Description
  ) -> list[str]:
    """Returns none for a causal model, whose prefill has only one."""
    stack = description.stack.encoder or description.stack
    has_both = any(
      query in tokens.IMAGE and key == tokens.Role.INSTRUCTION
      for query, key in stack.edges
    )
    is_wanted = self.prefill_directions and "prefill" in (
      study.conditions or ()
    )
    return ["image:text", "text:image"] if is_wanted and has_both else []

  def plan_on_data(self, opened: data_study.DataStudy) -> questions.Work:
    """See `base.Probe`."""
    study = opened.study
    specs = study.conditions or _PAPER_CONDITIONS
    questions.refuse_simulated(specs)
    conditions = building.expand(
      specs,
      opened.description.stack,
      windows=study.windows,
      heads=study.heads,
      resources=opened.resources,
    )
    if directions := self._directions(study, opened.description):
      conditions += building.expand(directions, opened.description.stack)
    return questions.knockouts(opened, conditions)

  @classmethod
  def tables(cls, run: run_lib.Run) -> base.Tables:
    """See `base.Probe`."""
    return chains.tables(run)

  @classmethod
  def sections(
    cls, run: run_lib.Run, tables: base.Tables
  ) -> list[page.Section]:
    """See `base.Probe`. A layer curve may be of any kind of intervention."""
    labels = run.all_labels
    windowed = [label for label in labels if labels_lib.curve_point(label)]
    at_all_layers = [
      label
      for label in labels
      if label not in windowed and not labels_lib.kinds_in(label)
    ]
    sections = []
    if set(at_all_layers) - {run_lib.BASELINE} or labels == [run_lib.BASELINE]:
      sections.append(_all_layers_section(run, at_all_layers))
    if windowed:
      sections.append(_windows_section(run, windowed))
    return sections + chains.sections(tables)


def _all_layers_section(run: run_lib.Run, labels: list[str]) -> page.Section:
  caption = "Success, its 95% interval and the counts (Tables 2 and 6)."
  drops = run.drops_of(labels)
  return page.Section(
    "Knockouts at all layers" if len(labels) > 1 or drops else "Success",
    blocks=[
      comparisons.rates(run, labels, "knockouts", caption, folded=False),
      *comparisons.drops(run, labels, "knockout_drops", folded=False),
    ],
    findings=wording.overall(drops, "Knockouts at all layers"),
    panels=comparisons.panels(run, labels),
    stage=page.PATHWAYS,
  )


def _windows_section(run: run_lib.Run, labels: list[str]) -> page.Section:
  blocks: list[page.Block] = [
    "Layers count from 0, and a window is clipped at the ends. Bars and bands "
    "are 95% intervals. A filled point differs from the baseline after "
    "correcting for all comparisons. Choose a point to see its episodes."
  ]
  for suite in run.suites(labels):
    marks = {
      row.condition: curves.Mark(
        comparisons.anchor(run, row.condition, suite), row.decided
      )
      for row in run.drops.values()
      if row.suite == suite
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
    blocks,
    findings=_layer_findings(run),
    panels=comparisons.panels(run, labels),
    stage=page.PATHWAYS,
  )


def _layer_findings(run: run_lib.Run) -> list[str]:
  """Names the narrowest windows that matter, for the strongest series."""
  # Rows of paired.csv by their middle layer, for each width, series and suite.
  by_curve: dict[tuple, dict[int, Any]] = collections.defaultdict(dict)
  for (label, suite), row in run.drops.items():
    is_control = label.startswith(matched_control.PREFIX)
    if not is_control and (point := labels_lib.curve_point(label)):
      by_curve[point.width, point.series, suite][point.center] = row
  with_effect = {
    key: curve
    for key, curve in by_curve.items()
    if any(row.decided for row in curve.values())
  }
  if not with_effect:
    rows = [row for curve in by_curve.values() for row in curve.values()]
    return wording.overall(rows, "Windows of layers")
  narrowest = min(width for width, _, _ in with_effect)
  strongest_rows = {
    (width, series, suite): wording.strongest(curve.values())
    for (width, series, suite), curve in with_effect.items()
    if width == narrowest
  }
  key, strongest = max(
    strongest_rows.items(), key=lambda item: abs(item[1].drop)
  )
  _, series, _ = key
  layers = [center for center, row in by_curve[key].items() if row.decided]
  where = "layer" if narrowest == 1 else f"{narrowest} layers around"
  return [
    f"Layers: {series} has an effect when it is limited to {where} "
    f"{wording.span(layers)}. The largest, {strongest.condition}, "
    f"{wording.effect(strongest)}."
  ]
