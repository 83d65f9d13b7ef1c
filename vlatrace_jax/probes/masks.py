"""Visual masks, which hide the target, the robot or the background."""

from collections.abc import Sequence
import dataclasses
import functools
import math

from matplotlib import figure as figure_lib
import numpy as np
import pandas

from vlatrace_jax.interventions import masking
from vlatrace_jax.interventions import matched_control
from vlatrace_jax.probes import base
from vlatrace_jax.probes.recordings import questions
from vlatrace_jax.probes.recordings import study as data_study
from vlatrace_jax.report import comparisons
from vlatrace_jax.report import findings
from vlatrace_jax.report import page
from vlatrace_jax.report import run as run_lib
from vlatrace_jax.report import style
from vlatrace_jax.report import wording
from vlatrace_jax.runs import opening
from vlatrace_jax.runs import study as study_lib
from vlatrace_jax.storage import artifacts
from vlatrace_jax.storage import image_changes

_ABOUT = (
  "A mask paints over part of every camera's image: in black, in the colour of "
  "the background around it, or as a coarse mosaic."
)
_COLUMNS = 4
_CHANGE_COLUMNS = "condition suite episodes changed_pixels mean_change"
# A mask that changes a smaller share of the pixels is pointed out.
_NEXT_TO_NOTHING = 0.002


@dataclasses.dataclass(frozen=True)
class Masks(base.Probe):
  """Hides the target, the robot or the background, and reports success rates.

  Attributes:
    masks: Their labels. By default the paper's 14.
  """

  masks: Sequence[str] = masking.OF_THE_PAPER

  kinds = ("mask",)
  table_names = ("image_changes",)
  printed_tables = ("masks", "mask_drops", "mask_changes", "windows")
  tabletop_suites = ("tabletop_goal",)

  def conditions(self, study: study_lib.Study) -> list[str]:
    """See `base.Probe`."""
    return list(self.masks)

  def for_trace(self, traced: opening.OpenedStudy) -> opening.OpenedStudy:
    """See `base.Probe`."""
    base.require_described_objects(traced)
    return super().for_trace(traced)

  def plan_on_data(self, opened: data_study.DataStudy) -> questions.Work:
    """See `base.Probe`."""
    return questions.inputs(opened)

  @classmethod
  def tables(cls, run: run_lib.Run) -> base.Tables:
    """See `base.Probe`."""
    rows = []
    for cell, entries in run.cells.items():
      keys = [entry.key for entry in entries]
      if episodes := image_changes.read(run.record.folder, keys):
        means = [
          np.concatenate([episode[name] for episode in episodes]).mean()
          for name in ("changed_pixels", "mean_change")
        ]
        rows.append((*cell, len(episodes), *means))
    table = pandas.DataFrame(rows, columns=_CHANGE_COLUMNS.split())
    return {"image_changes": table} if rows else {}

  @classmethod
  def sections(
    cls, run: run_lib.Run, tables: base.Tables
  ) -> list[page.Section]:
    """See `base.Probe`."""
    labels = run.labels(*cls.kinds, windowed=False)
    if not labels:
      return []
    caption = "Success with a region hidden in every camera."
    blocks = comparisons.blocks(
      run, labels, "masks", caption, drops_name="mask_drops"
    )
    sentences: list[str] = [*findings.of_conditions(run, labels)]
    if "image_changes" in tables:
      blocks.append(_changes(tables["image_changes"]))
      sentences += _faint_masks(tables["image_changes"], labels)
    controls = [matched_control.PREFIX + label for label in labels]
    for suite in run.suites(labels):
      shown = [
        label
        for label in (run_lib.BASELINE, *labels, *controls)
        if (label, suite) in run.cells
      ]
      blocks.append(_by_task(run, shown, suite))
      blocks += _first_images(run, shown, suite)
    return [
      page.Section(
        "Hiding parts of the image",
        blocks,
        findings=sentences,
        about=_ABOUT,
        stage=page.BEHAVIOUR,
      )
    ]


def _changes(table: pandas.DataFrame) -> page.Table:
  rows = [["condition", "suite", "pixels changed", "mean change"]] + [
    [
      str(row.condition),
      str(row.suite),
      f"{row.changed_pixels:.2%}",
      f"{row.mean_change:.2f}",
    ]
    for row in table.itertuples()
  ]
  caption = (
    "How much each mask changed the images in each task's first trial: the "
    f"pixels that moved by over {image_changes.VISIBLE_LEVELS} levels of 255, "
    "and the mean change of all pixels in those levels."
  )
  return page.Table("mask_changes", caption, rows)


def _faint_masks(table: pandas.DataFrame, labels: list[str]) -> list[str]:
  shares = table.groupby("condition", sort=False)["changed_pixels"].max()
  faint = [label for label in labels if shares.get(label, 1) < _NEXT_TO_NOTHING]
  if not faint:
    return []
  text = (
    f"Under {_NEXT_TO_NOTHING:.1%} of the pixels are visibly changed by "
    f"{' and by '.join(faint)}. Success under such a mask does not show that "
    "the region is unused."
  )
  return [page.Finding(text, "mask_changes")]


def _first_images(
  run: run_lib.Run, labels: list[str], suite: str
) -> list[page.Figure]:
  images = {}
  for label in labels:
    first_episode = run.cells[label, suite][0]
    if stills := artifacts.stills(run.record.folder, first_episode.key):
      images[label] = stills[0]
  figure = page.Figure(
    f"seen_{suite}",
    f"What the policy saw at the start of the first episode of {suite}.",
    functools.partial(_draw_sheet, images),
  )
  return [figure] if images else []


def _by_task(run: run_lib.Run, labels: list[str], suite: str) -> page.Table:
  table = run.by_task[run.by_task["suite"] == suite]
  rates = table.pivot(index="condition", columns="task", values="rate")
  targets = [run.task(suite, task).get("targets", ()) for task in rates.columns]
  rows = [
    ["condition", *(f"task {task}" for task in rates.columns)],
    ["target", *map(" ".join, targets)],
    *(
      [label, *map(wording.percent, row)]
      for label, row in rates.reindex(labels).iterrows()
    ),
  ]
  if suite == "simpler_bridge":
    rows[0].append("all")
    rows[1].append("")
    for row, label in zip(rows[2:], labels, strict=True):
      row.append(wording.percent(run.rates[label, suite].rate))
  caption = f"Success in each task of {suite}."
  return page.Table(f"masks_{suite}", caption, rows, folded=True)


def _draw_sheet(images: dict[str, np.ndarray]) -> figure_lib.Figure:
  height, width, _ = next(iter(images.values())).shape
  cameras, columns = height // width, min(_COLUMNS, len(images))
  side = 1.55 / cameras
  figure, grid = style.panels(
    math.ceil(len(images) / columns),
    columns,
    width=side * cameras,
    height=side + 0.2,
  )
  for axes in grid.flat:
    axes.set_axis_off()
  for axes, (label, image) in zip(grid.flat, images.items(), strict=False):
    axes.imshow(np.hstack(np.split(image, cameras)), interpolation="nearest")
    axes.set_title(style.wrapped(label, 1.8))
  return figure
