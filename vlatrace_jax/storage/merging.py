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

_ARTIFACT_FOLDERS = (
  "stills",
  "attention",
  "videos",
  "image_changes",
  "trajectories",
)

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
  nonempty = [source for source in sources if source.entries]
  for source in nonempty:
    manifest = _joined(manifest, source)
    run_numbers = [manifest.runs.index(run) for run in source.manifest.runs]
    for key, entry in source.entries.items():
      if starts.setdefault(key[1:], entry.start) != entry.start:
        raise _mismatch(
          source, f"trial {key.trial} of {key.suite} task {key.task} starts"
        )
      renumbered = dataclasses.replace(entry, run=run_numbers[entry.run])
      differing += entries.setdefault(key, renumbered).outcome != entry.outcome
  if manifest is None:
    raise errors.UserError("None of these folders holds an episode.")
  if differing:
    _log.warning(
      "%d episodes were run twice and ended differently. The copy in the "
      "folder that was named first counts.",
      differing,
    )
  writer.manifest = manifest
  writer.save_manifest()
  for source in nonempty:
    for name in _ARTIFACT_FOLDERS:
      copy_missing(source.folder / name, writer.folder / name)
  writer.add(entries.values())


def copy_missing(source: pathlib.Path, target: pathlib.Path) -> None:
  """Copies the files under a folder that another lacks."""
  for file in sorted(source.rglob("[!.]*")):
    destination = target / file.relative_to(source)
    if file.is_file() and not destination.exists():
      with files.replacing(destination) as scratch:
        shutil.copyfile(file, scratch)


def _joined(
  ours: store.Manifest | None, source: store.Record
) -> store.Manifest:
  theirs = copy.deepcopy(source.manifest)
  if ours is None:
    return theirs
  _refuse_changes(
    {"checkpoint": ours.checkpoint_digest, **ours.settings},
    {"checkpoint": theirs.checkpoint_digest, **theirs.settings},
    source,
  )
  for name, suite in ours.suites.items():
    if name in theirs.suites:
      _refuse_changes(
        manifest_lib.suite_settings(suite),
        manifest_lib.suite_settings(theirs.suites[name]),
        source,
        scope=f" in {name}",
      )
  for field in ("suites", "conditions", "edits"):
    _merge_into(getattr(ours, field), getattr(theirs, field), source, [])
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


def _merge_into(
  ours: dict[str, Any],
  theirs: Mapping[str, Any],
  source: store.Record,
  path: list[str],
) -> None:
  """Adds nested entries, and refuses two values for the same one."""
  for name, value in theirs.items():
    mine = ours.setdefault(name, value)
    if isinstance(value, dict):
      _merge_into(mine, value, source, [*path, name])
    elif path[-1:] == ["caveats"]:
      ours[name] = sorted({*mine, *value})
    elif mine != value:
      raise _mismatch(source, f"{' '.join([*path, name])} is {value!r},")


def _mismatch(source: store.Record, what: str) -> errors.UserError:
  return errors.UserError(
    f"In {source.folder}, {what} unlike in the folders before it. Compare them "
    "with `vlatrace report` instead."
  )
