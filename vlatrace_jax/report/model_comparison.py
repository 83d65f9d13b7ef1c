"""Tests runs of different checkpoints against each other."""

from collections.abc import Iterator, Mapping, Sequence
import itertools
import math
from typing import Any, NamedTuple

import pandas

from vlatrace_jax import differences
from vlatrace_jax import sequential
from vlatrace_jax import stats
from vlatrace_jax.interventions import phrases
from vlatrace_jax.report import outcomes
from vlatrace_jax.report import page
from vlatrace_jax.report import run as run_lib
from vlatrace_jax.report import wording
from vlatrace_jax.storage import store

RATES, COSTS = TABLE_NAMES = ("comparison", "cost_comparison")

_KEYS = "first second condition suite pairs difference ci_low ci_high p p_holm"
_COLUMNS = {
  RATES: f"{_KEYS} decided test first_successes first_episodes "
  "second_successes second_episodes",
  COSTS: f"{_KEYS} decided test first_drop second_drop",
}
_ABOUT = (
  "Runs are compared start by start (paired) where their starts are the same, "
  "and as separate samples (unpaired) where they are not. A difference is "
  "clear if it is unlikely to be chance, after correcting for all of them."
)
_METHOD = (
  "Paired rates have McNemar's exact test and Tango's interval, and unpaired "
  "ones Fisher's exact test and Newcombe's interval. If a run stopped early, "
  "the paired test is by betting. Costs have Student's t test. Each table has "
  "Holm's correction of its own."
)


class Comparison(NamedTuple):
  """The tables of `TABLE_NAMES`, and what could not be compared."""

  tables: dict[str, pandas.DataFrame]
  notes: list[str]


class _Side(NamedTuple):
  name: str
  run: run_lib.Run


def compare(runs: Mapping[str, run_lib.Run]) -> Comparison:
  """Tests every run against each later one, in every cell that both have."""
  rows: dict[str, list[dict[str, Any]]] = {RATES: [], COSTS: []}
  notes: list[str] = []
  for first, second in itertools.combinations(
    map(_Side._make, runs.items()), 2
  ):
    for label, suite in _shared_cells(first, second, notes):
      keys = {
        "first": first.name,
        "second": second.name,
        "condition": label,
        "suite": suite,
      }
      if row := _rates(first.run, second.run, label, suite, notes):
        rows[RATES].append(keys | row)
        if row := _costs(first.run, second.run, label, suite, notes):
          rows[COSTS].append(keys | row)
  tables = {}
  for name, columns in _COLUMNS.items():
    tables[name] = table = pandas.DataFrame(rows[name], columns=columns.split())
    table["p_holm"] = stats.holm(table["p"].tolist())
    table["decided"] = table["p_holm"] < stats.ALPHA
  return Comparison(tables, list(dict.fromkeys(notes)))


def _shared_cells(
  first: _Side, second: _Side, notes: list[str]
) -> Iterator[tuple[str, str]]:
  """Yields the cells that mean the same in both, and notes the others."""
  both = f"{first.name} and {second.name}"
  manifests = (first.run.manifest, second.run.manifest)
  cells = [cell for cell in first.run.cells if cell in second.run.cells]
  if not cells:
    notes.append(f"{both} have finished no condition in the same suite.")
  for label, suite in cells:
    ours, theirs = (manifest.suites[suite] for manifest in manifests)
    edits = [
      manifest.edits.get(manifest.conditions[label], {}).get(suite)
      for manifest in manifests
    ]
    if ours.get("task_names") != theirs.get("task_names"):
      notes.append(f"{suite} is left out: it has other tasks in {both}.")
    elif edits[0] != edits[1]:
      notes.append(f"{label} is left out: it is another edit in {both}.")
    else:
      yield label, suite
    if ours.get("max_steps") != theirs.get("max_steps"):
      notes.append(
        f"On {suite}, {both} had limits of {ours.get('max_steps')} and "
        f"{theirs.get('max_steps')} steps, which alone can make them differ."
      )


def _matched(
  first: Sequence[store.Entry], second: Sequence[store.Entry]
) -> tuple[list[store.Entry], list[store.Entry], bool]:
  """Returns the episodes to compare, and whether they are in pairs."""
  by_start = {(entry.task, entry.trial): entry for entry in second}
  ours = [entry for entry in first if (entry.task, entry.trial) in by_start]
  theirs = [by_start[entry.task, entry.trial] for entry in ours]
  pairs = list(zip(ours, theirs, strict=True))
  # A client may not say how it starts a trial.
  if pairs and all(
    one.start and one.start == other.start for one, other in pairs
  ):
    return ours, theirs, True
  tasks = {entry.task for entry in first} & {entry.task for entry in second}
  ours, theirs = (
    [entry for entry in entries if entry.task in tasks]
    for entries in (first, second)
  )
  return ours, theirs, False


