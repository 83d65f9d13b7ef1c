"""The episode explorer's data: every outcome, and some episodes in detail."""

import base64
from collections.abc import Iterator, Sequence
import io
import itertools
import os
import pathlib
import shlex
from typing import Any

import numpy as np
from PIL import Image

from vlatrace_jax import failures
from vlatrace_jax.report import comparisons
from vlatrace_jax.report import findings
from vlatrace_jax.report import outcomes
from vlatrace_jax.report import page
from vlatrace_jax.report import provenance
from vlatrace_jax.report import run as run_lib
from vlatrace_jax.storage import artifacts
from vlatrace_jax.storage import store
from vlatrace_jax.storage import trajectories

# These keep the page small, however many episodes a run has.
MOST_PATHS = 1000
MOST_IMAGE_STRIPS = 200
_MOST_POINTS = 100
_IMAGE_PIXELS = 112

_STILL_METRES = 0.005
_NOT_RUN = " "
# A cell's outcomes are one text, with a letter for each start.
_LETTERS = {
  name: chr(ord("a") + number) for number, name in enumerate(outcomes.LOOKS)
}

_Pair = tuple[store.Entry, ...]


def sections(run: run_lib.Run) -> list[page.Section]:
  """Returns the explorer, if a run has a complete cell."""
  if not run.cells:
    return []
  ranked = {cell: _ranked_starts(run, *cell) for cell in run.cells}
  keys = list(itertools.islice(_most_telling(run, ranked), MOST_PATHS))
  details = {key: _details(run, run.record.entries[key]) for key in keys}
  kept = (key for key in keys if key in run.keys_with_images)
  for key in itertools.islice(kept, MOST_IMAGE_STRIPS):
    details[key]["images"] = _strip(artifacts.stills(run.record.folder, key))
  present = {
    outcomes.name_of(entry) for cell in run.cells.values() for entry in cell
  }
  data = {
    "outcomes": {
      _LETTERS[name]: look._asdict()
      for name, look in outcomes.LOOKS.items()
      if name in present
    },
    "suites": [
      _suite(run, suite, ranked, details)
      for suite in dict.fromkeys(suite for _, suite in run.cells)
    ],
  }
  paths = sum("path" in episode for episode in details.values())
  strips = sum(bool(episode.get("images")) for episode in details.values())
  text = (
    "Each row is a condition, and each column a start. Choose a cell, or move "
    "with the arrow keys and press Enter, to see its episode beside the "
    f"baseline's. Of {len(run.record.entries):,} episodes, this file holds the "
    f"paths of {paths:,} and images of {strips:,}. It has room for "
    f"{MOST_PATHS:,} and {MOST_IMAGE_STRIPS:,}, and takes the starts that "
    "ended differently first."
  )
  return [page.Section("Episode explorer", [text, page.Explorer(data)])]


def _ranked_starts(run: run_lib.Run, label: str, suite: str) -> list[_Pair]:
  """Returns a cell's episodes with the baseline's, the most telling first."""
  row = run.drops.get((label, suite))
  if row is None:
    entries = sorted(run.cells[label, suite], key=run_lib.succeeded)
    return [(entry,) for entry in entries]
  direction = -1 if row.drop < 0 else 1

  def rank(pair: _Pair) -> tuple[int, bool]:
    before, after = map(run_lib.succeeded, pair)
    order = (direction, -direction, 0).index(before - after)
    lacks_images = not all(entry.key in run.keys_with_images for entry in pair)
    return order, lacks_images

  return sorted(run.pairs(label, suite), key=rank)


def _most_telling(
  run: run_lib.Run, ranked: dict[tuple[str, str], list[_Pair]]
) -> Iterator[store.Key]:
  """Yields episodes once each, taking turns among the cells."""

  def priority(cell: tuple[str, str], place: int) -> tuple[bool, int, bool]:
    pair = ranked[cell][place]
    # Without a baseline to differ from, a failure is what one looks for.
    usual = run_lib.succeeded(pair[0]) if len(pair) > 1 else True
    ended_alike = run_lib.succeeded(pair[-1]) == usual
    is_decided = cell in run.drops and run.drops[cell].decided
    return ended_alike and place > 0, place, not is_decided

  places = [
    (cell, place)
    for cell, pairs in ranked.items()
    for place in range(min(len(pairs), MOST_PATHS))
  ]
  places.sort(key=lambda chosen: priority(*chosen))
  yield from dict.fromkeys(
    entry.key for cell, place in places for entry in ranked[cell][place]
  )


