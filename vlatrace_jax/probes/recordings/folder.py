"""The folder of a study on a dataset: its files, and how it resumes."""

from collections.abc import Mapping
import pathlib
from typing import Any

import numpy as np

from vlatrace_jax import errors
from vlatrace_jax.storage import artifacts
from vlatrace_jax.storage import folder as folder_lib
from vlatrace_jax.system import files

KIND, FORMAT_VERSION = "data", 1
# The names of its array files, beside one for each condition's digest.
FRAMES, VIEWS, ATTENTION, OCCLUDER = "frames", "views", "attention", "occluder"

# The groups of conditions, which are the sections of the report.
REFERENCE, CAMERAS, STATE, INSTRUCTION, KNOCKOUTS = (
  "reference",
  "cameras",
  "state",
  "instruction",
  "knockouts",
)
PERTURBATIONS = "perturbations"
# The labels of the conditions that findings single out.
OTHER_NOISE, SWAP_ALL = "other_noise", "swap_all"
SWAP_STATE, KEEP_STATE = "swap_state", "swap_all_but_state"
SWAP_CAMERA = "swap_camera={}"
SWAP_INSTRUCTION, UNRELATED_INSTRUCTION = "swap_instruction", "unrelated"

_FIELDS = ("settings", "origins", "versions", "dataset", "conditions")


class Folder:
  """A manifest, and the arrays that are stored beside it.

  Attributes:
    path: Where it is.
    manifest: The content of `manifest.json`.
  """

  def __init__(self, path: pathlib.Path):
    self._stored = folder_lib.open_folder(
      path, KIND, FORMAT_VERSION, fields=_FIELDS
    )
    self.path, self.manifest = path, self._stored.manifest

  def begin(self, settings: Mapping[str, Any], **facts: Any) -> None:
    """Records how it is made, or refuses settings other than the stored."""
    # A run that was refused before it stored anything binds nobody.
    stored = self.manifest["settings"] if self.has(FRAMES) else settings
    if changed := errors.changed_flags(stored, settings):
      raise errors.UserError(
        f"{self.path} holds results that were made otherwise: {changed}. "
        f"Restore that, or choose another {errors.option('output_dir')}."
      )
    self.manifest |= {"settings": dict(settings), **facts}
    self.manifest.setdefault("conditions", {})
    self._stored.save()

  def list_condition(self, label: str, about: Mapping[str, str]) -> None:
    """Adds a condition, whose arrays are stored, to the report."""
    if self.manifest["conditions"].get(label) != about:
      self.manifest["conditions"][label] = dict(about)
      self._stored.save()

  def has(self, name: str) -> bool:
    """Returns whether some arrays are stored."""
    return self._file(name).exists()

  def read(self, name: str) -> dict[str, np.ndarray]:
    """Returns some stored arrays."""
    return artifacts.read_arrays(self._file(name))

  def write(self, name: str, arrays: Mapping[str, Any]) -> None:
    """Stores some arrays, whole or not at all."""
    files.write_arrays(self._file(name), arrays, compressed=True)

  def _file(self, name: str) -> pathlib.Path:
    return self.path / "arrays" / f"{pathlib.PurePath(name).name}.npz"
