"""Finds LIBERO's and robosuite's files, and checks them against the release."""

from collections.abc import Iterable, Mapping
import dataclasses
import functools
import hashlib
import json
import os
import pathlib

from vlatrace_jax import errors
from vlatrace_jax.envs.libero import catalog
from vlatrace_jax.system import files

LIBERO_COMMIT = "8f1084e3132a39270c3a13ebe37270a43ece2a01"
ROBOSUITE_VERSION = "1.4.1"


class MissingAssetError(errors.UserError):
  """A task needs an object or a room that no folder has.

  Attributes:
    asset: Its name.
  """

  def __init__(self, message: str, asset: str = ""):
    super().__init__(message)
    self.asset = asset


@dataclasses.dataclass(frozen=True)
class Project:
  """One of the two projects whose files make a scene.

  Attributes:
    name: Its name in flags, variables and the cache.
    release: The version that the checksums describe.
    inner: The path from a checkout's root to the folder that we read.
    landmark: Something which that folder always holds.
  """

  name: str
  release: str
  inner: str
  landmark: str

  @functools.cached_property
  def pins(self) -> Mapping[str, tuple[str, int]]:
    """The git blob id and size of each file, by its path in that folder."""
    listing = (catalog.DATA / f"{self.name}_files.json").read_text()
    return {path: tuple(pin) for path, pin in json.loads(listing).items()}

  def audit(self, folder: pathlib.Path) -> tuple[list[str], list[str]]:
    """Returns the pinned paths that a copy lacks, and those it has altered."""
    missing, altered = [], []
    for path, (blob, _) in self.pins.items():
      if not (folder / path).is_file():
        missing.append(path)
      elif blob_id(folder / path) != blob:
        altered.append(path)
    return missing, altered

  @property
  def download_folder(self) -> pathlib.Path:
    """Where `vlatrace download libero` puts the files."""
    return files.cache_dir() / self.name / self.inner

  @property
  def fix(self) -> str:
    """What to do about a missing file."""
    return (
      f"Run `vlatrace download libero`, or point --{self.name}_root at a "
      f"complete copy of {self.release}."
    )


LIBERO = Project(
  "libero", f"LIBERO {LIBERO_COMMIT[:7]}", "libero/libero", "bddl_files"
)
ROBOSUITE = Project(
  "robosuite",
  f"robosuite {ROBOSUITE_VERSION}",
  "robosuite/models/assets",
  "robots/panda",
)


def blob_id(path: pathlib.Path) -> str:
  """Returns the checksum that git gives a file."""
  content = path.read_bytes()
  return hashlib.sha1(b"blob %d\0" % len(content) + content).hexdigest()


class Source:
  """A copy of one project's files."""

  def __init__(self, project: Project, root: files.PathLike | None = None):
    """Finds the copy at `root`, else by its variable, else in the cache."""
    self.project = project
    self.folder = _locate(project, root)
    self._blob_ids: dict[pathlib.Path, str] = {}

  def path(self, relative: str | pathlib.Path) -> pathlib.Path:
    """Returns the path of a file that must exist."""
    path = pathlib.Path(os.path.normpath(self.folder / relative))
    if not path.is_file():
      raise errors.UserError(f"{path} is missing. {self.project.fix}")
    return path

  def altered(self, paths: Iterable[pathlib.Path]) -> dict[str, str]:
    """Returns the blob ids of those of our `paths` that are not as released."""
    found = {}
    for path in paths:
      if path.is_relative_to(self.folder):
        if path not in self._blob_ids:
          self._blob_ids[path] = blob_id(self.path(path))
        relative = path.relative_to(self.folder).as_posix()
        if self._blob_ids[path] != self.project.pins.get(relative, ("",))[0]:
          found[relative] = self._blob_ids[path]
    return found


def _locate(project: Project, root: files.PathLike | None) -> pathlib.Path:
  origin = f"--{project.name}_root"
  if root is None:
    origin = f"{project.name.upper()}_ROOT"
    root = os.environ.get(origin) or None
  if root is None:
    if not (project.download_folder / project.landmark).is_dir():
      raise errors.UserError(
        f"The files of {project.release} are not on this machine. {project.fix}"
      )
    return project.download_folder
  # People point at the checkout, at the package, or at the folder itself.
  folder = files.user_path(origin, root)
  parts = project.inner.split("/")
  for skipped in range(len(parts) + 1):
    candidate = folder.joinpath(*parts[skipped:])
    if (candidate / project.landmark).is_dir():
      return candidate
  problem = "does not exist"
  if folder.exists():
    problem = f"holds no {project.inner}/{project.landmark}"
  raise errors.UserError(f"{origin}={root} {problem}. {project.fix}")


@dataclasses.dataclass(frozen=True)
class Sources:
  """Both copies, and any further objects.

  Attributes:
    libero: LIBERO's files.
    robosuite: robosuite's.
    more_objects: A folder whose `assets` is laid out as LIBERO's is.
    object_files: The model of each category that lies elsewhere.
  """

  libero: Source
  robosuite: Source
  more_objects: pathlib.Path | None = None
  object_files: Mapping[str, pathlib.Path] = dataclasses.field(
    default_factory=dict, compare=False
  )

  def altered(self, paths: Iterable[pathlib.Path]) -> dict[str, str]:
    """Returns the blob ids of files that differ from the releases."""
    paths = list(paths)
    return {
      f"{source.project.name}/{path}": blob
      for source in (self.libero, self.robosuite)
      for path, blob in source.altered(paths).items()
    }


def find(
  libero_root: files.PathLike | None = None,
  robosuite_root: files.PathLike | None = None,
) -> Sources:
  """Finds both copies, or says how to get them."""
  return Sources(Source(LIBERO, libero_root), Source(ROBOSUITE, robosuite_root))