def _rates(
  first: run_lib.Run,
  second: run_lib.Run,
  label: str,
  suite: str,
  notes: list[str],
) -> dict[str, Any]:
  ours, theirs, is_paired = _matched(
    *(
      run_lib.without_errors(run.cells[label, suite]) for run in (first, second)
    )
  )
  is_sequential = any(
    run.is_sequential(label, suite) for run in (first, second)
  )
  if not ours:
    notes.append(
      f"{label} on {suite} is left out where two runs share no task."
    )
    return {}
  if is_sequential and not is_paired:
    notes.append(
      "Runs that stopped early are compared only on the same starts. Give them "
      "the same seeds, or run them without --stop_early."
    )
    return {}
  successes = [sum(map(run_lib.succeeded, one)) for one in (ours, theirs)]
  if is_paired:
    # With the second run as the reference, a drop is second less first.
    counts = run_lib.count_changes(list(zip(theirs, ours, strict=True)))
    test = sequential.paired if is_sequential else stats.paired
    result: Sequence[float] = test(counts.lost, counts.gained, counts.pairs)
  else:
    result = differences.of_rates(
      successes[0], len(ours), successes[1], len(theirs)
    )
  return {
    **_result_columns(result, len(ours), is_paired),
    "first_successes": successes[0],
    "first_episodes": len(ours),
    "second_successes": successes[1],
    "second_episodes": len(theirs),
  }


def _costs(
  first: run_lib.Run,
  second: run_lib.Run,
  label: str,
  suite: str,
  notes: list[str],
) -> dict[str, Any]:
  """Tests whether a condition costs one run more than the other."""
  runs = (first, second)
  if not all((label, suite) in run.drops for run in runs):
    return {}
  if any(run.are_pairs_sequential(label, suite) for run in runs):
    notes.append(
      "The costs of conditions that could stop early are not compared. Run "
      "them without --stop_early."
    )
    return {}
  losses_by_run = [
    {
      after.key: run_lib.succeeded(before) - run_lib.succeeded(after)
      for before, after in run.pairs(label, suite)
    }
    for run in runs
  ]
  *entries_by_run, is_paired = _matched(
    *([after for _, after in run.pairs(label, suite)] for run in runs)
  )
  ours, theirs = (
    [losses[entry.key] for entry in entries]
    for losses, entries in zip(losses_by_run, entries_by_run, strict=True)
  )
  if min(len(ours), len(theirs)) < 2:
    return {}
  result = differences.of_drops(ours, theirs, is_paired=is_paired)
  return {
    **_result_columns(result, len(ours), is_paired),
    "first_drop": sum(ours) / len(ours),
    "second_drop": sum(theirs) / len(theirs),
  }


def _result_columns(
  result: Sequence[float], episodes: int, is_paired: bool
) -> dict[str, Any]:
  return {
    **dict(zip(("difference", "ci_low", "ci_high", "p"), result, strict=True)),
    "pairs": episodes if is_paired else 0,
    "test": "paired" if is_paired else "unpaired",
  }


def sections(
  runs: Mapping[str, run_lib.Run], comparison: Comparison
) -> list[page.Section]:
  """Returns the report on `compare`'s tables."""
  rates: list[Any] = list(comparison.tables[RATES].itertuples())
  costs: list[Any] = list(comparison.tables[COSTS].itertuples())
  found = []
  if rates:
    headings = ("first's successes", "second's successes")
    rows = [
      (
        f"{row.first_successes}/{row.first_episodes}",
        f"{row.second_successes}/{row.second_episodes}",
      )
      for row in rates
    ]
    caption = "The second run's success less the first's, in points."
    blocks: list[page.Block] = [
      *_baseline_figures(runs),
      _lay_out(RATES, caption, rates, headings, rows),
      _METHOD,
    ]
    sentences = [
      page.Finding(_rate_finding(row), RATES)
      for row in rates
      if row.decided or row.condition == run_lib.BASELINE
    ]
    others = [row for row in rates if row.condition != run_lib.BASELINE]
    sentences += _rest(others, "Success does not clearly differ", RATES)
    found.append(
      page.Section("Do the models differ?", blocks, sentences, _ABOUT)
    )
  if costs:
    rows = [
      (f"{100 * row.first_drop:.1f}", f"{100 * row.second_drop:.1f}")
      for row in costs
    ]
    caption = (
      "The drop from the second run's baseline less the first's, in points."
    )
    table = _lay_out(
      COSTS, caption, costs, ("first's drop", "second's drop"), rows
    )
    sentences = [
      page.Finding(_cost_finding(row)) for row in costs if row.decided
    ]
    sentences += _rest(costs, "The cost does not clearly differ", COSTS)
    about = (
      "A condition's cost is its drop from that run's own baseline. A model "
      "that succeeds less has less to lose."
    )
    title = "Does an intervention cost one model more?"
    found.append(page.Section(title, [table], sentences, about))
  return found


