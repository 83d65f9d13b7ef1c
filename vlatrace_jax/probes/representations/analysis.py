"""Runs a CKA study: fills its banks, compares them and writes its results."""

import collections
from collections.abc import Mapping, Sequence
import dataclasses
import itertools
import logging
import pathlib
from typing import Any

import pandas

from vlatrace_jax import errors
from vlatrace_jax.probes.representations import banks
from vlatrace_jax.probes.representations import comparing
from vlatrace_jax.probes.representations import folder as folder_lib
from vlatrace_jax.probes.representations import matching
from vlatrace_jax.probes.representations import sections
from vlatrace_jax.report import page
from vlatrace_jax.system import files
from vlatrace_jax.system import host
from vlatrace_jax.system import limits
from vlatrace_jax.system import lists

_Views = Mapping[str, comparing.View]
_Rows = dict[str, list[comparing.Row]]  # By table.

_log = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True, repr=False)
class Results:
  """What a CKA study found.

  Attributes:
    folder: Where it is.
    tables: Those that have rows, of `sets`, `samples`, `cross_modal`, `drift`,
      `layer_map` and `steps`. Each is a CSV file too.
    notes: What a reader must know.
  """

  folder: pathlib.Path
  tables: Mapping[str, pandas.DataFrame]
  notes: tuple[str, ...]

  def __repr__(self) -> str:
    sizes = [
      f"{name} ({len(table)} rows)" for name, table in self.tables.items()
    ]
    lines = [f"CKA results in {self.folder}", f"Tables: {', '.join(sizes)}"]
    return "\n".join([*lines, *self.notes])


def run(
  path: pathlib.Path,
  checkpoints: Sequence[folder_lib.Checkpoint],
  sets: folder_lib.Sets,
  *,
  anchor: str,
  seed: int,
  batch_size: int | None,
  flags: Mapping[str, Any],
  sample_notes: Sequence[str] = (),
) -> Results:
  """Does a study, with one model in memory at a time.

  Args:
    path: Its folder.
    checkpoints: Those to compare, in order.
    sets: Samples by name. An empty set stands for all that the banks hold.
    anchor: The label of the one that a training run's steps are compared with.
    seed: Decides the permutations.
    batch_size: Samples in one call of a model.
    flags: To keep in the manifest.
    sample_notes: What a reader must know of how the samples were taken.

  Returns:
    The results.
  """
  for name, samples in sets.items():
    if len(samples) > (most := limits.MOST["sample_count"]):
      raise errors.UserError(
        f"{name} has {len(samples):,} samples, and the limit is {most:,}. Take "
        f"some of them with {errors.option('sample_count')}."
      )
  with files.locked("output_dir", path):
    folder = folder_lib.Folder(path)
    for checkpoint in checkpoints:
      folder.fill(checkpoint, sets, batch_size)
    rows: _Rows = collections.defaultdict(list)
    notes: list[str] = []
    for name, samples in sets.items():
      bank_files = _find_banks(folder, checkpoints, name, notes)
      shared = matching.match(name, samples, bank_files)
      usable = [one for one in checkpoints if one.label in bank_files]
      comparison = _SetComparison(name, shared, bank_files, seed, rows, notes)
      _log.info("%s: comparing %d samples.", name, len(shared.ids))
      comparison.add_samples()
      comparison.compare(usable, anchor)
    results = Results(
      path,
      tables={name: pandas.DataFrame(table) for name, table in rows.items()},
      notes=tuple(dict.fromkeys([*notes, *sample_notes])),
    )
    folder.manifest |= {
      "flags": dict(flags),
      "versions": host.versions(),
      "made": _origins(folder, checkpoints),
      "notes": results.notes,
    }
    _publish(folder, results)
  return results


def _find_banks(
  folder: folder_lib.Folder,
  checkpoints: Sequence[folder_lib.Checkpoint],
  sample_set: str,
  notes: list[str],
) -> dict[str, pathlib.Path]:
  """Returns each bank by its label, and notes the checkpoints that are gone."""
  bank_files = {}
  for checkpoint in checkpoints:
    file = folder.bank_file(checkpoint, sample_set)
    if checkpoint.is_bank or file.exists():
      bank_files[checkpoint.label] = file
    if not (checkpoint.open or checkpoint.is_bank):
      fate = "its bank is used" if file.exists() else "it has no bank"
      notes.append(f"{sample_set}: {checkpoint.label} is deleted, and {fate}.")
  if not bank_files:
    raise errors.UserError(
      f"{notes[-1]} Name another {errors.option('checkpoint')}."
    )
  return bank_files


