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
from vlatrace_jax.system import host

_STAGE = "Stage 1: representations"
_READING = (
  "Layer l is the output of the l-th block, counted from 0. Bands and brackets "
  "are 95% jackknife intervals over groups of samples. A floor is the 95th "
  f"percentile of {comparing.DRAWS} permutations of whole groups: a value at "
  "or below it is no more than sharing a task explains."
)


def stored(path: pathlib.Path) -> tuple[list[page.Section], list[str]]:
  """Returns the sections and notes of a study's folder, finished or not."""
  manifest = folder.Folder(path).manifest
  texts = dict.fromkeys(["samples", "checkpoint", "first", "second"], str)
  tables = {
    name.removesuffix(".csv"): pandas.read_csv(
      path / name, dtype=texts, keep_default_na=False, na_values=[""]
    )
    for name in manifest["outputs"]
    if name.endswith(".csv") and "/" not in name
  }
  if not tables:
    return [], [f"The CKA study in {path.name} has not finished."]
  return of(tables, manifest), list(manifest["notes"])


def of(
  tables: Mapping[str, pandas.DataFrame], manifest: Mapping[str, Any]
) -> list[page.Section]:
  """Returns the sections that a study's tables have rows for."""
  made = {**manifest["made"], "packages": host.describe(manifest["versions"])}
  about = dataclasses.replace(
    page.facts("cka_made", "Checkpoints", made), folded=True
  )
  sections = [page.Section("Samples", [_READING, sets(tables["sets"]), about])]
  if "cross_modal" in tables:
    table = tables["cross_modal"]
    caption = "CKA between the pooled vision and text states (Figure 2)."
    draw = functools.partial(figures.cross_modal, table)
    shown = values(table[table["plotted"]], ["samples", "checkpoint", "layer"])
    blocks: list[page.Block] = [
      page.Figure("cross_modal", caption, draw),
      page.Table("cross_modal", "The numbers", shown, folded=True),
    ]
    sections.append(page.Section("Vision against text", blocks))
  if "drift" in tables:
    shown = values(tables["drift"], ["samples", "first", "second", "view"])
    blocks = [
      *_for_each_set(
        *(tables, "drift", figures.drift),
        "the mean over layers of CKA between two checkpoints (Figure 3).",
      ),
      page.Table("drift", "The numbers", shown, folded=True),
      *_for_each_set(
        *(tables, "layer_map", figures.layer_map),
        "each layer of one checkpoint against each layer of another.",
      ),
    ]
    sections.append(
      page.Section("Drift between checkpoints", blocks, _most(tables["drift"]))
    )
  if "steps" in tables:
    blocks = _for_each_set(
      *(tables, "steps", figures.steps),
      "the mean over layers of CKA, by training step. 1 is no drift.",
    )
    sections.append(page.Section("Drift during training", blocks))
  return [dataclasses.replace(it, stage=_STAGE) for it in sections]


def _most(drift: pandas.DataFrame) -> list[str]:
  """Names the view that changed most between the last two checkpoints."""
  keys = ["samples", "first", "second"]
  last = drift.merge(drift[keys].tail(1)).dropna(subset="debiased")
  found = []
  for row in last.nsmallest(1, "debiased").itertuples():
    others = last[last["view"] != row.view]
    apart = (others["debiased_low"] > row.debiased_high).all()
    ends = f" (95% interval {row.debiased_low:.2f} to {row.debiased_high:.2f})"
    found.append(
      f"Representations: from {row.first} to {row.second} the {row.view} view "
      f"changes most on {row.samples}, keeping a debiased CKA of "
      f"{row.debiased:.2f}{ends if pandas.notna(row.debiased_low) else ''}"
      + (
        f" against a floor of {row.debiased_floor:.2f}."
        if pandas.notna(row.debiased_floor)
        else "."
      )
      + ("" if apart else " The data cannot tell it from every other view.")
    )
  return found


def sets(table: pandas.DataFrame) -> page.Table:
  """Counts each set's samples, groups and prompts."""
  rows = [["set", "samples", "groups", "distinct prompts"]] + [
    [name, *("unknown" if pandas.isna(it) else str(int(it)) for it in counts)]
    for name, *counts in table.itertuples(index=False)
  ]
  return page.Table("sets", "What every checkpoint was shown.", rows)


def values(table: pandas.DataFrame, keys: Sequence[str]) -> list[list[str]]:
  """Lays out both estimators, with their intervals and floors."""

  def cells(row: Mapping[Any, Any], name: str) -> list[str]:
    value, low, high, floor = (
      "none" if pandas.isna(it) else f"{it:.3f}"
      for it in (row[name + end] for end in ("", "_low", "_high", "_floor"))
    )
    return [value if low == "none" else f"{value} [{low}, {high}]", floor]

  return [[*keys, "CKA", "floor", "debiased", "floor"]] + [
    [
      *(str(row[it]) for it in keys),
      *cells(row, "cka"),
      *cells(row, "debiased"),
    ]
    for row in table.to_dict("records")
  ]


def _for_each_set(
  tables: Mapping[str, pandas.DataFrame], kind: str, draw: Callable, about: str
) -> list[page.Block]:
  return [
    page.Figure(
      f"{kind}_{name}", f"{name}: {about}", functools.partial(draw, rows)
    )
    for name, rows in tables[kind].groupby("samples", sort=False)
  ]
