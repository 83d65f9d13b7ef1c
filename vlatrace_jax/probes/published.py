"""Sets a run's rates beside published ones, and says what differs."""

from collections.abc import Mapping
import functools
import pathlib
from typing import Any

import pandas

from vlatrace_jax.probes import counterfactuals
from vlatrace_jax.probes.attention import tables as attention_tables
from vlatrace_jax.report import page
from vlatrace_jax.report import provenance
from vlatrace_jax.report import run as run_lib
from vlatrace_jax.storage import store

SAME, DIFFERENT, UNKNOWN = "same", "different", "unknown"

_FILE = pathlib.Path(__file__).with_name("published.csv")
_CF = "LIBERO-CF"
# The checkpoints that LIBERO-CF's README names. VLA-Trace names none.
_OF_CF = ("checkpoints/pi05_libero", "libero-spatial-object-goal-10")


def sections(
  run: run_lib.Run, found: Mapping[str, pandas.DataFrame]
) -> list[page.Section]:
  """Returns the section, if a paper has figures for this family and suite."""
  ours = _ours(run, found)
  figures = [["source", "suite", "condition", "measure", "published", "ours"]]
  setups: dict[tuple[str, str], dict[str, str]] = {}
  for row in _figures():
    key = (row.condition, row.suite, row.measure)
    if row.family == run.manifest.settings.get("family") and key in ours:
      digits = 3 if row.source == "Table 3" else 1
      values = (f"{it:.{digits}f}" for it in (row.value, ours[key]))
      figures.append(
        [row.source, row.suite, row.condition, row.measure, *values]
      )
      setup = _setup(run, row, run.cells[key[:2]])
      for name, it in setups.setdefault((row.source, row.suite), setup).items():
        if it != setup[name]:
          setups[row.source, row.suite][name] = DIFFERENT
  if not setups:
    return []
  rows = [["source", "suite", *setup]]
  rows += [[*key, *it.values()] for key, it in setups.items()]
  blocks: list[page.Block] = [
    page.Table("published_setup", "Whether our setup is the source's.", rows),
    page.Table(
      "published",
      "Rates are percentages. Tables are those of VLA-Trace (Shi et al., "
      "2026), and LIBERO-CF is by Fang et al. (2026).",
      figures,
    ),
  ]
  return [page.Section("Beside published figures", blocks)]


@functools.cache
def _figures() -> list[Any]:
  return list(pandas.read_csv(_FILE, skiprows=1).itertuples())


def _ours(
  run: run_lib.Run, found: Mapping[str, pandas.DataFrame]
) -> dict[tuple[str, str, str], float]:
  ours = {(*cell, "success"): 100 * it.rate for cell, it in run.rates.items()}
  if "counterfactual" in found:
    for row in found["counterfactual"].query("task == 'all'").itertuples():
      for name in counterfactuals.MEASURES:
        ours[row.condition, row.suite, name] = 100 * getattr(row, name)
  if "localization" in found:
    wanted = {
      "task": attention_tables.ALL,
      "layer": attention_tables.MEAN,
      **{it: run.manifest.attention[it] for it in ("camera", "patch_rule")},
    }
    table = found["localization"].merge(pandas.DataFrame([wanted]))
    for row in table.itertuples():
      name = f"{row.metric}, {row.region}, {row.phase}"
      ours[row.condition, row.suite, name] = row.mean
  return ours


def _setup(
  run: run_lib.Run, row: Any, entries: list[store.Entry]
) -> dict[str, str]:
  suite, settings = run.manifest.suites[row.suite], run.manifest.settings
  made = [run.manifest.runs[number] for number in {it.run for it in entries}]
  cf = row.source == _CF
  released = all(
    it["origins"].get("checkpoint", "").rstrip("/").endswith(_OF_CF)
    for it in made
  )
  checkpoint = SAME if cf and released else UNKNOWN
  if any("-tiny" in it["origins"].get("checkpoint", "") for it in made):
    checkpoint = DIFFERENT
  overridden = any(
    it["flags"].get(flag)
    for it in made
    for flag in ("norm_stats", "unnorm_key")
  )
  # The authors' toolkit leaves out OpenVLA's crop; their own runs may not have.
  images = SAME if cf or row.family == "pi05" else UNKNOWN
  if cf and not settings.get("center_crop", True):
    images = DIFFERENT
  trials = {len(it) for it in run_lib.group_by_task(entries).values()}
  whole = len({it.task for it in entries}) == suite["task_count"]
  pooling = UNKNOWN if cf or row.measure != "success" else SAME
  usual = suite["env_seed"] == (7 if cf else 0) and not suite["caveats"]
  served = provenance.is_served(run)  # Its client does not say what it runs.
  return {
    "checkpoint": checkpoint,
    "statistics": UNKNOWN if overridden else checkpoint,
    "images": images,
    "starts": (UNKNOWN if served else SAME) if usual else DIFFERENT,
    # robosuite 1.4 does not run on MuJoCo 4.
    "engine": UNKNOWN if served else DIFFERENT,
    "trials": (
      UNKNOWN
      if pandas.isna(row.trials)
      else (SAME if trials == {row.trials} else DIFFERENT)
    ),
    "pooling": (
      pooling
      if whole and run_lib.without_errors(entries) == entries
      else DIFFERENT
    ),
  }