class _SetComparison:
  """Adds one sample set's rows and notes to a study's."""

  def __init__(
    self,
    name: str,
    shared: matching.SharedSamples,
    bank_files: Mapping[str, pathlib.Path],
    seed: int,
    rows: _Rows,
    notes: list[str],
  ):
    self._name, self._shared, self._bank_files = name, shared, bank_files
    self._comparer = comparing.Comparer(shared.groups, seed)
    self._rows, self._notes = rows, notes

  def add_samples(self) -> None:
    shared = self._shared
    self._notes += shared.notes
    self._add(
      "sets",
      count=len(shared.ids),
      groups=len(set(shared.groups)),
      distinct_prompts=len(set(shared.prompts)) or None,
    )
    for name, group, prompt in itertools.zip_longest(
      shared.ids, shared.groups, shared.prompts
    ):
      self._add("samples", id=name, group=group, prompt=prompt)

  def compare(
    self, checkpoints: Sequence[folder_lib.Checkpoint], anchor: str
  ) -> None:
    steps = [one for one in checkpoints if one.step is not None]
    anchor_views = self._views(anchor) if anchor in self._bank_files else {}
    stages: dict[str, _Views] = {}
    previous: tuple[str, _Views] | None = None
    for checkpoint in checkpoints:
      label = checkpoint.label
      views = anchor_views if label == anchor else self._views(label)
      # Of a training run, only the ends are compared with everything.
      is_stage = checkpoint not in steps[1:-1]
      self._add_cross_modal(label, views, plotted=is_stage)
      if is_stage:
        stages[label] = views
      if checkpoint.step is not None:
        self._add_step(checkpoint, views, "anchor", anchor, anchor_views)
        if previous is not None:
          self._add_step(checkpoint, views, "previous", *previous)
        previous = (label, views)
    for first, second in itertools.combinations(stages, 2):
      for view in _common_views(stages[first], stages[second]):
        pair = {"first": first, "second": second, "view": view}
        self._add_drift(pair, stages[first][view], stages[second][view])

  def _views(self, label: str) -> _Views:
    bank = banks.read(self._bank_files[label])
    return comparing.View.all_of(bank.select(self._shared.ids))

  def _add(self, table: str, **row: Any) -> None:
    self._rows[table].append({"samples": self._name, **row})

  def _add_cross_modal(self, label: str, views: _Views, plotted: bool) -> None:
    for name, view in views.items():
      if layers := view.constant_layers:
        self._notes.append(
          f"{self._name}: the {name} view of {label} is constant across the "
          f"samples at layers {', '.join(map(str, layers))}, so it has no CKA. "
          "Vary the samples' images and texts."
        )
    if views.keys() >= {"vision", "text"}:
      for row in self._comparer.by_layer(views["vision"], views["text"]):
        self._add("cross_modal", checkpoint=label, plotted=plotted, **row)
    else:
      self._notes.append(f"{label} lacks the vision or the text view.")

  def _add_drift(
    self, pair: Mapping[str, str], first: comparing.View, second: comparing.View
  ) -> None:
    self._add("drift", **pair, **self._comparer.over_layers(first, second))
    for row in self._comparer.all_pairs(first, second):
      self._add("layer_map", **pair, **row)
    if list(first.layers) != list(second.layers):
      self._notes.append(
        f"{pair['first']} and {pair['second']} have other layers. Their drift "
        "is over the numbers that both have, which need not be alike in depth."
      )

  def _add_step(
    self,
    checkpoint: folder_lib.Checkpoint,
    views: _Views,
    against: str,
    reference: str,
    reference_views: _Views,
  ) -> None:
    if reference == checkpoint.label:
      return
    for view in _common_views(views, reference_views):
      self._add(
        "steps",
        step=checkpoint.step,
        against=against,
        reference=reference,
        view=view,
        **self._comparer.over_layers(reference_views[view], views[view]),
      )


def _common_views(first: _Views, second: _Views) -> list[str]:
  return [view for view in banks.VIEWS if view in first and view in second]


def _origins(
  folder: folder_lib.Folder, checkpoints: Sequence[folder_lib.Checkpoint]
) -> dict[str, str]:
  origins = {}
  for checkpoint in checkpoints:
    entry = folder.manifest["checkpoints"].get(checkpoint.address)
    if entry is None:
      origins[checkpoint.label] = f"the bank {checkpoint.address}"
    else:
      origins[checkpoint.label] = (
        f"{checkpoint.address} ({entry['family']}, {entry['dtype']}, weights "
        f"{entry['digest'][:12]})"
      )
  return origins


def _publish(folder: folder_lib.Folder, results: Results) -> None:
  folder.save()  # Tables without a manifest would pass for a user's own files.
  written = []
  for name, table in results.tables.items():
    written.append(folder.path / f"{name}.csv")
    lists.write(written[-1], table)
  written += page.publish(
    folder.path,
    f"What training changed in the hidden states ({folder.path.name})",
    sections.content(results.tables, folder.manifest),
  )
  outputs = [file.relative_to(folder.path).as_posix() for file in written]
  # Results of other checkpoints must not pass for this study's.
  for name in set(folder.manifest["outputs"]) - set(outputs):
    # The names come from a file, so they could point anywhere.
    if (folder.path / name).resolve().is_relative_to(folder.path.resolve()):
      (folder.path / name).unlink(missing_ok=True)
  folder.manifest["outputs"] = outputs
  # A table that has lost its last lines would otherwise read as whole.
  folder.manifest["rows"] = {
    f"{name}.csv": len(table) for name, table in results.tables.items()
  }
  folder.save()
