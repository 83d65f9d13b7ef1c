"""A CKA study's part of a report, made from its tables alone."""

from collections.abc import Callable, Mapping, Sequence
import dataclasses
import functools
import pathlib
from typing import Any

import pandas

from vlatrace_jax.probes.representations import comparing
from vlatrace_jax.probes.representations import figures
from vlatrace_jax.probes.representations import folder
from vlatrace_jax.report import page
from vlatrace_jax.storage import result_tables
from vlatrace_jax.system import host

_CKA = (
  "CKA scores how alike two networks' hidden states are on the same inputs, "
  "from 0 to 1, and its debiased form corrects for having few inputs. A view "
  "is the image tokens, the text tokens or both (joint). A floor is what "
  "sharing a task alone would score."
)
_READING = (
  "Layer l is the output of the l-th block, counted from 0. Bands and brackets "
  "are 95% jackknife intervals over groups of samples. A floor is the 95th "
  f"percentile of {comparing.DRAWS} permutations of whole groups: a value at "
  "or below it is no more than sharing a task explains. Random weights can "
  "score far above it, and --controls adds an untrained network as a baseline."
)


def stored(path: pathlib.Path) -> page.Content:
  """Returns the report on a study's folder, finished or not."""
  manifest = folder.Folder(path).manifest
  tables = {
    name.removesuffix(".csv"): result_tables.read(
      path / name,
      columns=["samples"],
      text_columns=["samples", "checkpoint", "first", "second"],
      rows=manifest.get("rows", {}).get(name),
    )
    for name in manifest["outputs"]
    if name.endswith(".csv") and "/" not in name
  }
  if not tables:
    return page.Content([], [f"The CKA study in {path.name} has not finished."])
  return content(tables, manifest)


def content(
  tables: Mapping[str, pandas.DataFrame], manifest: Mapping[str, Any]
) -> page.Content:
  """Returns the sections that a study's tables have rows for."""
  made = {**manifest["made"], "packages": host.describe(manifest["versions"])}
  about = dataclasses.replace(
    page.facts("cka_made", "The checkpoints.", made), folded=True
  )
  sections = [
    page.Section(
      "Samples for CKA", [_CKA, _READING, sets(tables["sets"]), about]
    )
  ]
  if "cross_modal" in tables:
    sections.append(_cross_modal_section(tables["cross_modal"]))
  if "drift" in tables:
    sections.append(_drift_section(tables["drift"], tables["layer_map"]))
  if "steps" in tables:
    blocks = _figure_for_each_set(
      tables["steps"],
      name="steps",
      draw=figures.steps,
      caption="the mean over layers of CKA, by training step. 1 is no drift.",
    )
    sections.append(page.Section("Drift during training", blocks))
  return page.Content(
    [
      dataclasses.replace(section, stage=page.REPRESENTATIONS)
      for section in sections
    ],
    notes=list(manifest["notes"]),
  )


def _cross_modal_section(table: pandas.DataFrame) -> page.Section:
  caption = (
    "How alike the image tokens and the text tokens are at each layer, by CKA."
  )
  draw = functools.partial(figures.cross_modal, table)
  rows = values(table[table["plotted"]], ["samples", "checkpoint", "layer"])
  return page.Section(
    "Vision against text",
    [
      page.Figure("cross_modal", caption, draw),
      page.Table("cross_modal", "The same values.", rows, folded=True),
    ],
  )


def _drift_section(
  drift: pandas.DataFrame, layer_map: pandas.DataFrame
) -> page.Section:
  rows = values(drift, ["samples", "first", "second", "view"])
  blocks = [
    *_figure_for_each_set(
      drift,
      name="drift",
      draw=figures.drift,
      caption="the mean over layers of CKA between two checkpoints.",
    ),
    page.Table("drift", "The same values.", rows, folded=True),
    *_figure_for_each_set(
      layer_map,
      name="layer_map",
      draw=figures.layer_map,
      caption="each layer of one checkpoint against each layer of another.",
    ),
  ]
  return page.Section(
    "Drift between checkpoints", blocks, _drift_finding(drift), about=_CKA
  )


def _drift_finding(drift: pandas.DataFrame) -> list[str]:
  """Names the view that changed most between the last two checkpoints."""
  keys = ["samples", "first", "second"]
  last_pair = drift.merge(drift[keys].tail(1)).dropna(subset="debiased")
  if last_pair.empty:
    return []
  row = next(last_pair.nsmallest(1, "debiased").itertuples())
  text = (
    f"Representations: from {row.first} to {row.second}, on the samples of "
    f"{row.samples}, the {row.view} view changed most, to a debiased CKA of "
    f"{row.debiased:.2f}"
  )
  if pandas.notna(row.debiased_low):
    text += f" (95% interval {row.debiased_low:.2f} to {row.debiased_high:.2f})"
  if pandas.notna(row.debiased_floor):
    text += f" against a floor of {row.debiased_floor:.2f}"
  others = last_pair[last_pair["view"] != row.view]
  is_apart = others["debiased_low"] > row.debiased_high
  if close := others["view"][~is_apart].tolist():
    text += (
      f". It did not change clearly more than the {' or the '.join(close)} view"
    )
  untrained = drift[
    (drift["first"] == folder.UNTRAINED)
    & (drift["second"] == row.second)
    & (drift["samples"] == row.samples)
    & (drift["view"] == row.view)
  ]["debiased"].dropna()
  if len(untrained) and row.first != folder.UNTRAINED:
    text += f". An untrained network scores {untrained.iloc[0]:.2f} there"
  return [f"{text}."]


def sets(table: pandas.DataFrame) -> page.Table:
  """Counts each set's samples, groups and prompts."""
  rows = [["set", "samples", "groups", "distinct prompts"]] + [
    [
      name,
      *(
        "unknown" if pandas.isna(count) else str(int(count)) for count in counts
      ),
    ]
    for name, *counts in table.itertuples(index=False)
  ]
  return page.Table("sets", "What every checkpoint was shown.", rows)


def values(table: pandas.DataFrame, keys: Sequence[str]) -> list[list[str]]:
  """Lays out both estimators, with their intervals and floors."""

  def cells(row: Mapping[Any, Any], name: str) -> list[str]:
    numbers = [row[name + suffix] for suffix in ("", "_low", "_high", "_floor")]
    value, low, high, floor = (
      "none" if pandas.isna(number) else f"{number:.3f}" for number in numbers
    )
    return [value if low == "none" else f"{value} [{low}, {high}]", floor]

  return [[*keys, "CKA", "floor", "debiased", "floor"]] + [
    [
      *(str(row[key]) for key in keys),
      *cells(row, "cka"),
      *cells(row, "debiased"),
    ]
    for row in table.to_dict("records")
  ]


def _figure_for_each_set(
  table: pandas.DataFrame, *, name: str, draw: Callable, caption: str
) -> list[page.Block]:
  return [
    page.Figure(
      f"{name}_{sample_set}",
      f"{sample_set}: {caption}",
      functools.partial(draw, rows),
    )
    for sample_set, rows in table.groupby("samples", sort=False)
  ]
