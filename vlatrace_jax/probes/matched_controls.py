"""Tests each intervention against its matched control, on the same starts."""

from collections.abc import Mapping
from typing import Any

import pandas

from vlatrace_jax import stats
from vlatrace_jax.interventions import matched_control
from vlatrace_jax.report import comparisons
from vlatrace_jax.report import findings
from vlatrace_jax.report import page
from vlatrace_jax.report import run as run_lib
from vlatrace_jax.report import wording

TABLE = "matched_controls"

_READING = (
  "A drop from the baseline does not show that the thing removed mattered: any "
  "change of that size might do the same. A control changes as much, but "
  "something else. These drops are from the control, on the same starts, and "
  "are corrected together."
)


def tables(run: run_lib.Run) -> dict[str, pandas.DataFrame]:
  """Returns `matched_controls.csv`, if a condition has its control."""
  rows = []
  for label, suite in run.cells:
    control = matched_control.PREFIX + label
    if not (pairs := run.pairs(label, suite, against=control)):
      continue
    drop, low, high, p = run.drop(label, suite, against=control)
    controls, own = zip(*pairs, strict=True)
    rows.append(
      {
        "condition": label,
        "suite": suite,
        "pairs": len(pairs),
        "successes": sum(map(run_lib.succeeded, own)),
        "control_successes": sum(map(run_lib.succeeded, controls)),
        "drop": drop,
        "drop_low": low,
        "drop_high": high,
        "p": p,
        "sequential": run.are_pairs_sequential(label, suite, against=control),
      }
    )
  if not rows:
    return {}
  table = pandas.DataFrame(rows)
  table["p_holm"] = stats.holm(table["p"].tolist())
  table["decided"] = table["p_holm"] < stats.ALPHA
  table["sequential"] = table.pop("sequential")  # Last, as in paired.csv.
  return {TABLE: table}


def sections(
  run: run_lib.Run, found: Mapping[str, pandas.DataFrame]
) -> list[page.Section]:
  """Returns the section on controls, if the run has any."""
  controls = run.labels(matched_control.TERM, windowed=False)
  blocks: list[page.Block] = []
  sentences = []
  if TABLE in found:
    rows: list[Any] = list(found[TABLE].itertuples())
    blocks.append(_lay_out(rows))
    sentences += _findings(rows)
  if controls:
    caption = "The controls' own success."
    blocks.append(
      comparisons.rates(run, controls, "control_rates", caption, folded=True)
    )
  sentences += findings.of_decided(run, controls, evidence="control_rates")
  section = page.Section(
    "Matched controls", blocks, sentences, about=_READING, stage=page.BEHAVIOUR
  )
  return [section] if blocks else []


def _lay_out(rows: list[Any]) -> page.Table:
  texts = [["condition", "suite", "successes", "with its control", "drop"]] + [
    [
      row.condition,
      row.suite,
      f"{row.successes} of {row.pairs}",
      f"{row.control_successes} of {row.pairs}",
      wording.drop(row),
    ]
    for row in rows
  ]
  caption = "The drop from the control in points, with its paired interval."
  return page.Table(TABLE, caption, texts)


def _findings(rows: list[Any]) -> list[str]:
  decided = [row for row in rows if row.decided]
  if not decided:
    return [
      f"None of {wording.count(len(rows), 'intervention')} clearly differs "
      "from its control."
    ]
  worse = sum(row.drop > 0 for row in decided)
  return [
    f"Of {len(rows)} compared, {worse} clearly did more harm than the control."
  ] + [
    f"On {row.suite}, {row.condition} does "
    f"{'more' if row.drop > 0 else 'less'} harm than its control: "
    f"{row.successes} of {row.pairs} episodes succeed, against "
    f"{row.control_successes}."
    for row in decided
  ]
