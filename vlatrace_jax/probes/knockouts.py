"""Attention knockouts, at all layers and in windows of layers."""

import dataclasses
import functools

from vlatrace_jax import policy as policy_lib
from vlatrace_jax import tokens
from vlatrace_jax.interventions import building
from vlatrace_jax.interventions import labels as labels_lib
from vlatrace_jax.probes import base
from vlatrace_jax.probes import chains
from vlatrace_jax.probes.recordings import questions
from vlatrace_jax.probes.recordings import study as data_study
from vlatrace_jax.report import comparisons
from vlatrace_jax.report import curves
from vlatrace_jax.report import findings
from vlatrace_jax.report import page
from vlatrace_jax.report import run as run_lib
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
_KNOCKOUTS = (
  "The policy turns images and text into tokens, which read each other through "
  "attention. A knockout stops some tokens from reading some others. Without "
  "direct access, the tokens that produce the actions can still get what other "
  "tokens have read for them."
)
_WINDOWS = (
  "The same cut, but only in a window of neighbouring layers, which is named "
  "by its middle one. Layers count from 0, and a window is clipped at the ends."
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
    "success",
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
    if set(at_all_layers) - {run_lib.BASELINE}:
      sections.append(_all_layers_section(run, at_all_layers))
    if windowed:
      sections.append(_windows_section(run, windowed))
    return sections + chains.sections(tables)


def _all_layers_section(run: run_lib.Run, labels: list[str]) -> page.Section:
  caption = "Success under each knockout, its 95% interval and the counts."
  return page.Section(
    "Knockouts at all layers",
    comparisons.blocks(
      run, labels, "knockouts", caption, drops_name="knockout_drops"
    ),
    findings=findings.of_conditions(run, labels),
    about=_KNOCKOUTS,
    stage=page.PATHWAYS,
  )


def _windows_section(run: run_lib.Run, labels: list[str]) -> page.Section:
  blocks: list[page.Block] = []
  for suite in run.suites(labels):
    marks = {
      row.condition: curves.Mark(
        comparisons.anchor(run, row.condition, suite), row.decided
      )
      for row in run.drops.values()
      if row.suite == suite
    }
    draw = functools.partial(curves.draw, run.results.summary, suite, marks)
    own = [label for label in labels if (label, suite) in run.cells]
    blocks.append(
      page.Figure(
        f"layers_{suite}",
        f"Success on {suite} when a condition acts in one window of layers. "
        "Bars and bands are 95% intervals, and a filled point clearly differs "
        "from the baseline. Choose a point to see its episodes.",
        draw,
        parts=[
          functools.partial(draw, name) for name in curves.series_names(own)
        ],
        svg="" if run.prefix else f"layers_{suite}.svg",
      )
    )
    if suite == "robotwin":
      names = run.manifest.suites[suite]["task_names"]
      blocks.append(
        page.Figure(
          f"layers_by_task_{suite}",
          "The same for each task, where no point is tested.",
          functools.partial(curves.draw_by_task, run.by_task, suite, names),
        )
      )
  blocks += [
    comparisons.rates(
      run, labels, "windows", "Success with each window of layers.", folded=True
    ),
    *comparisons.drops(run, labels, "window_drops", folded=True),
  ]
  return page.Section(
    "Which layers matter",
    blocks,
    findings=findings.of_layers(run, labels),
    about=_WINDOWS,
    stage=page.PATHWAYS,
  )
