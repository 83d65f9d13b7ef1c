"""The cache folder, and writes that a crash cannot leave half done."""

from collections.abc import Iterator, Mapping
import contextlib
import io
import os
import pathlib
from typing import Any
import zipfile
import zlib

import filelock

from vlatrace_jax import errors

PathLike = str | os.PathLike[str]

# What `zipfile` raises, depending on which bytes are damaged.
DAMAGED_ZIP = (zipfile.BadZipFile, zlib.error, EOFError, RuntimeError, OSError)


def cache_dir() -> pathlib.Path:
  """Returns where downloads, recorded starts and compiled programs are kept."""
  if chosen := os.environ.get("VLATRACE_CACHE"):
    return user_path("VLATRACE_CACHE", chosen)
  base = os.environ.get("XDG_CACHE_HOME") or "~/.cache"
  return user_path("XDG_CACHE_HOME", base) / "vlatrace"


def user_path(name: str, path: PathLike) -> pathlib.Path:
  """Returns an absolute path. Shells leave the `~` in `--flag=~/x` alone.

  Args:
    name: The option or variable that gave it, for messages.
    path: What the user typed.
  """
  name = errors.option(name)
  if not os.fspath(path).strip():
    raise errors.UserError(f"{name} is empty; give it a path.")
  if "://" in os.fspath(path):
    raise errors.UserError(f"{name}={path} must be a path on this machine.")
  return pathlib.Path(os.path.abspath(os.path.expanduser(path)))


@contextlib.contextmanager
def replacing(
  path: pathlib.Path, *, sync: bool = True
) -> Iterator[pathlib.Path]:
  """Yields a scratch path that replaces `path` if the block succeeds.

  Args:
    path: The file to publish. The caller must be its only writer.
    sync: Whether to wait for the disk, so that a power cut cannot damage it.
  """
  path.parent.mkdir(parents=True, exist_ok=True)
  scratch = path.with_name(f".{path.name}.partial")
  try:
    yield scratch
    if sync:
      with scratch.open("rb") as written:
        os.fsync(written.fileno())
    scratch.replace(path)
  finally:
    scratch.unlink(missing_ok=True)


def write_text(path: pathlib.Path, text: str) -> None:
  """Publishes a text file whole, or not at all."""
  with replacing(path) as scratch:
    scratch.write_text(text, encoding="utf-8")


def append(path: pathlib.Path, content: bytes) -> None:
  """Adds to a file durably. If that fails, the file is left as it was.

  Args:
    path: The file. The caller must be its only writer.
    content: What to add.
  """
  # Unbuffered, or closing the file would write the rest after a failure.
  with path.open("ab", buffering=0) as stream:
    size, unwritten = stream.tell(), memoryview(content)
    try:
      while unwritten:
        unwritten = unwritten[os.write(stream.fileno(), unwritten) :]
      os.fsync(stream.fileno())
    except OSError as error:
      with contextlib.suppress(OSError):  # The first fault is the one to see.
        stream.truncate(size)
      raise OSError(error.errno, error.strerror, str(path)) from None


def write_arrays(
  path: pathlib.Path,
  arrays: Mapping[str, Any],
  *,
  compressed: bool = False,
  sync: bool = True,
) -> None:
  """Publishes an `.npz` file whole, or not at all."""
  import numpy as np  # `--help` does without it.

  with replacing(path, sync=sync) as scratch, scratch.open("wb") as stream:
    (np.savez_compressed if compressed else np.savez)(stream, **arrays)


def read_arrays(path: pathlib.Path) -> dict[str, Any]:
  """Reads an `.npz` file, and raises `ValueError` if any of it is damaged."""
  import numpy as np  # `--help` does without it.

  arrays = {}
  with path.open("rb") as stream:
    try:
      with zipfile.ZipFile(stream) as archive:
        for name in archive.namelist():
          # `read` checks the checksum, before NumPy parses a damaged header.
          content = io.BytesIO(archive.read(name))
          arrays[name.removesuffix(".npy")] = np.lib.format.read_array(content)
    except DAMAGED_ZIP as error:
      raise ValueError(str(error) or "it is cut short") from None
  if not arrays:
    raise ValueError("it holds no arrays")
  return arrays


def check_folder(name: str, folder: pathlib.Path) -> None:
  """Refuses a folder that could not be written in, and creates nothing."""
  nearest = next(filter(os.path.lexists, (folder, *folder.parents)))
  if not nearest.is_dir():
    problem = "is not a folder"
  elif not os.access(nearest, os.W_OK):
    problem = "is read-only"
  else:
    return
  raise errors.UserError(
    f"{errors.option(name)}={folder} cannot be written, since {nearest} "
    f"{problem}. Choose another place."
  )


def refuse_others(folder: pathlib.Path, *patterns: str) -> None:
  """Refuses an output folder, not yet ours, in which a pattern has a match."""
  if any(file for pattern in patterns for file in folder.glob(pattern)):
    raise errors.UserError(
      f"{folder} holds other files that could be overwritten. Choose another "
      f"{errors.option('output_dir')}."
    )


def make_folder(name: str, folder: pathlib.Path) -> None:
  """Makes a folder to write in, or says why that is impossible."""
  check_folder(name, folder)
  folder.mkdir(parents=True, exist_ok=True)


@contextlib.contextmanager
def locked(
  name: str, folder: pathlib.Path, *, shared: bool = False
) -> Iterator[None]:
  """Makes and locks a folder. A killed process loses its lock.

  Args:
    name: The option that gave it, for messages.
    folder: The folder.
    shared: Whether others who ask for a shared lock get one too.
  """
  make_folder(name, folder)
  with contextlib.ExitStack() as held:
    try:
      if shared:
        import fcntl  # Not on Windows. filelock has exclusive locks only.

        file = held.enter_context((folder / ".lock").open("a+b"))
        fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
      else:
        held.enter_context(filelock.FileLock(folder / ".lock", timeout=0))
    except (filelock.Timeout, BlockingIOError):
      raise errors.UserError(
        f"Another process is writing to {folder}. Wait for it, or choose "
        f"another {errors.option(name)}."
      ) from None
    yield
