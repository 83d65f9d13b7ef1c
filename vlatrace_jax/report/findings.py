"""Says in plain words what conditions did. No decided effect is left out."""

import collections
from collections.abc import Collection, Iterable, Mapping, Sequence
import functools
import math
from typing import Any

from scipy import stats as scipy_stats

from vlatrace_jax import failures
from vlatrace_jax import stats
from vlatrace_jax.interventions import labels as labels_lib
from vlatrace_jax.interventions import notation
from vlatrace_jax.interventions import phrases
from vlatrace_jax.report import page
from vlatrace_jax.report import run as run_lib
from vlatrace_jax.report import wording
from vlatrace_jax.storage import store

Run = run_lib.Run
# A row of paired.csv.
Row = Any

# An interval within this of zero is worth a bound. A wider one says little.
_SMALL_EFFECT = 0.15
# Tasks are said to disagree only if their rates lie this far apart.
_TASK_SPREAD = 0.3
_MOST_NAMED = 6


def of_decided(
  run: Run, labels: Collection[str], evidence: str = ""
) -> list[page.Finding]:
  """Names each decided effect, the largest first."""
  rows = run.drops_of(labels)
  by_phrase = collections.defaultdict(list)
  for row in sorted(rows, key=lambda row: -abs(row.drop)):
    if row.decided:
      phrase = phrases.of(row.condition) or row.condition
      by_phrase[phrase, row.suite, row.drop > 0].append(row)
  names_suites = len({row.suite for row in rows}) > 1
  return [
    page.Finding(_effect(run, alike, names_suites), evidence, _cells(alike))
    for alike in by_phrase.values()
  ]


def of_conditions(
  run: Run, labels: Collection[str], evidence: str = ""
) -> list[page.Finding]:
  """Does what `of_decided` does, and then bounds the other effects."""
  found, rows = of_decided(run, labels, evidence), run.drops_of(labels)
  undecided = [row for row in rows if not row.decided]
  at_floor = [row for row in undecided if _is_at_floor(run, row)]
  undecided = [row for row in undecided if row not in at_floor]
  small = [row for row in undecided if _bound(row) <= _SMALL_EFFECT]
  cheap = [row for row in undecided if row.negligible and row not in small]
  others = [row for row in undecided if row not in small + cheap]
  if small:
    points = _points_up(max(map(_bound, small)))
    text = f"No effect larger than {points} points: {_named(small, rows)}."
    found.append(page.Finding(text, evidence, _cells(small)))
  if cheap:
    points = _points_up(max(row.drop_high for row in cheap))
    text = f"No drop larger than {points} points: {_named(cheap, rows)}."
    found.append(page.Finding(text, evidence, _cells(cheap)))
  if others:
    points = _points_up(max(map(_bound, others)))
    text = (
      f"With these episodes, the data cannot decide between no effect and one "
      f"of up to {points} points: {_named(others, rows)}."
    )
    worst = max(others, key=lambda row: row.drop)
    if worst.drop > _SMALL_EFFECT:
      before, after = _successes(run, worst)
      text += (
        f" The largest drop seen is from {before} to {after} of {worst.pairs}, "
        f"under {worst.condition}."
      )
    found.append(page.Finding(text, evidence, _cells(others)))
  if at_floor:
    text = f"{wording.capitalized(_floor(at_floor))}: {_named(at_floor, rows)}."
    found.append(page.Finding(text, evidence, _cells(at_floor)))
  return found


def of_layers(run: Run, labels: Collection[str]) -> list[page.Finding]:
  """Names the windows that matter, for each condition and suite."""
  curves: dict[tuple[str, str], dict[int, dict[int, Row]]] = {}
  for row in run.drops_of(labels):
    if point := labels_lib.curve_point(row.condition):
      by_width = curves.setdefault((point.series, row.suite), {})
      by_width.setdefault(point.width, {})[point.center] = row
  names_suites = len({suite for _, suite in curves}) > 1
  with_effect: list[tuple[float, page.Finding]] = []
  without: list[tuple[float, page.Finding]] = []
  for (series, suite), by_width in curves.items():
    rows = [row for curve in by_width.values() for row in curve.values()]
    subject = _subject(series, [series], suite if names_suites else "")
    is_decided = any(row.decided for row in rows)
    if is_decided:
      telling = [width for width in by_width if _strong(by_width[width])]
      sentences = [
        sentence
        for width in sorted(by_width)
        for sentence in _windows(
          by_width[width], width, ranks=width == min(telling, default=0)
        )
      ]
      text = f"{subject}: {wording.uncapitalized(' '.join(sentences))}"
    else:
      text = f"{subject}: {_no_window(run, rows)}"
    finding = page.Finding(text, f"layers_{suite}", _cells(rows))
    strength = max(abs(row.drop) for row in rows)
    (with_effect if is_decided else without).append((-strength, finding))
  if len(without) > _MOST_NAMED:  # As in a sweep over heads.
    cells = [cell for _, finding in without for cell in finding.cells]
    curves_meant = f"{len(without)} {'other ' if with_effect else ''}curves"
    rows = [run.drops[cell] for cell in cells]
    text = f"In {curves_meant}, {_no_window(run, rows)}"
    without = [(0, page.Finding(text, cells=cells))]
  return [finding for _, finding in sorted(with_effect) + without]


