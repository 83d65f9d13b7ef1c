"""The report's section on where the action queries look."""

from collections.abc import Iterable, Mapping
import functools
import math
from typing import Any

from matplotlib import figure as figure_lib
import numpy as np
import pandas

from vlatrace_jax.probes.attention import tables as attention_tables
from vlatrace_jax.report import page
from vlatrace_jax.report import run as run_lib
from vlatrace_jax.report import style
from vlatrace_jax.report import wording
from vlatrace_jax.runtime import recording

ALL, MEAN = attention_tables.ALL, attention_tables.MEAN
TITLES = {"mass": "mass", "iou": "IoU90", "hit": "hit"}

_ABOUT = (
  "Attention says which patches of an image the action tokens read. Looking at "
  "something does not show that the policy needs it."
)
_EPISODES = {ALL: "all", "success": "successes", "failure": "failures"}
_REGIONS = recording.REGIONS[:4]
_GROUPS = {
  "main camera": ("main_image",),
  "wrist camera": ("wrist_image",),
  "instruction": ("instruction",),
  "BOS": ("bos",),
  "other text": ("template", "newline", "padding"),
  "actions": ("action",),
}
_HATCHES = ("", "///", "...", "xxx", "\\\\\\", "---", "")

# Each checkpoint's tables by its name, the earlier first.
Stages = Mapping[str, Mapping[str, pandas.DataFrame]]


def sections(run: run_lib.Run, stages: Stages) -> list[page.Section]:
  """Returns the section, if the run has recorded attention."""
  stages = {
    name: tables for name, tables in stages.items() if "localization" in tables
  }
  if not stages:
    return []
  settings = run.manifest.attention
  table = _of_all_stages(stages, "localization")
  table = table[
    (table["camera"] == settings["camera"])
    & (table["patch_rule"] == settings["patch_rule"])
  ]
  mass = _of_all_stages(stages, "attention_mass")
  on_objects = {
    name: _on_objects(rows, settings["patch_rule"])
    for name, rows in [*stages.values()][-1].items()
    if name in ("localization", "localization_by_outcome")
  }
  blocks: list[page.Block] = [
    _by_camera(on_objects.values()),
    _method(settings),
  ]
  cells = table.groupby(["condition", "suite"], sort=False)
  for number, ((label, suite), rows) in enumerate(cells):
    is_first = number == 0
    blocks.append(
      page.Table(
        f"localization_{suite}" + ("" if is_first else f"_{number}"),
        f"{suite}, {label}: means, with their standard deviations.",
        _numbers(rows),
        folded=not is_first,
      )
    )
    episodes = _episode_count(run, label, suite)
    recorded = rows.groupby("checkpoint", sort=False)["episodes"].max()
    for stage, count in recorded[recorded < episodes].items():
      blocks.append(
        f"Only {count} of its {episodes} episodes are recorded for {stage}."
      )
    if is_first:
      of_cell = mass[(mass["condition"] == label) & (mass["suite"] == suite)]
      blocks += _figures(f"{suite}, {label}", rows, of_cell)
  return [
    page.Section(
      "Where it looks",
      blocks,
      findings=_findings(run, on_objects["localization"]),
      about=_ABOUT,
      stage=page.BEHAVIOUR,
    )
  ]


def _on_objects(table: pandas.DataFrame, patch_rule: str) -> pandas.DataFrame:
  """Returns the share of each camera's attention on the task's objects."""
  wanted = {
    "task": ALL,
    "phase": "full",
    "layer": MEAN,
    "patch_rule": patch_rule,
    "region": "object",
    "metric": "mass",
  }
  for column, value in wanted.items():
    if column in table:
      table = table[table[column] == value]
  return table.dropna(subset="mean")


