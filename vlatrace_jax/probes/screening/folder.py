"""A screen's folder: its observations, and the changes measured so far."""

from collections.abc import Mapping
import json
import pathlib
from typing import Any

import numpy as np

from vlatrace_jax import errors
from vlatrace_jax.storage import artifacts
from vlatrace_jax.storage import store
from vlatrace_jax.system import files

FORMAT_VERSION = 1
PROBE = "screen"
OBSERVATIONS, CHANGES, RANKING = (
  "observations.npz",
  "changes.npz",
  "ranking.csv",
)


def read_manifest(path: pathlib.Path) -> dict[str, Any]:
  """Returns a folder's manifest, or nothing if the folder is new."""
  file = path / store.MANIFEST
  if not file.exists():
    files.refuse_others(path, "*.csv", "*.html", "*.npz")
    return {}
  try:
    stored = json.loads(file.read_bytes())
    if stored["probe"] == PROBE and stored["format_version"] <= FORMAT_VERSION:
      return stored
  except (ValueError, KeyError, TypeError):
    pass
  raise errors.UserError(
    f"{file} is damaged, is not of `vlatrace screen`, or is of a later "
    "release. Restore it, or name another folder."
  )


def write_manifest(path: pathlib.Path, fields: Mapping[str, Any]) -> None:
  """Publishes it."""
  manifest = {"format_version": FORMAT_VERSION, "probe": PROBE, **fields}
  files.write_text(path / store.MANIFEST, json.dumps(manifest, indent=1) + "\n")


def read_arrays(file: pathlib.Path) -> dict[str, np.ndarray]:
  """Returns `OBSERVATIONS` or `CHANGES`, or nothing if it is yet to be made."""
  return artifacts.read_arrays(file) if file.exists() else {}
