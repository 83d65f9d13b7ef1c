"""Sets a run's rates beside published ones, and says what differs."""

from collections.abc import Mapping
import functools
import pathlib
from typing import Any, NamedTuple

import pandas

from vlatrace_jax.probes import counterfactuals
from vlatrace_jax.probes.attention import tables as attention_tables
from vlatrace_jax.report import page
from vlatrace_jax.report import provenance
from vlatrace_jax.report import run as run_lib
from vlatrace_jax.storage import store

SAME, DIFFERENT, UNKNOWN = "same", "different", "unknown"

_FILE = pathlib.Path(__file__).with_name("published.csv")
_LIBERO_CF = "LIBERO-CF"
# The checkpoints that LIBERO-CF's README names. VLA-Trace names none.
_LIBERO_CF_CHECKPOINTS = (
  "checkpoints/pi05_libero",
  "libero-spatial-object-goal-10",
)
# Table 5 does not say which model it is of, so it is shown beside every one.
_ANY_FAMILY = "any"
# Its measures, by their columns in `edit_rates`.
_EDIT_MEASURES = {"unedited": "unedited", "old": "old goal", "new": "new goal"}
_EDITS_CAPTION = (
  " Table 5 names neither its model nor the goal that edited episodes were "
  "scored against, so its one figure stands beside both of ours."
)


class _Key(NamedTuple):
  """What a figure is of. Only an edit has a prompt."""

  condition: str
  suite: str
  measure: str
  prompt: str = ""


def sections(
  run: run_lib.Run, found: Mapping[str, pandas.DataFrame]
) -> list[page.Section]:
  """Returns the section, if a paper has figures for this family and suite."""
  ours = _our_figures(run, found)
  families = (run.manifest.settings.get("family"), _ANY_FAMILY)
  figures = [["source", "suite", "condition", "measure", "published", "ours"]]
  setups: dict[tuple[str, str], dict[str, str]] = {}
  for row in _published_figures():
    key = _Key(row.condition, row.suite, row.measure, row.prompt)
    if row.family not in families or key not in ours:
      continue
    digits = 3 if row.source == "Table 3" else 1
    values = [f"{value:.{digits}f}" for value in (row.value, ours[key])]
    figures.append([row.source, row.suite, row.condition, row.measure, *values])
    setup = _compare_setup(run, row, run.cells[row.condition, row.suite])
    # A source has one row for a suite, which differs if any condition does.
    combined = setups.setdefault((row.source, row.suite), setup)
    for aspect in setup:
      if combined[aspect] != setup[aspect]:
        combined[aspect] = DIFFERENT
  if not setups:
    return []
  rows = [["source", "suite", *setup]]
  rows += [[*key, *combined.values()] for key, combined in setups.items()]
  caption = (
    "Rates are percentages. Tables are those of VLA-Trace (Shi et al., 2026), "
    "and LIBERO-CF is by Fang et al. (2026)."
  )
  if any(source == "Table 5" for source, _ in setups):
    caption += _EDITS_CAPTION
  blocks: list[page.Block] = [
    page.Table("published_setup", "Whether our setup is the source's.", rows),
    page.Table("published", caption, figures),
  ]
  return [page.Section("Beside published figures", blocks)]


@functools.cache
def _published_figures() -> list[Any]:
  table = pandas.read_csv(_FILE, skiprows=1).fillna({"prompt": ""})
  return list(table.itertuples())


def _our_figures(
  run: run_lib.Run, found: Mapping[str, pandas.DataFrame]
) -> dict[_Key, float]:
  ours = {
    _Key(label, suite, "success"): 100 * summary.rate
    for (label, suite), summary in run.rates.items()
  }
  if "counterfactual" in found:
    for row in found["counterfactual"].query("task == 'all'").itertuples():
      for name in counterfactuals.MEASURES:
        ours[_Key(row.condition, row.suite, name)] = 100 * getattr(row, name)
  if "edit_rates" in found:
    # The prompt is part of the key: a user's own edit may have the same id.
    for row in found["edit_rates"].itertuples():
      for column, name in _EDIT_MEASURES.items():
        if not pandas.isna(rate := getattr(row, column)):
          ours[_Key(row.condition, row.suite, name, row.edit)] = 100 * rate
  if "localization" in found:
    wanted = {
      "task": attention_tables.ALL,
      "layer": attention_tables.MEAN,
      "camera": run.manifest.attention["camera"],
      "patch_rule": run.manifest.attention["patch_rule"],
    }
    table = found["localization"].merge(pandas.DataFrame([wanted]))
    for row in table.itertuples():
      name = f"{row.metric}, {row.region}, {row.phase}"
      ours[_Key(row.condition, row.suite, name)] = row.mean
  return ours


def _compare_setup(
  run: run_lib.Run, row: Any, entries: list[store.Entry]
) -> dict[str, str]:
  """Says for each aspect whether some episodes ran as a published row's did."""
  suite, settings = run.manifest.suites[row.suite], run.manifest.settings
  numbers = {entry.run for entry in entries}
  commands = [run.manifest.runs[number] for number in numbers]
  addresses = [command["origins"].get("checkpoint", "") for command in commands]
  is_libero_cf = row.source == _LIBERO_CF
  is_served = provenance.is_served(run)  # Its client does not say what it runs.

  checkpoint = UNKNOWN
  if any("-tiny" in address for address in addresses):
    checkpoint = DIFFERENT
  elif is_libero_cf and all(
    address.rstrip("/").removesuffix("/params").endswith(_LIBERO_CF_CHECKPOINTS)
    for address in addresses
  ):
    checkpoint = SAME
  chose_statistics = any(
    command["flags"].get("norm_stats") or command["flags"].get("unnorm_key")
    for command in commands
  )

  # The authors' toolkit leaves out OpenVLA's crop; their own runs may not have.
  images = SAME if is_libero_cf or row.family == "pi05" else UNKNOWN
  if is_libero_cf and not settings.get("center_crop", True):
    images = DIFFERENT

  starts = UNKNOWN if is_served else SAME
  if suite["env_seed"] != (7 if is_libero_cf else 0) or suite["caveats"]:
    starts = DIFFERENT

  by_task = run_lib.group_by_task(entries)
  trials = UNKNOWN
  if not pandas.isna(row.trials):
    counts = set(map(len, by_task.values()))
    trials = SAME if counts == {row.trials} else DIFFERENT

  pooling = SAME if row.measure == "success" and not is_libero_cf else UNKNOWN
  task_count = 1 if row.prompt else suite["task_count"]
  if len(by_task) != task_count or run_lib.without_errors(entries) != entries:
    pooling = DIFFERENT

  return {
    "checkpoint": checkpoint,
    "statistics": UNKNOWN if chose_statistics else checkpoint,
    "images": images,
    "starts": starts,
    # robosuite 1.4 does not run on MuJoCo 4.
    "engine": UNKNOWN if is_served else DIFFERENT,
    "trials": trials,
    "pooling": pooling,
  }