def _suite(
  run: run_lib.Run,
  suite: str,
  ranked: dict[tuple[str, str], list[_Pair]],
  details: dict[store.Key, dict[str, Any]],
) -> dict[str, Any]:
  labels = [label for label, own in run.cells if own == suite]
  starts = sorted(
    {
      (entry.task, entry.trial)
      for label in labels
      for entry in run.cells[label, suite]
    }
  )
  columns = {start: column for column, start in enumerate(starts)}
  cells = []
  for label in labels:
    letters = [_NOT_RUN] * len(starts)
    for entry in run.cells[label, suite]:
      letters[columns[entry.task, entry.trial]] = _LETTERS[
        outcomes.name_of(entry)
      ]
    digest, example = run.manifest.conditions[label], ranked[label, suite][0][0]
    edits = run.manifest.edits.get(digest, {}).get(suite, {})
    cells.append(
      {
        "label": label,
        "digest": digest,
        "anchor": comparisons.anchor(run, label, suite),
        "summary": findings.of_one_cell(run, label, suite),
        "command": _replay_command(run, label, suite),
        "instructions": {task: edits[task]["instruction"] for task in edits},
        "outcomes": "".join(letters),
        "example": columns[example.task, example.trial],
      }
    )
  return {
    "name": suite,
    "starts": starts,
    "instructions": {
      task: run.task(suite, task).get("instruction") for task, _ in starts
    },
    "cells": cells,
    "episodes": {
      f"{key.condition_digest} {key.task} {key.trial}": episode
      for key, episode in details.items()
      if key.suite == suite
    },
  }


def _replay_command(run: run_lib.Run, label: str, suite: str) -> str:
  """Returns the command that films a cell's episodes, up to their task."""
  if provenance.is_served(run):
    return ""
  folder, here = run.record.folder, pathlib.Path.cwd()
  path = os.fspath(folder)
  if folder.is_relative_to(
    here
  ):  # "./" keeps a leading dash from being a flag.
    path = os.path.join(os.curdir, folder.relative_to(here))
  words = ["vlatrace", "replay", path, f"--condition={label}"]
  if len(run.manifest.suites) > 1:
    words.append(f"--suite={suite}")
  return shlex.join(words)


def _details(run: run_lib.Run, entry: store.Entry) -> dict[str, Any]:
  events = [
    (step, f"touches {thing}") for thing, step in (entry.touched or {}).items()
  ]
  details: dict[str, Any] = {"steps": entry.steps}
  try:
    trajectory = trajectories.read(run.record.folder, entry.key)
  except ValueError:
    trajectory = None
    name = trajectories.file(run.record.folder, entry.key).name
    details["remark"] = f"The file of its path, {name}, is damaged."
  if trajectory and trajectory.path:
    details["path"] = _thinned(trajectory.path)
    events += _events(trajectory.path)
  else:
    details.setdefault("remark", "Its path was not stored.")
  events.sort(key=lambda event: event[0])
  events.append((entry.steps, f"ends in {entry.error or entry.outcome}"))
  return details | {"events": events}


def _events(path: failures.Path) -> Iterator[tuple[int, str]]:
  for lift in failures.lifts(path):
    yield lift.step, f"lifts {lift.thing}"
    if lift.release_step is not None:
      verb = "drops" if lift.fell else "puts down"
      yield lift.release_step, f"{verb} {lift.thing}"
  if path.subgoals.shape[1] > 1:
    for number, holds in enumerate(path.subgoals.T, start=1):
      if holds.any() and not holds[0]:
        yield int(holds.argmax()) + 1, f"finishes part {number}"


def _thinned(path: failures.Path) -> dict[str, Any]:
  """Returns a path in millimetres. A thing that stays put has one point."""
  count = len(path.hand)
  rows = np.linspace(0, count - 1, min(count, _MOST_POINTS)).round().astype(int)

  def millimetres(points: np.ndarray) -> list[list[int]]:
    return (1000 * points).round().astype(int).tolist()

  things = []
  for name, track in zip(
    path.things, path.positions.swapaxes(0, 1), strict=True
  ):
    has_moved = np.abs(track - track[0]).max() > _STILL_METRES
    things.append(
      (name, millimetres(track[rows if has_moved else rows[:1], :2]))
    )
  return {
    "steps": (rows + 1).tolist(),
    "hand": millimetres(path.hand[rows]),
    "things": things,
  }


def _strip(frames: dict[int, np.ndarray]) -> dict[str, Sequence[Any]] | None:
  """Encodes frames side by side, small enough for a page to hold hundreds."""
  if not frames:
    return None
  image = Image.fromarray(np.concatenate(list(frames.values()), axis=1))
  image.thumbnail((_IMAGE_PIXELS * len(frames), image.height))
  file = io.BytesIO()
  image.save(file, "JPEG", quality=85)
  jpeg = base64.b64encode(file.getvalue()).decode()
  return {"steps": list(frames), "jpeg": jpeg}
