"""Tables of conditions against the baseline, and the episodes behind them."""

from collections.abc import Callable, Sequence
import functools
import hashlib

from vlatrace_jax.report import page
from vlatrace_jax.report import run as run_lib
from vlatrace_jax.report import wording
from vlatrace_jax.runs import tables
from vlatrace_jax.storage import artifacts
from vlatrace_jax.storage import store

Run = run_lib.Run

_MAX_NAMED_STARTS = 6


def anchor(run: Run, label: str, suite: str) -> str:
  """Returns the name of a cell's panel."""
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
  caption = "The drop from the baseline in points, with its paired interval."
  return (
    [page.Table(name, caption, rows, folded=folded, anchors=anchors)]
    if labels
    else []
  )


def section(
  run: Run,
  labels: Sequence[str],
  *,
  name: str,
  title: str,
  caption: str,
  stage: str = "",
) -> page.Section:
  """Returns the usual section on some conditions: rates, drops and a finding.

  Args:
    run: The folder.
    labels: The conditions, of which there must be one.
    name: Of the table of rates. The table of drops is `NAME_drops`.
    title: The section's heading, and the subject of its finding.
    caption: Of the table of rates.
    stage: A heading that it shares with its neighbours.
  """
  return page.Section(
    title,
    blocks=[
      rates(run, labels, name, caption, folded=False),
      *drops(run, labels, f"{name}_drops", folded=False),
    ],
    findings=wording.overall(run.drops_of(labels), title),
    panels=panels(run, labels),
    stage=stage,
  )


def panels(run: Run, labels: Sequence[str]) -> list[page.Panel]:
  """Returns one episode with and without each condition, in each suite."""

  @functools.cache
  def strip(label: str, entry_key: store.Key) -> page.Strip:
    entry = run.record.entries[entry_key]
    frames = artifacts.stills(run.record.folder, entry_key)
    ending = f"{entry.error or entry.outcome} after {entry.steps} steps"
    shown = f"Steps {', '.join(map(str, frames))}" if frames else "No images"
    # Cameras are square and stacked, with the main one on top.
    main = [frame[: frame.shape[1]] for frame in frames.values()]
    return page.Strip(f"{label}: {ending}. {shown}.", page.strip(main))

  found = []
  for cell, row in run.drops.items():
    label, suite = cell
    if label not in labels:
      continue
    pairs = run.pairs(*cell)
    before, after = pairs[0]
    changed = [
      f"task {entry.task} trial {entry.trial}"
      for baseline, entry in pairs
      if baseline.outcome != entry.outcome
    ]
    instruction = run.task(suite, after.task).get("instruction")
    paragraphs = [
      f"It {wording.effect(row)}. Of {row.pairs} starts, {row.lost} succeeded "
      f"only without it and {row.gained} only with it"
      + (
        f". Those that differ include {', '.join(changed[:_MAX_NAMED_STARTS])}."
        if changed
        else "."
      ),
      f"The first start is task {after.task}, trial {after.trial}"
      + (f": {instruction}." if instruction else "."),
    ]
    strips = [strip(run_lib.BASELINE, before.key), strip(label, after.key)]
    found.append(page.Panel(anchor(run, *cell), label, paragraphs, strips))
  return found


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
