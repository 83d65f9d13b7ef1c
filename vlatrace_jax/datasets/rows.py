"""Reads one episode's rows from a Parquet file that may hold many."""

from collections.abc import Iterator, Sequence
import io
import pathlib

import numpy as np
from PIL import Image
import pyarrow
from pyarrow import parquet

# Images are decoded from the file in batches this small, to bound memory.
_IMAGES_AT_ONCE = 16
_BUFFER_BYTES = 1 << 20


def numbers(
  file: pathlib.Path, episode: int, columns: Sequence[str]
) -> dict[str, np.ndarray]:
  """Returns an episode's values in some columns, by `frame_index`."""
  columns = ["episode_index", "frame_index", *columns]
  with parquet.ParquetFile(file) as opened:
    _require(opened, columns)
    table = opened.read_row_groups(_groups_with(opened, episode), columns)
  table = table.filter(table["episode_index"].to_numpy() == episode)
  table = table.sort_by("frame_index")
  return {name: _as_array(table[name]) for name in columns}


def images(
  file: pathlib.Path, episode: int, steps: Sequence[int], column: str
) -> list[np.ndarray]:
  """Returns the images that some of an episode's rows hold, as RGB bytes."""
  found: dict[int, np.ndarray] = {}
  with parquet.ParquetFile(file, buffer_size=_BUFFER_BYTES) as opened:
    for step, stored in _cells(opened, episode, column):
      if step in steps:
        if not (content := stored["bytes"].as_py()):
          raise ValueError(f"{column} holds a file's name but not its image")
        found[step] = np.array(Image.open(io.BytesIO(content)).convert("RGB"))
        if len(found) == len(steps):
          break
  return [found[step] for step in steps]


def _cells(
  opened: parquet.ParquetFile, episode: int, column: str
) -> Iterator[tuple[int, pyarrow.Scalar]]:
  """Yields each of an episode's steps with its cell in a column."""
  columns = ["episode_index", "frame_index", column]
  _require(opened, columns)
  for batch in opened.iter_batches(
    _IMAGES_AT_ONCE, _groups_with(opened, episode), columns
  ):
    steps = batch["frame_index"].to_pylist()
    for row in np.flatnonzero(batch["episode_index"].to_numpy() == episode):
      yield steps[row], batch[column][row]


def _require(opened: parquet.ParquetFile, columns: Sequence[str]) -> None:
  for name in columns:  # Left to itself, pyarrow skips an unknown column.
    if name not in opened.schema_arrow.names:
      raise KeyError(name)


def _groups_with(opened: parquet.ParquetFile, episode: int) -> list[int]:
  """Returns the row groups that may hold an episode, by their statistics."""
  column = [leaf.path for leaf in opened.schema].index("episode_index")
  groups = []
  for group in range(opened.num_row_groups):
    known = opened.metadata.row_group(group).column(column).statistics
    if not (known and known.has_min_max) or known.min <= episode <= known.max:
      groups.append(group)
  return groups


def _as_array(column: pyarrow.ChunkedArray) -> np.ndarray:
  """Returns `[rows]` for a column of numbers, or `[rows, values]` for lists."""
  values = column.to_numpy()
  return np.stack(values) if values.dtype == object and len(values) else values
