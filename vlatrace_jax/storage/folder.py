"""Opens any of our output folders, by the kind and version in its manifest."""

from collections.abc import Collection
import dataclasses
import json
import pathlib
from typing import Any

from vlatrace_jax import errors
from vlatrace_jax.system import files

MANIFEST = "manifest.json"
# The kind of a folder of episodes. Any other is named after its probe.
RUN = "run"


@dataclasses.dataclass
class Folder:
  """An output folder, which need not exist yet.

  Attributes:
    path: Where it is.
    manifest: The content of `manifest.json`. A new folder's has only its
      version and kind.
    is_new: Whether it had no manifest when it was opened.
  """

  path: pathlib.Path
  manifest: dict[str, Any]
  is_new: bool = False

  def save(self) -> None:
    """Replaces the manifest atomically."""
    text = json.dumps(self.manifest, indent=1)
    files.write_text(self.path / MANIFEST, text + "\n")


def open_folder(
  path: pathlib.Path,
  kind: str,
  version: int,
  *,
  fields: Collection[str] = (),
  outputs: Collection[str] = ("*.csv", "*.html"),
) -> Folder:
  """Reads a folder's manifest, and writes nothing.

  Args:
    path: The folder. It may be missing or empty.
    kind: `RUN`, or the name of the probe that writes it.
    version: The latest format of that kind. Earlier ones open too.
    fields: The keys that every manifest of this kind has.
    outputs: Patterns for the files that will be written. A folder that has one
      but no manifest is the user's own, and is refused.

  Returns:
    The folder, with its manifest as it was stored.
  """
  # Writers save the manifest first. Looking for it last keeps us from taking a
  # folder that another process has just begun for a foreign one.
  found = [file for pattern in outputs for file in path.glob(pattern)]
  file = path / MANIFEST
  if not file.exists():
    refuse_foreign(path, found)
    header = {} if kind == RUN else {"probe": kind}
    return Folder(path, {"format_version": version, **header}, is_new=True)

  manifest = _read(file)
  if (stored_kind := manifest.get("probe", RUN)) != kind:
    raise errors.UserError(
      f"{path} is a {stored_kind} folder, not a {kind} folder. Choose another "
      f"{errors.option('output_dir')}."
    )
  if manifest["format_version"] > version:
    raise errors.UserError(
      f"{file} has format version {manifest['format_version']}, and this "
      f"release reads up to {version}. Upgrade vlatrace-jax."
    )
  if missing := [field for field in fields if field not in manifest]:
    raise damaged(file, f"it lacks {missing[0]}")
  return Folder(path, manifest)


def kind_of(path: pathlib.Path) -> str:
  """Returns the kind of a folder, and refuses one that is not ours."""
  if not is_ours(path):
    raise errors.UserError(f"{path} is no run folder: it has no {MANIFEST}.")
  return str(_read(path / MANIFEST).get("probe", RUN))


def is_ours(path: pathlib.Path) -> bool:
  """Returns whether a folder has a manifest."""
  return (path / MANIFEST).is_file()


def refuse_foreign(path: pathlib.Path, found: Collection[pathlib.Path]) -> None:
  """Refuses a folder without a manifest, if we would overwrite its files."""
  if found and not is_ours(path):
    raise errors.UserError(
      f"{path} holds {min(found).name} but no {MANIFEST}, so it is no run of "
      f"ours and could be overwritten. Choose another "
      f"{errors.option('output_dir')}."
    )


def damaged(file: pathlib.Path, cause: object) -> errors.UserError:
  """Returns the error for a manifest that cannot be used."""
  return errors.UserError(
    f"{file} is damaged or is not ours ({cause}). Restore it, or choose "
    f"another {errors.option('output_dir')}."
  )


def _read(file: pathlib.Path) -> dict[str, Any]:
  try:
    manifest = json.loads(file.read_bytes())
  except ValueError as error:
    raise damaged(file, error) from None
  if not isinstance(manifest, dict) or not isinstance(
    manifest.get("format_version"), int
  ):
    raise damaged(file, "it has no format_version")
  return manifest