def _by_camera(tables: Iterable[pandas.DataFrame]) -> page.Table:
  rows = [
    ["condition", "suite", "camera", "episodes", "share", "chance", "excess"]
  ]
  for table in tables:
    for row in table.to_dict("records"):
      rows.append(
        [
          row["condition"],
          row["suite"],
          row["camera"],
          f"{_EPISODES[row.get('outcome', ALL)]} ({row['episodes']})",
          wording.percent(row["mean"]),
          wording.percent(row["chance"]),
          wording.percent(row["excess"], row["excess_low"], row["excess_high"]),
        ]
      )
  caption = (
    "The share of each camera's attention that falls on the task's objects, in "
    "all episodes and by how they ended. Failures last longer and see other "
    "scenes, so a difference between the two is no cause."
  )
  return page.Table("attention_by_camera", caption, rows)


def _episode_count(run: run_lib.Run, label: Any, suite: Any) -> int:
  return len(run_lib.without_errors(run.cells.get((label, suite), ())))


def _of_all_stages(stages: Stages, name: str) -> pandas.DataFrame:
  return pandas.concat(
    tables[name].assign(checkpoint=stage) for stage, tables in stages.items()
  )


def _figures(
  cell: str, localization: pandas.DataFrame, mass: pandas.DataFrame
) -> list[page.Figure]:
  return [
    page.Figure(
      "attention_phases",
      f"{cell}: attention on each subgoal's objects, in each half of an "
      "episode.",
      functools.partial(_draw_phases, localization),
    ),
    page.Figure(
      "attention_layers",
      f"{cell}: each layer alone, over whole episodes. Dashes are chance.",
      functools.partial(_draw_layers, localization),
    ),
    page.Figure(
      "attention_modalities",
      f"{cell}: which tokens the actions attend to at each layer.",
      functools.partial(_draw_modalities, mass),
    ),
  ]


def _method(settings: Mapping[str, Any]) -> str:
  steps = wording.span(settings["denoising_steps"])
  rule = {
    "area": "of which it covers a tenth, and at least the one it covers most",
    "pixel": "whose one sampled pixel it holds",
  }
  return (
    f"The heatmap is the action queries' attention to the {settings['camera']} "
    f"camera, averaged over layers {wording.span(settings['layers'])}, heads "
    f"{wording.span(settings['heads'])}"
    f"{f' and denoising steps {steps}' if steps else ''}. Each replan is one "
    "sample, and the phases are an episode's halves. An object has the patches "
    f"{rule[settings['patch_rule']]}. Chance is the mean over shuffled "
    "heatmaps. Mass is the share of the heatmap on a region, IoU90 the overlap "
    "of the region with the heatmap's top tenth, and hit how often the "
    "heatmap's peak is in the region."
  )


def _numbers(rows: pandas.DataFrame) -> list[list[str]]:
  rows = rows[(rows["task"] == ALL) & (rows["layer"] == MEAN)]
  keys = ["checkpoint", "phase", "region"]
  headings = [text for metric in TITLES.values() for text in (metric, "chance")]
  groups = rows[rows["region"].isin(_REGIONS)].groupby(keys, sort=False)
  return [[*keys, *headings]] + [
    [*key, *(text for row in group.itertuples() for text in _cells(row))]
    for key, group in groups
  ]


def _cells(row: Any) -> list[str]:
  if math.isnan(row.mean):
    return ["none", "none"]
  return [f"{row.mean:.3f} ({row.std:.3f})", f"{row.chance:.3f}"]


def _findings(run: run_lib.Run, on_objects: pandas.DataFrame) -> list[str]:
  """Gives a finding for each camera and suite, under the first condition."""
  found: list[str] = []
  rows: Any = on_objects.itertuples()
  for row in rows:
    if row.condition != on_objects["condition"].iloc[0]:
      continue
    verdict = "the data cannot tell that from chance"
    if row.excess_low > 0 or row.excess_high < 0:
      verdict = f"that is {'above' if row.excess > 0 else 'below'} chance"
    if not math.isnan(row.excess_low):
      verdict += (
        f" (difference {100 * row.excess:.1f} points, 95% interval "
        f"{100 * row.excess_low:.1f} to {100 * row.excess_high:.1f})"
      )
    episodes = _episode_count(run, row.condition, row.suite)
    if row.episodes < episodes:
      verdict += (
        f". This rests on only {row.episodes} of the {episodes} episodes; run "
        "`vlatrace localize` on the folder to record the others"
      )
    text = (
      f"On {row.suite} under {row.condition}, the task's objects "
      f"get {row.mean:.1%} of the attention to the {row.camera} camera and "
      f"fill {row.chance:.1%} of its patches; {verdict}."
    )
    found.append(page.Finding(text, "attention_by_camera"))
  return found


