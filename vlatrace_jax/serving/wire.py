"""Reads and writes the msgpack of both protocols.

A client's bytes become plain values only. Arrays and images are decoded when
a field is asked for, so what the server has no use for is never touched.
"""

from collections.abc import Mapping
import io
import itertools
import math
import re
import reprlib
from typing import Any

import msgpack
import numpy as np
from PIL import Image

from vlatrace_jax import errors

SMALLEST_SIDE, LARGEST_SIDE = 8, 2048

_MOST_ITEMS, _LONGEST_TEXT = 10_000, 10_000
_NUMBERS = re.compile(r"[<>|=]?(b1|[iu][1248]|f[248])")


def pack(message: Mapping[str, Any], *, byte_keys: bool = False) -> bytes:
  """Packs a message. openpi writes an array's keys as bytes."""

  def pack_array(array: np.ndarray) -> dict:
    fields = {
      "__ndarray__": True,
      "data": array.tobytes(),
      "dtype": array.dtype.str,
      "shape": array.shape,
    }
    return {
      name.encode() if byte_keys else name: item
      for name, item in fields.items()
    }

  return msgpack.packb(message, default=pack_array)


def unpack(packed: bytes | str) -> "Fields":
  """Reads a message."""
  if isinstance(packed, str):
    raise errors.UserError("The message is text. Send msgpack, as bytes.")
  containers = itertools.count()

  def count_container(container: Any) -> Any:
    # An empty list takes one byte to send, and sixty to hold.
    if next(containers) > _MOST_ITEMS:
      raise ValueError("it has too many lists and maps")
    return container

  try:
    message = msgpack.unpackb(
      packed,
      object_hook=count_container,
      list_hook=count_container,
      max_array_len=min(len(packed), _MOST_ITEMS),
      max_map_len=min(len(packed), _MOST_ITEMS),
    )
  except (ValueError, msgpack.UnpackException) as error:
    reason = str(error) or type(error).__name__
    raise errors.UserError(
      f"The message is not valid msgpack ({reason}). Pack one map, with "
      "arrays as the protocol's own client packs them."
    ) from None
  return Fields(message, "The message")


class Fields:
  """A map from a client. Each reader refuses what is not of its kind."""

  def __init__(self, values: Any, where: str):
    if not isinstance(values, dict):
      raise errors.UserError(f"{where} is {_abbreviate(values)}, not a map.")
    self._values, self._where = values, where

  def __contains__(self, key: str) -> bool:
    return self._values.get(key) is not None

  def get(self, key: str) -> Any:
    """Returns a value as it came, or None."""
    return self._values.get(key)

  def names(self) -> list[str]:
    """Returns its keys."""
    return [key for key in self._values if isinstance(key, str)]

  def inner(self, key: str) -> "Fields":
    """Returns a map."""
    return Fields(self._required(key), repr(key))

  def text(self, key: str) -> str:
    """Returns a text."""
    value = self._required(key)
    if isinstance(value, bytes):
      value = value.decode(errors="replace")
    if not isinstance(value, str) or len(value) > _LONGEST_TEXT:
      raise self._wrong(key, f"a text of at most {_LONGEST_TEXT} characters")
    return value

  def texts(self, key: str) -> tuple[str, ...]:
    """Returns a list of texts."""
    values = self._required(key)
    if not _are_texts(values):
      raise self._wrong(key, "a list of texts")
    return tuple(values)

  def rows(self, key: str) -> tuple[tuple[str, ...], ...]:
    """Returns lists of two or more texts, such as predicates."""
    rows = self._required(key)
    if not (
      isinstance(rows, list)
      and all(_are_texts(row) and row[1:] for row in rows)
    ):
      raise self._wrong(key, "lists of two or more texts")
    return tuple(map(tuple, rows))

  def count(self, key: str) -> int:
    """Returns a whole number that is not negative."""
    value = self._required(key)
    if type(value) is not int or not 0 <= value < 2**32:
      raise self._wrong(key, "a whole number from 0")
    return value

  def switch(self, key: str) -> bool:
    """Returns a boolean, which may have come as 0 or 1."""
    if (value := self._required(key)) not in (False, True):
      raise self._wrong(key, "true or false")
    return bool(value)

  def vector(self, key: str, width: int | None = None) -> np.ndarray:
    """Returns finite numbers, which may have come as a list."""
    value = self._required(key)
    if isinstance(value, list) and all(
      type(item) in (int, float) for item in value
    ):
      vector = np.array(value, float)
    else:
      vector = self.array(key).astype(float)
    if vector.shape != (width or vector.size,) or not np.isfinite(vector).all():
      raise errors.UserError(
        f"{key!r} has shape {vector.shape}, and must be {width or 'a row of'} "
        "finite numbers."
      )
    return vector

  def array(self, key: str) -> np.ndarray:
    """Returns an array of numbers, or a decoded image."""
    value = self._required(key)
    if not isinstance(value, dict):
      raise self._wrong(key, "an array")
    fields = {
      name.decode(errors="replace") if isinstance(name, bytes) else name: item
      for name, item in value.items()
    }
    data, dtype, shape = map(fields.get, ("data", "dtype", "shape"))
    if not isinstance(data, bytes):
      raise self._wrong(key, "an array")
    if "__image__" in fields and fields.get("format") != "raw":
      return _decode_image(key, data)
    if not (isinstance(dtype, str) and _NUMBERS.fullmatch(dtype)):
      raise errors.UserError(
        f"{key!r} has the dtype {_abbreviate(dtype)}. Only arrays of plain "
        "numbers are read."
      )
    if not (
      isinstance(shape, list)
      and len(shape) <= 4
      and all(type(side) is int and side > 0 for side in shape)
      and math.prod(shape) * np.dtype(dtype).itemsize == len(data)
    ):
      raise errors.UserError(
        f"{key!r} has {len(data)} bytes, which do not fill the shape "
        f"{_abbreviate(shape)} with {dtype}."
      )
    array = np.frombuffer(data, dtype).reshape(shape)
    return array.astype(array.dtype.newbyteorder("="), copy=False)

  def _required(self, key: str) -> Any:
    if key not in self:
      raise errors.UserError(
        f"{self._where} has no {key!r}. It has "
        f"{_abbreviate(list(self._values))}."
      )
    return self._values[key]

  def _wrong(self, key: str, kind: str) -> errors.UserError:
    value = _abbreviate(self._values[key])
    return errors.UserError(f"{key!r} is {value}, and must be {kind}.")


def _decode_image(key: str, data: bytes) -> np.ndarray:
  try:
    with Image.open(io.BytesIO(data), formats=("PNG", "JPEG")) as image:
      if max(image.size) <= LARGEST_SIDE:  # Known before it is decoded.
        return np.asarray(image)
  except (OSError, ValueError, SyntaxError, Image.DecompressionBombError):
    pass
  raise errors.UserError(
    f"{key!r} is no PNG or JPEG image of at most {LARGEST_SIDE} pixels a side."
  )


def _are_texts(values: Any) -> bool:
  return isinstance(values, list) and all(
    isinstance(item, str) for item in values
  )


def _abbreviate(value: Any) -> str:
  short = reprlib.Repr()
  short.maxlevel, short.maxlist, short.maxstring = 2, 12, 60
  return short.repr(value)
