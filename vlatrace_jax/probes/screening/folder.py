"""A screen's folder: its observations, and the changes measured so far."""

import pathlib

import numpy as np

from vlatrace_jax.storage import artifacts
from vlatrace_jax.storage import folder as folder_lib

FORMAT_VERSION = 1
PROBE = "screen"
OBSERVATIONS, CHANGES, RANKING = (
  "observations.npz",
  "changes.npz",
  "ranking.csv",
)


def open_screen(path: pathlib.Path) -> folder_lib.Folder:
  """Opens a screen's folder, which may be new."""
  return folder_lib.open_folder(
    path,
    PROBE,
    FORMAT_VERSION,
    fields=("settings", "origins", "versions"),
    outputs=("*.csv", "*.html", "*.npz"),
  )


def read_arrays(file: pathlib.Path) -> dict[str, np.ndarray]:
  """Returns `OBSERVATIONS` or `CHANGES`, or nothing if it is yet to be made."""
  return artifacts.read_arrays(file) if file.exists() else {}
