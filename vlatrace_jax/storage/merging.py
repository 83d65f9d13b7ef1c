"""Joins run folders whose shards had no file system in common."""

from collections.abc import Mapping, Sequence
import copy
import dataclasses
import logging
import pathlib
import shutil
from typing import Any

from vlatrace_jax import errors
from vlatrace_jax.storage import manifest as manifest_lib
from vlatrace_jax.storage import store
from vlatrace_jax.system import files

_KEPT = ("stills", "attention", "videos")

_log = logging.getLogger(__name__)


def merge(sources: Sequence[store.Record], writer: store.Writer) -> None:
  """Adds each episode once, or changes nothing if the folders do not match.

  Args:
    sources: The folders to take from, which stay as they are.
    writer: The one to add to. Of two copies of an episode, the earlier stays.
  """
  manifest = copy.deepcopy(writer.manifest) if writer.entries else None
  entries, differing = dict(writer.entries), 0
  starts = {key[1:]: entry.start for key, entry in entries.items()}
  played = [source for source in sources if source.entries]
  for source in played:
    manifest = _joined(manifest, source)
    runs = [manifest.runs.index(run) for run in source.manifest.runs]
    for key, entry in source.entries.items():
      if starts.setdefault(key[1:], entry.start) != entry.start:
        raise _mismatch(
          source, f"trial {key.trial} of {key.suite} task {key.task} starts"
        )
      renumbered = dataclasses.replace(entry, run=runs[entry.run])
      differing += entries.setdefault(key, renumbered).outcome != entry.outcome
  if manifest is None:
    raise errors.UserError("None of these folders holds an episode.")
  if differing:
    _log.warning(
      "%d episodes were played twice and ended otherwise. The copy in the "
      "folder that was named first counts.",
      differing,
    )
  writer.manifest = manifest
  writer.save_manifest()
  for source in played:
    for name in _KEPT:
      copy_missing(source.folder / name, writer.folder / name)
  writer.add(entries.values())


def copy_missing(source: pathlib.Path, target: pathlib.Path) -> None:
  """Copies the files under a folder that another lacks."""
  for file in sorted(source.rglob("[!.]*")):
    place = target / file.relative_to(source)
    if file.is_file() and not place.exists():
      with files.replacing(place) as scratch:
        shutil.copyfile(file, scratch)


def _joined(
  ours: store.Manifest | None, source: store.Record
) -> store.Manifest:
  theirs = copy.deepcopy(source.manifest)
  if ours is None:
    return theirs
  mine, its = (
    {"checkpoint": it.checkpoint_digest, **it.settings} for it in (ours, theirs)
  )
  _refuse_changes(mine, its, source)
  for name in [it for it in ours.suites if it in theirs.suites]:
    mine, its = (
      manifest_lib.suite_settings(it.suites[name]) for it in (ours, theirs)
    )
    _refuse_changes(mine, its, source, f" in {name}")
  for field in ("suites", "conditions", "edits"):
    _unite(getattr(ours, field), getattr(theirs, field), source, [])
  ours.runs += [run for run in theirs.runs if run not in ours.runs]
  ours.attention = ours.attention or theirs.attention
  ours.labels = ours.labels or theirs.labels
  return ours


def _refuse_changes(
  ours: Mapping[str, Any],
  theirs: Mapping[str, Any],
  source: store.Record,
  scope: str = "",
) -> None:
  if changes := errors.changed_flags(ours, theirs):
    raise errors.UserError(
      f"{source.folder} was run otherwise{scope} than the folders before it: "
      f"{changes}. Compare them with `vlatrace report` instead."
    )


def _unite(
  ours: dict[str, Any],
  theirs: Mapping[str, Any],
  source: store.Record,
  path: list[str],
) -> None:
  for name, value in theirs.items():
    mine = ours.setdefault(name, value)
    if isinstance(value, dict):
      _unite(mine, value, source, [*path, name])
    elif path[-1:] == ["caveats"]:
      ours[name] = sorted({*mine, *value})
    elif mine != value:
      raise _mismatch(source, f"{' '.join([*path, name])} is {value!r},")


def _mismatch(source: store.Record, what: str) -> errors.UserError:
  return errors.UserError(
    f"In {source.folder}, {what} unlike in the folders before it. Compare them "
    "with `vlatrace report` instead."
  )
