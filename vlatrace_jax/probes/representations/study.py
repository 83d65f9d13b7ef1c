"""Runs a CKA study: fills its banks, compares them and writes its results."""

import collections
from collections.abc import Mapping, Sequence
import dataclasses
import itertools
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
from vlatrace_jax.system import lists

_Views = Mapping[str, comparing.View]


@dataclasses.dataclass(frozen=True)
class Results:
  """What a study found.

  Attributes:
    folder: Where it is.
    tables: Those that have rows, of `sets`, `samples`, `cross_modal`, `drift`,
      `layer_map` and `steps`. Each is a CSV file too.
    notes: What a reader must know.
  """

  folder: pathlib.Path
  tables: Mapping[str, pandas.DataFrame]
  notes: tuple[str, ...]


def run(
  path: pathlib.Path,
  members: Sequence[folder_lib.Member],
  sets: folder_lib.Sets,
  *,
  anchor: str,
  seed: int,
  batch_size: int | None,
  flags: Mapping[str, Any],
) -> Results:
  """Does a study, with one model in memory at a time.

  Args:
    path: Its folder.
    members: Its checkpoints.
    sets: Samples by name. An empty set stands for all that the banks hold.
    anchor: The label of the one that a training run's steps are held against.
    seed: Decides the permutations.
    batch_size: Samples in one call of a model.
    flags: To keep in the manifest.

  Returns:
    The results.
  """
  with files.locked("--output_dir", path):
    folder = folder_lib.Folder(path)
    for member in members:
      folder.fill(member, sets, batch_size)
    found = _Findings(anchor, seed)
    for name, samples in sets.items():
      bank_files = {it.label: folder.bank_file(it, name) for it in members}
      usable = [
        it for it in members if it.is_bank or bank_files[it.label].exists()
      ]
      for member in members:
        if not (member.open or member.is_bank):
          fate = "its bank is used" if member in usable else "it has no bank"
          found.notes.append(f"{name}: {member.label} is deleted, and {fate}.")
      if not usable:
        raise errors.UserError(f"{found.notes[-1]} Name another --checkpoint.")
      bank_files = {it.label: bank_files[it.label] for it in usable}
      shared = matching.match(name, samples, bank_files)
      found.add_set(name, shared, usable, bank_files)
    results = Results(
      path,
      {name: pandas.DataFrame(it) for name, it in found.rows.items() if it},
      tuple(dict.fromkeys(found.notes)),
    )
    made = _how_made(folder, members)
    folder.manifest |= {
      "flags": dict(flags),
      "versions": host.versions(),
      "made": made,
      "notes": results.notes,
    }
    _publish(folder, results)
  return results


class _Findings:
  """The rows of the tables, as they grow."""

  def __init__(self, anchor: str, seed: int):
    self._anchor, self._seed = anchor, seed
    self.rows: dict[str, list[comparing.Row]] = collections.defaultdict(list)
    self.notes: list[str] = []

  def add_set(
    self,
    name: str,
    shared: matching.Shared,
    members: Sequence[folder_lib.Member],
    bank_files: Mapping[str, pathlib.Path],
  ) -> None:
    self._name = name
    self._comparer = comparing.Comparer(shared.groups, self._seed)
    self._describe(shared)
    steps = [it for it in members if it.step is not None]
    # Of a training run, only the ends are compared with everything.
    stages = [it for it in members if it not in steps[1:-1]]

    def views_of(label: str) -> _Views:
      bank = banks.read(bank_files[label])
      return comparing.View.all_of(bank.select(shared.ids))

    anchor = self._anchor
    of_anchor = views_of(anchor) if anchor in bank_files else {}
    kept: dict[str, _Views] = {}
    previous: tuple[str, _Views] | None = None
    for member in members:
      label = member.label
      views = of_anchor if label == anchor else views_of(label)
      self._cross_modal(label, views, member in stages)
      if member in stages:
        kept[label] = views
      if member.step is not None:
        self._step(member, views, "anchor", anchor, of_anchor)
        if previous is not None:
          self._step(member, views, "previous", *previous)
        previous = (label, views)
    for first, second in itertools.combinations(kept, 2):
      self._drift(first, second, kept[first], kept[second])

  def _add(self, table: str, **row: Any) -> None:
    self.rows[table].append({"samples": self._name, **row})

  def _describe(self, shared: matching.Shared) -> None:
    self.notes += shared.notes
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

  def _cross_modal(self, label: str, views: _Views, is_stage: bool) -> None:
    for name, view in views.items():
      if layers := view.constant_layers:
        self.notes.append(
          f"{self._name}: the {name} view of {label} is constant across the "
          f"samples at layers {', '.join(map(str, layers))}, so it has no CKA. "
          "Vary the samples' pictures and texts."
        )
    if views.keys() >= {"vision", "text"}:
      for row in self._comparer.by_layer(views["vision"], views["text"]):
        self._add("cross_modal", checkpoint=label, plotted=is_stage, **row)
    else:
      self.notes.append(f"{label} lacks the vision or the text view.")

  def _drift(self, first: str, second: str, a: _Views, b: _Views) -> None:
    for view in _common(a, b):
      pair = {"first": first, "second": second, "view": view}
      self._add("drift", **pair, **self._comparer.over_layers(a[view], b[view]))
      for row in self._comparer.all_pairs(a[view], b[view]):
        self._add("layer_map", **pair, **row)
      if list(a[view].layers) != list(b[view].layers):
        self.notes.append(
          f"{first} and {second} have other layers. Their drift is over the "
          "numbers that both have, which need not be alike in depth."
        )

  def _step(
    self,
    member: folder_lib.Member,
    views: _Views,
    against: str,
    reference: str,
    others: _Views,
  ) -> None:
    for view in _common(views, others) if reference != member.label else ():
      self._add(
        "steps",
        step=member.step,
        against=against,
        reference=reference,
        view=view,
        **self._comparer.over_layers(others[view], views[view]),
      )


def _common(first: _Views, second: _Views) -> list[str]:
  return [view for view in banks.VIEWS if view in first and view in second]


def _how_made(
  folder: folder_lib.Folder, members: Sequence[folder_lib.Member]
) -> dict[str, str]:
  made = {}
  for member in members:
    entry = folder.manifest["checkpoints"].get(member.address)
    made[member.label] = f"the bank {member.address}"
    if entry is not None:
      made[member.label] = (
        f"{member.address} ({entry['family']}, {entry['dtype']}, weights "
        f"{entry['digest'][:12]})"
      )
  return made


def _publish(folder: folder_lib.Folder, results: Results) -> None:
  folder.save()  # Tables without a manifest would pass for a user's own files.
  written = [folder.path / f"{name}.csv" for name in results.tables]
  for file, table in zip(written, results.tables.values(), strict=True):
    lists.write(file, table)
  written += page.publish(
    folder.path,
    f"Representations: {folder.path.name}",
    sections.of(results.tables, folder.manifest),
    notes=results.notes,
  )
  outputs = [it.relative_to(folder.path).as_posix() for it in written]
  for name in set(folder.manifest["outputs"]) - set(outputs):
    # Results of other checkpoints must not pass for this study's.
    if (folder.path / name).resolve().is_relative_to(folder.path.resolve()):
      (folder.path / name).unlink(missing_ok=True)
  folder.manifest["outputs"] = outputs
  folder.save()
