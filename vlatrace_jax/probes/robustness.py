"""Success against the severity of each kind of perturbation."""

from collections.abc import Sequence
import dataclasses
import functools
import logging
import math
from typing import Any

from matplotlib import figure as figure_lib
import numpy as np
import pandas

from vlatrace_jax import errors
from vlatrace_jax.interventions import base as interventions_base
from vlatrace_jax.interventions import kinds as kinds_lib
from vlatrace_jax.interventions import labels as labels_lib
from vlatrace_jax.interventions import notation
from vlatrace_jax.interventions import paraphrasing
from vlatrace_jax.interventions import perturbations as perturbations_lib
from vlatrace_jax.probes import base
from vlatrace_jax.probes import robustness_suites
from vlatrace_jax.probes.recordings import questions
from vlatrace_jax.probes.recordings import study as data_study
from vlatrace_jax.report import comparisons
from vlatrace_jax.report import findings
from vlatrace_jax.report import page
from vlatrace_jax.report import provenance
from vlatrace_jax.report import run as run_lib
from vlatrace_jax.report import style
from vlatrace_jax.report import wording
from vlatrace_jax.runs import opening
from vlatrace_jax.runs import study as study_lib
from vlatrace_jax.runtime import querying
from vlatrace_jax.storage import artifacts

KINDS = tuple(kind.kind for kind in kinds_lib.PERTURBATIONS)
_OF_FRAMES = tuple(
  kind.kind
  for kind in kinds_lib.PERTURBATIONS
  if not issubclass(kind, perturbations_lib.ScenePerturbation)
)
_SEVERITIES = ("0.25", "0.5", "1")
_COLUMNS = (
  "perturbation severity beside condition suite episodes successes rate ci_low "
  "ci_high"
)
_PANELS_IN_A_ROW = 3
_ABOUT = (
  "A perturbation changes the scene, the images or the words at random, and "
  "leaves the task the same. Its severity goes from 0, which is the baseline, "
  "to 1."
)

_log = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True)
class Robustness(base.Probe):
  """Perturbs the scene, the images or the words, at several severities.

  Attributes:
    perturbations: Some of `KINDS`. By default all that can be run.
    severities: Numbers from 0 to 1.
  """

  perturbations: Sequence[str] | None = None
  severities: Sequence[str] | None = None

  kinds = KINDS
  table_names = ("robustness", *robustness_suites.TABLE_NAMES)
  printed_tables = ("robustness_*", "perturbation[s]", "perturbation_*")
  tabletop_suites = ("tabletop_goal",)
  is_traced = False

  def __post_init__(self) -> None:
    for name in ("perturbations", "severities"):
      if getattr(self, name) is not None and not getattr(self, name):
        raise errors.UserError(
          f"{errors.option(name)} is empty. Name some, or leave it out."
        )
    for kind in self.perturbations or ():
      if kind not in KINDS:
        raise errors.unknown("perturbation", kind, KINDS)
    self._labels(KINDS)

  def with_defaults(self, study: study_lib.Study) -> study_lib.Study:
    """See `base.Probe`."""
    if study.conditions and (self.perturbations or self.severities):
      raise errors.UserError(
        f"{errors.option('conditions')} replaces "
        f"{errors.option('perturbations')} and {errors.option('severities')}. "
        "Leave it out, or list each condition in it, as in camera=0.5."
      )
    suites = base.default_suites(study, self.tabletop_suites)
    return super().with_defaults(study.replace(suites=suites))

  def conditions(self, study: study_lib.Study) -> list[str]:
    """Returns each kind that was asked for, or else that the suites have."""
    if self.perturbations:
      return self._labels(self.perturbations)
    suites = opening.open_suites(study)
    kinds = [
      kind
      for kind in KINDS
      if kind in _OF_FRAMES
      or all(perturbations_lib.can_perturb(suite, kind) for suite in suites)
    ]
    if left_out := [kind for kind in KINDS if kind not in kinds]:
      _log.warning("The suite cannot carry out %s.", ", ".join(left_out))
    return self._labels(kinds)

  def plan_on_data(self, opened: data_study.DataStudy) -> questions.Work:
    """See `base.Probe`."""
    labels = self._labels(self.perturbations or _OF_FRAMES)
    return questions.perturbations(opened, labels)

  @classmethod
  def tables(cls, run: run_lib.Run) -> base.Tables:
    """See `base.Probe`."""
    rows = [
      (*point, label, suite, *(getattr(rate, name) for name in _rate_fields()))
      for (label, suite), rate in run.rates.items()
      if (point := curve_point(label))
    ]
    table = pandas.DataFrame(rows, columns=_COLUMNS.split())
    own = {"robustness": table} if rows else {}
    return own | robustness_suites.tables(run)

  @classmethod
  def sections(
    cls, run: run_lib.Run, tables: base.Tables
  ) -> list[page.Section]:
    """See `base.Probe`."""
    labels = run.labels(*cls.kinds, windowed=False)
    benchmarks = robustness_suites.sections(run, tables)
    if not labels:
      return benchmarks
    blocks: list[page.Block] = []
    found: list[str] = []
    points = tables.get("robustness", pandas.DataFrame(columns=["suite"]))
    for suite, own in points.groupby("suite", sort=False):
      blocks += [
        page.Figure(
          f"robustness_{suite}",
          f"Success on {suite} against severity, with 95% intervals. At 0 it "
          "is that without the perturbation.",
          functools.partial(_draw_curves, run, own),
        ),
        _by_severity(run, own),
        *_first_images(run, own),
        *_first_words(run, own),
      ]
      found += _breaking_points(run, own)
    # Conditions that lie on no curve are only in these two tables.
    folded = all(map(curve_point, labels))
    caption = "Success, its 95% interval and the counts."
    blocks += [
      comparisons.rates(run, labels, "perturbations", caption, folded=folded),
      *comparisons.drops(run, labels, "perturbation_drops", folded=folded),
    ]
    return [
      page.Section(
        "Robustness",
        blocks,
        findings=[*found, *findings.of_conditions(run, labels)],
        about=_ABOUT,
        stage=page.BEHAVIOUR,
      ),
      *benchmarks,
    ]

  def _labels(self, kinds: Sequence[str]) -> list[str]:
    given = self.severities or _SEVERITIES
    severities = sorted(set(map(perturbations_lib.read_severity, given)))
    return [
      f"{kind}={np.format_float_positional(severity, trim='-')}"
      for kind in dict.fromkeys(kinds)
      for severity in severities
    ]


