"""Notices what a program has changed in a network since it was read."""

import hashlib
from typing import Any
import weakref

import jax
import numpy as np


class Tracked:
  """A network, and which arrays it held when it was read.

  A JAX array never changes, so every edit puts another array in its place. Only
  those are hashed, and a network that nobody has edited costs nothing.

  Attributes:
    network: It may be edited in place.
  """

  def __init__(self, network: Any, stored_digest: str):
    self.network, self._stored_digest = network, stored_digest
    self._structure = jax.tree.structure(network)
    # Weak, so that an array which has been replaced is freed.
    self._originals = {
      name: weakref.ref(leaf) for name, leaf in _leaves(network).items()
    }
    self._hashed: dict[str, tuple[weakref.ref[jax.Array], str]] = {}

  @property
  def is_changed(self) -> bool:
    """Whether it is no longer the stored network."""
    return bool(self._changes())

  @property
  def digest(self) -> str:
    """That of the stored weights, or of them and the changes."""
    if changes := self._changes():
      text = repr([self._stored_digest, *changes])
      return hashlib.sha256(text.encode()).hexdigest()
    return self._stored_digest

  def _changes(self) -> list[str]:
    changes = []
    for name, leaf in _leaves(self.network).items():
      original = self._originals[name]() if name in self._originals else None
      if leaf is original:
        continue
      content = self._content_of(name, leaf)
      # A program that kept the original may have put a copy of it back.
      if original is None or content != _content(original):
        changes.append(f"{name} {content}")
    structure: Any = jax.tree.structure(self.network)
    if structure != self._structure:
      changes.append(str(structure))
    return changes

  def _content_of(self, name: str, leaf: Any) -> str:
    if not isinstance(leaf, jax.Array):  # NumPy's arrays do change in place.
      return _content(leaf)
    if name not in self._hashed or self._hashed[name][0]() is not leaf:
      self._hashed[name] = weakref.ref(leaf), _content(leaf)
    return self._hashed[name][1]


def _leaves(network: Any) -> dict[str, Any]:
  return {
    jax.tree_util.keystr(path, simple=True, separator="/"): leaf
    for path, leaf in jax.tree.leaves_with_path(network)
  }


def _content(leaf: Any) -> str:
  array = np.asarray(leaf)
  digest = hashlib.sha256(np.ravel(array).view(np.uint8).data).hexdigest()
  return f"{array.dtype.name}{list(array.shape)} {digest}"
