"""The figure and the tables of some conditions against the baseline."""

from collections.abc import Callable, Sequence
import hashlib

from vlatrace_jax.interventions import phrases
from vlatrace_jax.report import findings
from vlatrace_jax.report import outcomes
from vlatrace_jax.report import page
from vlatrace_jax.report import run as run_lib
from vlatrace_jax.report import wording
from vlatrace_jax.runs import tables

Run = run_lib.Run


def anchor(run: Run, label: str, suite: str) -> str:
  """Returns what a link names to open a cell's episodes."""
  name = f"{run.prefix} {label} {suite}".encode()
  return f"episode-{hashlib.sha256(name).hexdigest()[:10]}"


def rates(
  run: Run, labels: Sequence[str], name: str, caption: str, *, folded: bool
) -> page.Table:
  """Lays out each label's success in each suite."""
  shown = list(labels)
  if run_lib.BASELINE in run.manifest.conditions.keys() - shown:
    shown.insert(0, run_lib.BASELINE)
  rows, anchors = _grid(
    run, shown, run.suites(labels), lambda cell: tables.cell(run.rates[cell])
  )
  return page.Table(name, caption, rows, folded=folded, anchors=anchors)


def drops(
  run: Run, labels: Sequence[str], name: str, *, folded: bool
) -> list[page.Table]:
  """Lays out each label's drop in each suite, if there is a baseline."""
  suites = run.suites(labels)
  labels = [
    label
    for label in labels
    if any((label, suite) in run.drops for suite in suites)
  ]
  rows, anchors = _grid(
    run,
    labels,
    suites,
    lambda cell: wording.drop(run.drops[cell]) if cell in run.drops else "",
  )
  if len(suites) > 1:
    rows[0].append("mean drop")
    for row, label in zip(rows[1:], labels, strict=True):
      by_suite = [run.drops.get((label, suite)) for suite in suites]
      mean = sum(paired.drop for paired in by_suite if paired) / len(suites)
      row.append(f"{100 * mean:.1f}" if all(by_suite) else "")
  caption = (
    "How far success drops from the baseline, in points, with its 95% interval."
  )
  return (
    [page.Table(name, caption, rows, folded=folded, anchors=anchors)]
    if labels
    else []
  )


def blocks(
  run: Run,
  labels: Sequence[str],
  name: str,
  caption: str,
  *,
  drops_name: str = "",
) -> list[page.Block]:
  """Returns a figure of some conditions' outcomes, their rates and their drops.

  Args:
    run: The folder.
    labels: The conditions.
    name: Of the figure, and of the table of rates.
    caption: Of that table.
    drops_name: Of the table of drops. By default `NAME_drops`.
  """
  bars_by_suite = {
    suite: [
      _bar(run, label, suite)
      for label in dict.fromkeys([run_lib.BASELINE, *labels])
      if (label, suite) in run.cells
    ]
    for suite in run.suites(labels)
  }
  about = "How episodes ended under each condition."
  return [
    *outcomes.figures(name, about, bars_by_suite),
    rates(run, labels, name, caption, folded=False),
    *drops(run, labels, drops_name or f"{name}_drops", folded=False),
  ]


def section(
  run: Run,
  labels: Sequence[str],
  *,
  name: str,
  title: str,
  caption: str,
  stage: str = "",
  about: str = "",
) -> page.Section:
  """Returns the usual section on some conditions: `blocks`, and findings.

  Args:
    run: The folder.
    labels: The conditions, of which there must be one.
    name: As for `blocks`.
    title: The section's heading.
    caption: Of the table of rates.
    stage: A heading that it shares with its neighbours.
    about: Explains the conditions.
  """
  return page.Section(
    title,
    blocks(run, labels, name, caption),
    findings=findings.of_conditions(run, labels),
    about=about,
    stage=stage,
  )


def _bar(run: Run, label: str, suite: str) -> outcomes.Bar:
  row, phrase = run.rates[label, suite], phrases.of(label)
  return outcomes.Bar(
    title=f"{phrase} ({label})" if phrase else label,
    entries=run_lib.without_errors(run.cells[label, suite]),
    interval=(row.ci_low, row.ci_high),
    link=(anchor(run, label, suite), label),
  )


def _grid(
  run: Run,
  labels: Sequence[str],
  suites: Sequence[str],
  text: Callable[[tuple[str, str]], str],
) -> tuple[list[list[str]], dict[tuple[int, int], str]]:
  rows, anchors = [["condition", *suites]], {}
  for label in labels:
    cells = [(label, suite) for suite in suites]
    for column, cell in enumerate(cells, start=1):
      if cell in run.drops:
        anchors[len(rows), column] = anchor(run, *cell)
    texts = [text(cell) if cell in run.rates else "" for cell in cells]
    rows.append([label, *texts])
  return rows, anchors
