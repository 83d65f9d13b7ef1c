"""How a lerobot fine-tune of X-VLA scales its state and actions, if it does."""

from collections.abc import Mapping
import hashlib
import pathlib
from typing import Any, NamedTuple

import numpy as np

from vlatrace_jax import errors
from vlatrace_jax.models.checkpoints import lerobot
from vlatrace_jax.models.xvla import network


class Scalings(NamedTuple):
  """Both scalings. The released checkpoints have neither."""

  state: lerobot.Scaling | None = None
  actions: lerobot.Scaling | None = None

  def normalize_state(self, state: np.ndarray) -> np.ndarray:
    """Maps both arms' state to the network's units."""
    return self.state.normalize(state) if self.state else state

  def unnormalize_actions(self, actions: np.ndarray) -> np.ndarray:
    """Maps a chunk for both arms to the robot's units."""
    return self.actions.unnormalize(actions) if self.actions else actions

  def digest(self) -> str:
    """Returns a digest of the modes and numbers."""
    parts = [
      scaling
      and (scaling.mode, scaling.first.tolist(), scaling.second.tolist())
      for scaling in self
    ]
    return hashlib.sha256(repr(parts).encode()).hexdigest()


def check_present(folder: pathlib.Path, settings: Mapping[str, Any]) -> None:
  """Refuses a checkpoint that has lost the processors which scale it."""
  wants_statistics = set(settings["normalization_mapping"].values()) - {
    "IDENTITY"
  }
  if wants_statistics and not (folder / lerobot.PREPROCESSOR).exists():
    raise errors.UserError(
      f"{folder / 'config.json'} normalizes with statistics, which would be in "
      f"{lerobot.PREPROCESSOR} and its files. Restore those."
    )


def read(folder: pathlib.Path, settings: Mapping[str, Any]) -> Scalings:
  """Returns what a checkpoint's processors do, whatever its config says."""
  check_present(folder, settings)
  lerobot.check_images_unscaled(folder, settings)
  observations = lerobot.Normalizer.of_observations(folder)
  actions = lerobot.Normalizer.of_actions(folder)
  return Scalings(
    state=observations.scaling(lerobot.STATE, "STATE", network.ACTION_WIDTH),
    actions=actions.scaling(lerobot.ACTION, "ACTION", network.ACTION_WIDTH),
  )
