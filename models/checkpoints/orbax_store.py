"""Reads the arrays of an Orbax checkpoint, one stored chunk at a time.

Orbax's own restore holds whole float32 arrays beside their converted copies,
and fills a missing chunk with zeros unless the writer said otherwise. So the
arrays are read through TensorStore, which Orbax writes with.
"""

import hashlib
import itertools
import json
import pathlib
from typing import Any

import jax.numpy as jnp
import numpy as np
import tensorstore

from vlatrace_jax import errors
from vlatrace_jax import precision

METADATA = "_METADATA"

_SLAB = 2**24  # Values that are checked at once, to bound the memory.


class Store:
  """A folder of named arrays.

  Attributes:
    place: The folder.
    shapes: Each array's shape, by its path joined with `/`.
  """

  def __init__(self, folder: pathlib.Path):
    self.place = folder
    try:
      metadata = json.loads((folder / METADATA).read_bytes())
      paths = [
        [str(part["key"]) for part in leaf["key_metadata"]]
        for leaf in metadata["tree_metadata"].values()
        if not leaf["value_metadata"].get("skip_deserialize")
      ]
      context = tensorstore.Context()
      opening = {
        "/".join(path): tensorstore.open(
          self._spec(".".join(path), metadata), read=True, context=context
        )
        for path in paths
      }
      self._arrays = {name: future.result() for name, future in opening.items()}
    except (ValueError, KeyError, TypeError, AttributeError) as error:
      raise self._damaged("its index", error) from None
    self.shapes = {name: array.shape for name, array in self._arrays.items()}

  def read(self, name: str, dtype: Any) -> tuple[np.ndarray, bytes]:
    """Returns an array as `dtype`, and a digest of it as it is stored."""
    stored = self._arrays[name]
    if not jnp.issubdtype(stored.dtype.numpy_dtype, jnp.floating):
      raise errors.UserError(
        f"{name} in {self.place} holds {stored.dtype.name} values. Use a "
        "checkpoint that is not quantized."
      )
    array = precision.aligned_empty(stored.shape, dtype)
    digest = hashlib.sha256()
    sides: Any = stored.chunk_layout.read_chunk.shape
    spans = [
      [slice(start, min(start + side, size)) for start in range(0, size, side)]
      for size, side in zip(stored.shape, sides, strict=True)
    ]
    for region in itertools.product(*spans):
      try:
        chunk = stored[region].read().result()
      except ValueError as error:
        raise self._damaged(name, error) from None
      flat = chunk.reshape(-1)
      digest.update(flat.view(np.uint8).data)
      slabs = (flat[i : i + _SLAB] for i in range(0, flat.size, _SLAB))
      if not all(np.isfinite(slab).all() for slab in slabs):
        raise errors.UserError(
          f"{name} in {self.place} holds NaN or infinity, as after a "
          "training run diverges. Use an earlier step."
        )
      array[region] = chunk
      del chunk, flat
    return array, digest.digest()

  def _spec(self, key: str, metadata: dict[str, Any]) -> dict[str, Any]:
    place = {"driver": "file", "path": f"{self.place}/"}
    if not (self.place / key).is_dir():
      place = {"driver": "ocdbt", "base": place}  # type: ignore[dict-item]
    return {
      "driver": "zarr3" if metadata.get("use_zarr3") else "zarr",
      "kvstore": place,
      "path": key,
      # Older writers left out chunks of zeros. For any other, a gap is damage.
      "fill_missing_data_reads": not metadata.get(
        "store_array_data_equal_to_fill_value"
      ),
    }

  def _damaged(self, part: str, error: Exception) -> errors.UserError:
    reason = str(error).partition(" [")[0][:400]
    return errors.UserError(
      f"The checkpoint {self.place} is truncated or damaged: {part} cannot "
      f"be read ({reason}). Copy or download it again."
    )
