"""What lerobot's `config.json` and processor files say about a policy."""

from collections.abc import Iterator, Mapping
import contextlib
import dataclasses
import pathlib
from typing import Any

import numpy as np

from vlatrace_jax import errors
from vlatrace_jax import robot
from vlatrace_jax.models.checkpoints import tensors

PREPROCESSOR = "policy_preprocessor.json"
POSTPROCESSOR = "policy_postprocessor.json"
STATE, ACTION = "observation.state", "action"
EPSILON = 1e-8

_STATISTICS_OF_MODE = {
  "QUANTILES": ("q01", "q99"),
  "QUANTILE10": ("q10", "q90"),
  "MIN_MAX": ("min", "max"),
  "MEAN_STD": ("mean", "std"),
}


@dataclasses.dataclass(frozen=True)
class Scaling:
  """How lerobot normalizes one feature.

  Attributes:
    mode: Its `NormalizationMode`.
    first: The mean, or the value that maps to -1.
    second: The standard deviation, or the value that maps to 1.
    epsilon: Keeps a constant value from being divided by zero.
  """

  mode: str
  first: np.ndarray
  second: np.ndarray
  epsilon: float = EPSILON

  def normalize(self, values: np.ndarray) -> np.ndarray:
    """Maps the robot's units to the network's."""
    if self.mode == "MEAN_STD":
      return (values - self.first) / (self.second + self.epsilon)
    return 2 * (values - self.first) / self._span - 1

  def unnormalize(self, values: np.ndarray) -> np.ndarray:
    """Maps the network's units to the robot's."""
    if self.mode == "MEAN_STD":
      return values * self.second + self.first
    return (values + 1) / 2 * self._span + self.first

  @property
  def _span(self) -> np.ndarray:
    span = self.second - self.first
    return np.where(span == 0, self.epsilon, span)


class Normalizer:
  """The step of a processor that holds statistics.

  lerobot follows these steps, not the `normalization_mapping` of the config.

  Attributes:
    file: Its statistics, or None if it has none.
  """

  def __init__(self, folder: pathlib.Path, step: Mapping[str, Any]):
    self._config = step.get("config", {})
    self.file = folder / step["state_file"] if "state_file" in step else None
    self._stored = tensors.in_file(self.file) if self.file else {}

  @classmethod
  def of_observations(cls, folder: pathlib.Path) -> "Normalizer":
    """Returns the step that scales what a policy is given."""
    return cls(folder, steps(folder).get("normalizer_processor", {}))

  @classmethod
  def of_actions(cls, folder: pathlib.Path) -> "Normalizer":
    """Returns the step that scales what a policy returns."""
    if not (folder / POSTPROCESSOR).exists():  # Training used this one.
      return cls.of_observations(folder)
    found = steps(folder, POSTPROCESSOR)
    return cls(folder, found.get("unnormalizer_processor", {}))

  def mode(self, kind: str) -> str:
    """Returns how features of a kind, such as `STATE`, are to be scaled."""
    return self._config.get("norm_map", {}).get(kind, "IDENTITY")

  def scales(self, feature: str, kind: str) -> bool:
    """Returns whether it changes a feature. Without statistics it does not."""
    has_statistics = feature in self.features
    listed = self._config.get("features", [feature])
    selected = self._config.get("normalize_observation_keys") or [feature]
    applies = kind == "ACTION" or (feature in listed and feature in selected)
    return has_statistics and applies and self.mode(kind) != "IDENTITY"

  def scaling(self, feature: str, kind: str, width: int) -> Scaling | None:
    """Returns how it scales a feature, or None if it leaves that as it is."""
    if not self.scales(feature, kind):
      return None
    mode = self.mode(kind)
    names = [f"{feature}.{end}" for end in _STATISTICS_OF_MODE.get(mode, ())]
    shapes = [
      self._stored[name].shape for name in names if name in self._stored
    ]
    if shapes != [(width,), (width,)]:
      raise errors.UserError(
        f"{self.file} lacks {mode} statistics of {width} values for {feature}. "
        "Restore it, or use the statistics of its training data."
      )
    first, second = (self._stored[name].read().astype(float) for name in names)
    spread = second if mode == "MEAN_STD" else second - first
    if not (np.isfinite(first + second) & (spread >= 0)).all():
      raise errors.UserError(
        f"{self.file} has unusable statistics for {feature}. Restore it."
      )
    return Scaling(mode, first, second, self._config.get("eps", EPSILON))

  @property
  def features(self) -> set[str]:
    """Those that it has statistics of, which are those of the dataset."""
    return {name.rpartition(".")[0] for name in self._stored}

  def width(self, feature: str) -> int | None:
    """Returns how many values a feature's statistics have, if it has any."""
    for first, _ in _STATISTICS_OF_MODE.values():
      if tensor := self._stored.get(f"{feature}.{first}"):
        return tensor.shape[-1] if tensor.shape else 1
    return None

  def ranges(self, feature: str) -> tuple[robot.Range, ...]:
    """Returns where each value lay in the dataset, if its statistics say."""
    for mode in ("QUANTILES", "MIN_MAX"):
      low, high = (
        self._stored.get(f"{feature}.{end}")
        for end in _STATISTICS_OF_MODE[mode]
      )
      if low and high and low.shape == high.shape == (self.width(feature),):
        ends = (end.read().astype(float).tolist() for end in (low, high))
        return tuple(zip(*ends, strict=True))
    return ()


def steps(
  folder: pathlib.Path, processor: str = PREPROCESSOR
) -> dict[str, dict[str, Any]]:
  """Returns a processor's steps by name; none if it has no file."""
  if not (folder / processor).exists():
    return {}
  stored = tensors.read_json(folder / processor)["steps"]
  names = [
    step.get("registry_name") or step.get("class", "") for step in stored
  ]
  for name in set(names) - {"device_processor"}:
    if names.count(name) > 1:
      raise errors.UserError(
        f"{folder / processor} has the step {name} twice, which cannot be run."
      )
  return dict(zip(names, stored, strict=True))


def require(
  folder: pathlib.Path, settings: Mapping[str, Any], **values: Any
) -> None:
  """Refuses a config that sets any of these to something else."""
  for name, value in values.items():
    if settings.get(name, value) != value:
      raise errors.UserError(
        f"{folder / 'config.json'} sets {name} to {settings[name]!r}, and only "
        f"{value!r} can be run."
      )


def image_features(settings: Mapping[str, Any]) -> list[str]:
  """Returns the images that a config lists, the always empty ones too."""
  features = settings["input_features"]
  return [name for name in features if features[name]["type"] == "VISUAL"]


def check_images_unscaled(
  folder: pathlib.Path, settings: Mapping[str, Any]
) -> None:
  """Refuses a checkpoint whose images are scaled by a data set's statistics."""
  normalizer = Normalizer.of_observations(folder)
  for feature in image_features(settings):
    if normalizer.scales(feature, "VISUAL"):
      raise errors.UserError(
        f"{folder / PREPROCESSOR} scales {feature} by its data set's "
        "statistics. Only a checkpoint with IDENTITY for VISUAL can be run."
      )


@contextlib.contextmanager
def reading(folder: pathlib.Path) -> Iterator[None]:
  """Turns a missing or odd entry of its JSON files into a named error."""
  try:
    yield
  except (KeyError, TypeError, IndexError, AttributeError) as error:
    raise errors.UserError(
      f"The JSON files in {folder} are not as lerobot writes them ({error!r}). "
      "Restore them from the checkpoint."
    ) from None