def layers_that_matter(run: Run, label: str, suite: str) -> str:
  """Returns the layers, such as `2 to 5`, of the narrowest telling windows."""
  by_width: dict[int, dict[int, Row]] = collections.defaultdict(dict)
  for (other, own_suite), row in run.drops.items():
    point = labels_lib.curve_point(other)
    if point and (point.series, own_suite) == (label, suite):
      by_width[point.width][point.center] = row
  for width in sorted(by_width):
    if len(by_width[width]) > 1 and (strong := _strong(by_width[width])):
      return wording.span(strong)
  return ""


def of_one_cell(run: Run, label: str, suite: str) -> str:
  """Gives one condition's result, decided or not."""
  if (row := run.drops.get((label, suite))) is None:
    rate = run.rates[label, suite]
    return f"On {suite}, {rate.successes} of {rate.episodes} episodes succeed."
  before, after = _successes(run, row)
  return (
    f"{wording.capitalized(phrases.of(label) or f'under {label}')}, {after} of "
    f"{row.pairs} episodes of {suite} succeed, against {before} in the "
    f"baseline. The drop in points is {wording.drop(row)}. Starts that "
    f"succeeded only in the baseline: {row.lost}. Only here: {row.gained}."
  )


def how_it_fails(entries: Iterable[store.Entry]) -> str:
  """Names the commonest kinds of failure, or returns nothing if unknown."""
  counts = collections.Counter(entry.failure_kind for entry in entries)
  del counts[""]
  total, named, parts = counts.total(), 0, []
  if set(counts) <= {failures.UNKNOWN}:
    return ""
  if len(counts) == 1:
    (kind,) = counts
    where = "its one failure" if total == 1 else f"all {total} failures"
    return f"In {where}, it {failures.KINDS[kind]}."
  least_named = 0
  for kind, count in counts.most_common():
    if 2 * named > total and count < least_named:
      break
    parts.append(f"{failures.KINDS[kind]} in {count}")
    named, least_named = named + count, count
  return f"Of {total} failures, it {wording.listed(parts)}."


def how_tasks_differ(
  run: Run, suite: str, outcomes_by_task: Mapping[int, Sequence[bool]]
) -> str:
  """Names the worst and the best task, if tasks clearly disagree."""
  counts = {
    task: (sum(outcomes), len(outcomes))
    for task, outcomes in outcomes_by_task.items()
    if outcomes
  }
  rates = {task: won / total for task, (won, total) in counts.items()}
  if not rates or max(rates.values()) - min(rates.values()) < _TASK_SPREAD:
    return ""
  table = [(won, total - won) for won, total in counts.values()]
  if scipy_stats.chi2_contingency(table).pvalue >= stats.ALPHA:
    return ""
  worst, best = (
    "{} of {} on {}".format(*counts[task], run.task_title(suite, task))
    for task in (
      min(rates, key=rates.__getitem__),
      max(rates, key=rates.__getitem__),
    )
  )
  return f"from {worst} to {best}"


def _effect(run: Run, rows: Sequence[Row], names_suite: bool) -> str:
  """Words the decided effects that share a phrase, a suite and a direction."""
  first, labels = rows[0], [row.condition for row in rows]
  subject = _subject(
    first.condition, labels, first.suite if names_suite else ""
  )
  verb = "falls" if first.drop > 0 else "rises"
  changes = [
    "from {} to {} of {}".format(*_successes(run, row), row.pairs)
    for row in rows
  ]
  if len(set(changes)) == 1:
    changes = changes[:1]
  elif len({(_successes(run, row)[0], row.pairs) for row in rows}) == 1:
    afters = [str(_successes(run, row)[1]) for row in rows]
    usual = _successes(run, first)[0]
    changes = [f"from {usual} to {wording.listed(afters)} of {first.pairs}"]
  sentences = [f"{subject}, success {verb} {wording.listed(changes)}."]
  if first.drop < 0:
    return sentences[0]
  if layers := layers_that_matter(run, first.condition, first.suite):
    sentences.append(wording.capitalized(f"{_layers_matter(layers)} most."))
  # Labels with one digest share their episodes, which must count once.
  pairs = {
    after.key: (before, after)
    for row in rows
    for before, after in run.pairs(row.condition, row.suite)
  }.values()
  sentences.append(how_it_fails(after for _, after in pairs))
  kept_by_task = collections.defaultdict(list)
  for before, after in run.pairs(first.condition, first.suite):
    if run_lib.succeeded(before):
      kept_by_task[after.task].append(run_lib.succeeded(after))
  if spread := how_tasks_differ(run, first.suite, kept_by_task):
    subject = first.condition if len(rows) > 1 else "it"
    sentences.append(
      f"Tasks disagree: of the baseline's successes, {subject} keeps {spread}."
    )
  return " ".join(filter(None, sentences))


