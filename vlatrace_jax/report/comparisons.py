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

_MOST_NAMED = 6


def anchor(run: Run, label: str, suite: str) -> str:
  """Returns the name of a cell's panel."""
  name = f"{run.prefix} {label} {suite}".encode()
  return f"episode-{hashlib.sha256(name).hexdigest()[:10]}"


def rates(
  run: Run, labels: Sequence[str], name: str, caption: str, *, folded: bool
) -> page.Table:
  """Lays out each label's success in each suite."""
  shown = [run_lib.BASELINE] if run_lib.BASELINE not in labels else []
  shown = [it for it in shown if it in run.manifest.conditions] + list(labels)
  rows, anchors = _grid(
    run, shown, run.suites(labels), lambda cell: tables.cell(run.rates[cell])
  )
  return page.Table(name, caption, rows, folded, anchors)


def drops(
  run: Run, labels: Sequence[str], name: str, *, folded: bool
) -> list[page.Table]:
  """Lays out each label's drop in each suite, if there is a baseline."""
  suites = run.suites(labels)
  labels = [it for it in labels if any((it, s) in run.drops for s in suites)]
  rows, anchors = _grid(
    run,
    labels,
    suites,
    lambda cell: wording.drop(run.drops[cell]) if cell in run.drops else "",
  )
  if len(suites) > 1:
    rows[0].append("mean drop")
    for row, label in zip(rows[1:], labels, strict=True):
      each = [run.drops.get((label, suite)) for suite in suites]
      mean = sum(it.drop for it in each if it) / len(each)
      row.append(f"{100 * mean:.1f}" if all(each) else "")
  caption = "The drop from the baseline in points, with its paired interval."
  return [page.Table(name, caption, rows, folded, anchors)] if labels else []


def panels(run: Run, labels: Sequence[str]) -> list[page.Panel]:
  """Returns one episode with and without each condition, in each suite."""

  @functools.cache
  def strip(label: str, entry_key: store.Key) -> page.Strip:
    entry = run.record.entries[entry_key]
    frames = artifacts.stills(run.record.folder, entry_key)
    ending = f"{entry.error or entry.outcome} after {entry.steps} steps"
    shown = f"Steps {', '.join(map(str, frames))}" if frames else "No pictures"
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
      f"task {a.task} trial {a.trial}"
      for b, a in pairs
      if b.outcome != a.outcome
    ]
    said = run.task(suite, after.task).get("instruction")
    paragraphs = [
      f"It {wording.effect(row)}. Of {row.pairs} starts, {row.lost} succeeded "
      f"only without it and {row.gained} only with it"
      + (
        f". Those that differ include {', '.join(changed[:_MOST_NAMED])}."
        if changed
        else "."
      ),
      f"The first start is task {after.task}, trial {after.trial}"
      + (f": {said}." if said else "."),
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
    rows.append([label, *(text(it) if it in run.rates else "" for it in cells)])
  return rows, anchors