def curve_point(label: str) -> tuple[str, float, str] | None:
  """Returns the kind, the severity and the other terms of a stored label.

  Args:
    label: It has a point if one of its terms is a perturbation, which acts
      throughout, and it is not part of a sweep over layers.
  """
  if not labels_lib.kinds_in(label) & set(KINDS):
    return None
  terms = notation.split(label, "+")
  found = [term for term in terms if labels_lib.kinds_in(term) & set(KINDS)]
  if len(found) > 1 or "@" in found[0] or labels_lib.curve_point(label):
    return None
  kind, _, severity = found[0].partition("=")
  others = [term for term in terms if term not in (*found, run_lib.BASELINE)]
  return kind, float(severity), "+".join(others)


def _rate_fields() -> list[str]:
  return _COLUMNS.split()[5:]


def _curves(points: pandas.DataFrame) -> dict[tuple[str, str], list[Any]]:
  """Returns one suite's rows by kind and other terms, in order of severity."""
  curves: dict[tuple[str, str], list[Any]] = {}
  for row in points.itertuples():
    curves.setdefault((str(row.perturbation), str(row.beside)), []).append(row)
  for rows in curves.values():
    rows.sort(key=lambda row: row.severity)
  return curves


def _name(kind: str, beside: str) -> str:
  return f"{kind} with {beside}" if beside else kind


def _unperturbed(run: run_lib.Run, row: Any) -> Any:
  """Returns the rate of a point's condition without its perturbation."""
  return run.rates.get((row.beside or run_lib.BASELINE, row.suite))


def _by_severity(run: run_lib.Run, points: pandas.DataFrame) -> page.Table:
  suite, severities = points["suite"].iloc[0], sorted({0, *points["severity"]})
  rows = [["perturbation", *(f"{severity:g}" for severity in severities)]]
  anchors = {}
  for key, curve in _curves(points).items():
    cells = dict.fromkeys(severities, "")
    if (start := _unperturbed(run, curve[0])) is not None:
      cells[0] = wording.percent(start.rate)
    for row in curve:
      cells[row.severity] = wording.percent(row.rate)
      if (row.condition, suite) in run.drops:
        place = (len(rows), 1 + severities.index(row.severity))
        anchors[place] = comparisons.anchor(run, row.condition, suite)
    rows.append([_name(*key), *cells.values()])
  caption = f"Success on {suite} at each severity."
  return page.Table(f"robustness_{suite}", caption, rows, anchors=anchors)


def _breaking_points(run: run_lib.Run, points: pandas.DataFrame) -> list[str]:
  """Says from which severity each perturbation alone is shown to do harm."""
  kinds_by_severity: dict[float, list[str]] = {}
  for (kind, beside), curve in _curves(points).items():
    for row in () if beside else curve:
      paired = run.drops.get((row.condition, row.suite))
      if paired is not None and paired.decided and paired.drop > 0:
        kinds_by_severity.setdefault(row.severity, []).append(kind)
        break
  parts = [
    f"{severity:g} for {', '.join(kinds)}"
    for severity, kinds in sorted(kinds_by_severity.items())
  ]
  if sum(map(len, kinds_by_severity.values())) < 2:
    return []  # Its own finding says as much.
  return [
    f"On {points['suite'].iloc[0]}, the lowest severity with a clear drop is "
    f"{'; '.join(parts)}."
  ]