def _windows(curve: Mapping[int, Row], width: int, *, ranks: bool) -> list[str]:
  """Words a layer curve's decided points. If it `ranks`, the largest lead."""
  window = "one layer" if width == 1 else f"a window of {width} layers"
  strong = _strong(curve) if ranks else set()
  losses = {at for at, row in curve.items() if row.decided and row.drop > 0}
  gains = {at for at, row in curve.items() if row.decided and row.drop < 0}

  def points(centers: Iterable[int]) -> str:
    sizes = sorted(round(100 * abs(curve[center].drop)) for center in centers)
    ends = dict.fromkeys((sizes[0], sizes[-1]))
    return f"{' to '.join(map(str, ends))} points"

  where = functools.partial(notation.in_words, "layer")

  sentences = []
  if strong:
    most = " most" if len(strong) < len(curve) else ""
    lead = wording.capitalized(_layers_matter(wording.span(strong)))
    sentences.append(f"{lead}{most}. There, {window} costs {points(strong)}.")
  if weak := losses - strong:
    sentences.append(f"At {where(weak)}, {window} costs {points(weak)}.")
  if gains:
    sentences.append(
      f"At {where(gains)}, {window} raises success by {points(gains)}."
    )
  if not sentences:
    sentences.append(
      f"No window of {wording.count(width, 'layer')} has a clear effect."
    )
  return sentences


def _is_at_floor(run: Run, row: Row) -> bool:
  """Returns whether a small drop would say nothing of the condition."""
  before, _ = _successes(run, row)
  return before <= _SMALL_EFFECT * row.pairs


def _floor(rows: Sequence[Row]) -> str:
  suites = wording.listed(list(dict.fromkeys(row.suite for row in rows)))
  return f"on {suites}, the baseline succeeds too rarely to show a drop"


def _no_window(run: Run, rows: Sequence[Row]) -> str:
  if all(_is_at_floor(run, row) for row in rows):
    return f"{_floor(rows)}."
  points = _points_up(max(map(_bound, rows)))
  if max(map(_bound, rows)) <= _SMALL_EFFECT:
    return f"no window of layers has an effect larger than {points} points."
  return (
    "no window of layers has a clear effect, but the data cannot rule out one "
    f"of up to {points} points."
  )


def _strong(curve: Mapping[int, Row]) -> set[int]:
  """Returns the decided losses that are at least half the largest."""
  losses = {
    center: row.drop
    for center, row in curve.items()
    if row.decided and row.drop > 0
  }
  return {at for at, drop in losses.items() if 2 * drop >= max(losses.values())}


def _layers_matter(span: str) -> str:
  return f"layer {span} matters" if span.isdigit() else f"layers {span} matter"


def _subject(label: str, labels: Sequence[str], suite: str) -> str:
  """Returns a sentence's start, with the labels that tables use."""
  phrase = phrases.of(label)
  text = f"{phrase} ({', '.join(labels)})" if phrase else f"under {label}"
  return f"On {suite}, {text}" if suite else wording.capitalized(text)


def _named(rows: Sequence[Row], among: Sequence[Row]) -> str:
  """Lists conditions, with their suites unless they are alike in all."""
  by_phrase: dict[str, dict[str, list[str]]] = {}
  for row in rows:
    by_label = by_phrase.setdefault(
      phrases.of(row.condition) or row.condition, {}
    )
    by_label.setdefault(row.condition, []).append(row.suite)
  all_suites = {row.suite for row in among}
  names = []
  for phrase, by_label in by_phrase.items():
    labels = ", ".join(
      label
      if set(suites) == all_suites
      else f"{label} on {wording.listed(suites)}"
      for label, suites in by_label.items()
    )
    names.append(labels if phrase in by_label else f"{phrase} ({labels})")
  if len(names) > _MOST_NAMED + 1:
    names[_MOST_NAMED:] = [f"and {len(names) - _MOST_NAMED} more"]
  return "; ".join(names)


def _successes(run: Run, row: Row) -> tuple[int, int]:
  """Returns the baseline's and the condition's, on the starts that both ran."""
  pairs = run.pairs(row.condition, row.suite)
  before = sum(run_lib.succeeded(baseline) for baseline, _ in pairs)
  return before, before - row.lost + row.gained


def _bound(row: Row) -> float:
  return max(abs(row.drop_low), abs(row.drop_high))


def _points_up(share: float) -> int:
  """Rounds a bound outwards, so that it stays true."""
  return math.ceil(round(100 * share, 6))


def _cells(rows: Iterable[Row]) -> list[tuple[str, str]]:
  return [(row.condition, row.suite) for row in rows]
