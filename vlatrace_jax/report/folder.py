"""A folder that holds only a report, which the next one replaces whole."""

from collections.abc import Iterator
import contextlib
import pathlib
import tempfile

from vlatrace_jax.system import files

# It lists the report's files, one a line. Earlier releases left it empty.
_MARKER = ".vlatrace-report"
# How they named the files of a report on several runs.
_UNLISTED = "**/run[0-9]*_*.*"


@contextlib.contextmanager
def claimed(folder: pathlib.Path) -> Iterator[None]:
  """Locks a folder for reports, and refuses one that holds anything else."""
  if not (folder / _MARKER).exists():
    files.refuse_others(folder, "[!.]*")
  with files.locked("output_dir", folder):
    if not (folder / _MARKER).exists():
      files.write_text(folder / _MARKER, "\n")
    yield


@contextlib.contextmanager
def replacing(folder: pathlib.Path) -> Iterator[pathlib.Path]:
  """Yields where to write a report, which then replaces a `claimed` folder's.

  Args:
    folder: Files that its user has added stay.
  """
  with tempfile.TemporaryDirectory(prefix=".new", dir=folder) as name:
    scratch = pathlib.Path(name)
    yield scratch
    new = sorted(
      file.relative_to(scratch) for file in scratch.rglob("*") if file.is_file()
    )
    listed = (folder / _MARKER).read_text(encoding="utf-8")
    old = [folder / line for line in listed.splitlines() if line]
    for file in old if listed else folder.glob(_UNLISTED):
      # The names come from a file, so they could point anywhere.
      is_inside = file.resolve().is_relative_to(folder.resolve())
      if is_inside and not file.is_relative_to(scratch):
        file.unlink(missing_ok=True)
    files.write_text(folder / _MARKER, "".join(f"{file}\n" for file in new))
    for file in new:
      (folder / file).parent.mkdir(exist_ok=True)
      (scratch / file).replace(folder / file)