def _draw_curves(
  run: run_lib.Run, points: pandas.DataFrame
) -> figure_lib.Figure:
  kinds = list(dict.fromkeys(points["perturbation"]))
  besides = list(dict.fromkeys(points["beside"]))
  columns = min(_PANELS_IN_A_ROW, len(kinds))
  figure, grid = style.panels(
    math.ceil(len(kinds) / columns), columns, width=2.3, height=1.7, sharey=True
  )
  for spare in grid.flat[len(kinds) :]:
    spare.set_axis_off()
  for (kind, beside), curve in _curves(points).items():
    axes = grid.flat[kinds.index(kind)]
    shown = {0.0: _unperturbed(run, curve[0])}
    shown |= {row.severity: row for row in curve}
    shown = {place: row for place, row in shown.items() if row is not None}
    rate, low, high = (
      100
      * np.array(
        [[row.rate, row.ci_low, row.ci_high] for row in shown.values()]
      ).T
    )
    axes.errorbar(
      list(shown),
      rate,
      yerr=np.maximum([rate - low, high - rate], 0),
      label=f"with {beside}" if beside else "alone",
      elinewidth=0.8,
      **style.series(besides.index(beside)),
    )
    axes.set(title=kind, xlim=(-0.05, 1.05), ylim=(-4, 104))
    for row in curve:
      if (row.condition, row.suite) in run.drops:
        anchor = comparisons.anchor(run, row.condition, row.suite)
        page.link(axes, row.severity, 100 * row.rate, anchor, row.condition)
  for axes in grid[:, 0]:
    axes.set_ylabel("success (%)")
  for axes in grid.flat[len(kinds) - columns : len(kinds)]:
    axes.set_xlabel("severity")
  if besides != [""]:
    style.legend_below(figure)
  return figure


def _first_images(
  run: run_lib.Run, points: pandas.DataFrame
) -> list[page.Figure]:
  """Returns a sheet with a row for each curve that changes the images."""
  suite, rows = points["suite"].iloc[0], []
  for (kind, beside), curve in _curves(points).items():
    labels = [beside or run_lib.BASELINE, *(row.condition for row in curve)]
    images = {}
    for label in labels if kind != "paraphrase" else ():
      for entry in run.cells.get((label, suite), ())[:1]:
        if stills := artifacts.stills(run.record.folder, entry.key):
          images[label] = stills[0]
    if images:
      rows.append(images)
  figure = page.Figure(
    f"perturbed_{suite}",
    f"What the policy saw at the start of the first episode of {suite}.",
    functools.partial(_draw_sheet, rows),
  )
  return [figure] if rows else []


def _first_words(
  run: run_lib.Run, points: pandas.DataFrame
) -> list[page.Table]:
  """Draws the first episode's paraphrases again, since none is stored."""
  if run.manifest.settings.get("physics") == provenance.CLIENTS_PHYSICS:
    return []  # A client chooses its own instructions and seeds.
  suite, rows = points["suite"].iloc[0], {}
  for row in _curves(points).get((paraphrasing.Paraphrase.kind, ""), ()):
    entry = run.cells[row.condition, suite][0]
    if text := run.task(suite, entry.task).get("instruction"):
      seed = querying.noise_seed(
        run.manifest.settings["seed"], suite, entry.task, entry.trial, replan=0
      )
      paraphrase = paraphrasing.Paraphrase(row.severity).for_episode(
        interventions_base.Scene(seed)
      )
      rows[run_lib.BASELINE] = text
      rows[row.condition] = paraphrase.on_instruction(text)
  caption = f"What the policy was told in the first episode of {suite}."
  cells = [["condition", "instruction"], *map(list, rows.items())]
  return [page.Table(f"paraphrases_{suite}", caption, cells)] if rows else []


def _draw_sheet(rows: Sequence[dict[str, np.ndarray]]) -> figure_lib.Figure:
  height, width, _ = next(iter(rows[0].values())).shape
  cameras = max(1, height // width)  # They are square, and stacked.
  side = 2.2 / cameras if cameras > 1 else 1.5
  figure, grid = style.panels(
    len(rows), max(map(len, rows)), width=side * cameras, height=side + 0.15
  )
  for axes in grid.flat:
    axes.set_axis_off()
  for row, images in zip(grid, rows, strict=True):
    for axes, (label, image) in zip(row, images.items(), strict=False):
      is_stacked = height == cameras * width
      pixels = np.hstack(np.split(image, cameras)) if is_stacked else image
      axes.imshow(pixels, interpolation="nearest")
      axes.set_title(label)
  return figure