def _draw_phases(rows: pandas.DataFrame) -> figure_lib.Figure:
  rows = rows[rows["checkpoint"] == rows["checkpoint"].iloc[-1]]
  rows = rows[(rows["layer"] == MEAN) & (rows["task"] != ALL)]
  figure, grid = style.panels(
    2, 2, width=4.2, height=2.1, sharey="row", sharex=True
  )
  shown = {"iou": recording.REGIONS[4:], "mass": _REGIONS[:3]}
  for line, (metric, regions) in zip(grid, shown.items(), strict=True):
    for axes, phase in zip(line, recording.PHASES, strict=False):
      some = rows[(rows["phase"] == phase) & (rows["metric"] == metric)]
      width = 0.8 / len(regions)
      for place, region in enumerate(regions):
        values = some[some["region"] == region]
        look = _filled(recording.REGIONS.index(region))
        x = np.arange(len(values)) + width * (place + 0.5) - 0.4
        axes.bar(x, values["mean"], width, label=region, **look)
        axes.hlines(
          values["chance"],
          x - width / 2,
          x + width / 2,
          color="k",
          label="chance",
        )
      axes.set_xticks(range(len(values)), values["task"])
      axes.set(title=phase, ylabel=TITLES[metric])
  for axes in grid[-1]:
    axes.set_xlabel("task")
  style.legend_below(figure, 6)
  return figure


def _draw_layers(rows: pandas.DataFrame) -> figure_lib.Figure:
  rows = rows[(rows["layer"] != MEAN) & (rows["phase"] == "full")]
  stages = rows.groupby("checkpoint", sort=False)
  figure, grid = style.panels(
    len(stages), 3, width=3.0, height=2.1, sharey="col"
  )
  for line, (name, stage) in zip(grid, stages, strict=True):
    for axes, (metric, title) in zip(line, TITLES.items(), strict=True):
      for number, region in enumerate(_REGIONS):
        some = stage[(stage["metric"] == metric) & (stage["region"] == region)]
        layers, look = some["layer"].astype(int), style.series(number)
        axes.plot(layers, some["mean"], label=region, **look)
        axes.plot(layers, some["chance"], "--", color=look["color"], lw=0.8)
      axes.set(title=name, ylabel=title)
      style.layer_axis(axes)
  style.legend_below(figure, 4)
  return figure


def _draw_modalities(rows: pandas.DataFrame) -> figure_lib.Figure:
  names = {role: name for name, roles in _GROUPS.items() for role in roles}
  stages = rows.assign(keys=rows["keys"].map(names).fillna("other")).groupby(
    "checkpoint", sort=False
  )
  figure, (line,) = style.panels(
    1, len(stages), width=4.2, height=2.6, sharey=True
  )
  for axes, (name, stage) in zip(line, stages, strict=True):
    mass = stage.pivot_table("mass", "layer", "keys", aggfunc="sum")
    below = np.zeros(len(mass))
    for number, group in enumerate([*_GROUPS, "other"]):
      if group in mass:
        look = _filled(number)
        axes.bar(mass.index, mass[group], bottom=below, label=group, **look)
        below = below + mass[group]
    axes.set(title=name, ylabel="attention mass")
    style.layer_axis(axes)
  style.legend_below(figure, 4 * len(stages))
  return figure


def _filled(number: int) -> dict[str, Any]:
  colour = (*style.COLOURS, "0.6")[number]
  return {"color": colour, "hatch": _HATCHES[number], "edgecolor": "w", "lw": 0}
