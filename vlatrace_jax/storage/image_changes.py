"""How much a condition, such as a mask, changed what the policy was shown."""

from collections.abc import Iterable
import dataclasses
import pathlib

import numpy as np

from vlatrace_jax.runtime import querying
from vlatrace_jax.runtime import rollout
from vlatrace_jax.storage import artifacts
from vlatrace_jax.storage import store
from vlatrace_jax.system import files

FOLDER = "image_changes"
# A pixel counts as changed if one of its channels moves by more than this.
VISIBLE_LEVELS = 25


class Writer(artifacts.ArtifactWriter):
  """Measures each task's first trial. That is not worth a replay."""

  def attach(
    self,
    key: store.Key,
    episode: rollout.Episode,
    context: artifacts.RolloutContext,
  ) -> rollout.Episode:
    """See `ArtifactWriter`."""
    if key.trial or not episode.condition.changes_frames:
      return episode
    by_call: list[np.ndarray] = []
    self._running[key] = by_call

    def observe(step: int, query: querying.Query) -> None:
      by_camera = [
        _measure(image, query.shown.images[camera])
        for camera, image in query.frame.images.items()
      ]
      by_call.append(np.mean(by_camera, axis=0))

    return dataclasses.replace(episode, observers=(*episode.observers, observe))

  def _write(self, entry: store.Entry, by_call: list[np.ndarray]) -> None:
    if by_call:
      shares, levels = np.transpose(by_call)
      arrays = {"changed_pixels": shares, "mean_change": levels}
      files.write_arrays(_file(self._folder, entry.key), arrays)


def read(
  folder: pathlib.Path, keys: Iterable[store.Key]
) -> list[dict[str, np.ndarray]]:
  """Returns the measures of those episodes that have any, for each call."""
  candidates = [_file(folder, key) for key in keys if not key.trial]
  return [artifacts.read_arrays(file) for file in candidates if file.exists()]


def _measure(before: np.ndarray, after: np.ndarray) -> tuple[float, float]:
  if before.shape != after.shape:  # Its pixels cannot be paired.
    return np.nan, np.nan
  levels = np.abs(after.astype(np.float32) - before)
  return (levels.max(axis=-1) > VISIBLE_LEVELS).mean(), levels.mean()


def _file(folder: pathlib.Path, key: store.Key) -> pathlib.Path:
  return folder / FOLDER / f"{artifacts.stem(key)}.npz"