def _baseline_figures(runs: Mapping[str, run_lib.Run]) -> list[page.Figure]:
  bars: dict[str, list[outcomes.Bar]] = {}
  for name, run in runs.items():
    for (label, suite), row in run.rates.items():
      if label == run_lib.BASELINE:
        entries = run_lib.without_errors(run.cells[label, suite])
        bar = outcomes.Bar(name, entries, (row.ci_low, row.ci_high))
        bars.setdefault(suite, []).append(bar)
  caption = (
    "How each run's baseline episodes ended. Intervals may overlap although "
    "the runs clearly differ, so go by the table."
  )
  return outcomes.figures("baselines", caption, bars)


def _lay_out(
  name: str,
  caption: str,
  rows: Sequence[Any],
  headings: Sequence[str],
  own_cells: Sequence[Sequence[str]],
) -> page.Table:
  keys = ("first", "second", "condition", "suite")
  texts = [[*keys, *headings, "difference", "test", "p", "corrected p"]]
  for row, cells in zip(rows, own_cells, strict=True):
    verdict = "" if row.decided else ", undecided"
    texts.append(
      [
        *(getattr(row, key) for key in keys),
        *cells,
        f"{100 * row.difference:.1f} [{100 * row.ci_low:.1f}, "
        f"{100 * row.ci_high:.1f}]{verdict}",
        row.test,
        f"{row.p:.2g}",
        f"{row.p_holm:.2g}",
      ]
    )
  return page.Table(name, caption, texts)


def _where(row: Any) -> str:
  if row.condition == run_lib.BASELINE:
    return f"On {row.suite}"
  phrase = phrases.of(row.condition)
  under = f"{phrase} ({row.condition})" if phrase else f"under {row.condition}"
  return f"On {row.suite}, {under}"


def _evidence(row: Any) -> str:
  test = f"paired on {row.pairs} starts" if row.pairs else "unpaired"
  corrected = f", corrected {row.p_holm:.2g}" if row.p_holm != row.p else ""
  return (
    f"{100 * row.difference:+z.0f} points, 95% interval "
    f"{100 * row.ci_low:z.0f} to {100 * row.ci_high:z.0f}; {test}, p = "
    f"{row.p:.2g}{corrected}"
  )


def _rate_finding(row: Any) -> str:
  verdict = "is not clearly better or worse than"
  if row.decided:
    verdict = f"succeeds {'more' if row.difference > 0 else 'less'} often than"
  return (
    f"{_where(row)}, {row.second} {verdict} {row.first}: "
    f"{row.second_successes} of {row.second_episodes} against "
    f"{row.first_successes} of {row.first_episodes} ({_evidence(row)})."
  )


def _cost_finding(row: Any) -> str:
  return (
    f"{_where(row)}, {row.second} loses "
    f"{'more' if row.difference > 0 else 'less'} than {row.first}: "
    f"{100 * row.second_drop:z.0f} points against {100 * row.first_drop:z.0f} "
    f"({_evidence(row)})."
  )


def _rest(rows: Sequence[Any], subject: str, table: str) -> list[page.Finding]:
  undecided = [row for row in rows if not row.decided]
  if not undecided:
    return []
  bound = max(max(-row.ci_low, row.ci_high) for row in undecided)
  text = (
    f"{subject} in {len(undecided)} of "
    f"{wording.count(len(rows), 'comparison')} under an intervention. Those "
    f"leave room for up to {math.ceil(100 * bound)} points."
  )
  return [page.Finding(text, table)]
