"""Finds a dataset's files in a folder, or fetches them from the hub."""

import dataclasses
import os
import pathlib

from vlatrace_jax import errors
from vlatrace_jax.system import files
from vlatrace_jax.system import hub

INFO = "meta/info.json"

# The metadata of both formats, without the statistics, which we never read.
_METADATA = (INFO, "meta/episodes.jsonl", "meta/episodes/*", "meta/tasks.*")
_GIT_LFS_POINTER = b"version https://git-lfs"


@dataclasses.dataclass(frozen=True)
class Location:
  """Where a dataset is.

  Attributes:
    address: Its folder's path, or its hub id with the commit.
    folder: On this machine. For a hub id, it has the files fetched so far.
    on_hub: Whether `address` is a hub id.
  """

  address: str
  folder: pathlib.Path
  on_hub: bool

  def file(self, name: str) -> pathlib.Path:
    """Returns one of its files, which is fetched if need be."""
    relative = pathlib.PurePosixPath(name)
    if relative.is_absolute() or ".." in relative.parts:
      raise self.error(f"{INFO} names {name}, which is outside the dataset.")
    file = self.folder / relative
    if self.on_hub and not file.exists():
      hub.download(self.address, name, kind="dataset")
    if not file.is_file():
      raise self.error(f"{name} is missing. {self._how_to_restore(relative)}")
    with file.open("rb") as stream:
      if stream.read(len(_GIT_LFS_POINTER)) == _GIT_LFS_POINTER:
        raise self.error(
          f"{name} is a Git LFS pointer, not the file itself. Run `git lfs "
          "install && git lfs pull` in the dataset's folder."
        )
    return file

  def error(self, problem: str) -> errors.UserError:
    """Returns an error that names the dataset."""
    return errors.UserError(f"In the dataset {self.address}, {problem}")

  def _how_to_restore(self, name: pathlib.PurePosixPath) -> str:
    top, *rest = name.parts
    for other in sorted(self.folder.iterdir()):
      if rest and other.joinpath(*rest).is_file():
        return f"It is under {other.name}/; rename that folder to {top}/."
    return "Copy or download the whole dataset again."


def find(source: files.PathLike, option: str) -> Location:
  """Opens a folder, or fetches the metadata of a dataset on the hub."""
  if hub.is_id(source):
    hub_id = os.fspath(source)
    folder = hub.download(hub_id, *_METADATA, kind="dataset")
    # Files that are fetched later must belong to the same commit.
    found = Location(hub.at_commit(hub_id, folder), folder, on_hub=True)
  else:
    folder = files.user_path(option, source)
    found = Location(str(folder), folder, on_hub=False)
  if (folder / INFO).is_file():
    return found
  nearby = [*folder.glob(f"*/{INFO}"), folder.parent / INFO]
  fix = "Name the folder that holds meta/ and data/, or a hub id."
  if info := next(filter(pathlib.Path.is_file, nearby), None):
    fix = f"Did you mean {info.parents[1]}?"
  raise errors.UserError(
    f"{errors.option(option)}={source} is no LeRobot dataset: it has no "
    f"{INFO}. {fix}"
  )
