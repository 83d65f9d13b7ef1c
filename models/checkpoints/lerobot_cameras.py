"""Which cameras a lerobot policy was trained on, and under which names.

lerobot renames a dataset's images, and feeds those that the config lists in the
config's order. A listed one that the dataset lacks is masked or left out. A
fine-tune keeps its base model's list, so the list alone does not say.
"""

from collections.abc import Mapping
import logging
import pathlib
import re
from typing import Any

from vlatrace_jax import errors
from vlatrace_jax.models.checkpoints import lerobot

# The names in the configs of lerobot's base models.
_PLACEHOLDER = re.compile(r"\w+_0_rgb|camera\d|image3")

_log = logging.getLogger(__name__)


def find(
  folder: pathlib.Path, settings: Mapping[str, Any]
) -> list[tuple[str, ...]]:
  """Returns the names of each camera in token order, its dataset's first."""
  step = lerobot.steps(folder).get("rename_observations_processor", {})
  rename_map = step.get("config", {}).get("rename_map") or {}
  listed = [
    feature
    for feature in lerobot.image_features(settings)
    if not _short(feature).startswith("empty_camera")
  ]
  # Statistics are saved for every camera of the dataset, under its old name or
  # its new one.
  in_dataset = {
    *rename_map.values(),
    *lerobot.Normalizer.of_observations(folder).features - rename_map.keys(),
  }
  is_known = not in_dataset.isdisjoint(listed)

  found, left_out = [], []
  for feature in listed:
    names = [old for old, new in rename_map.items() if new == feature]
    if feature not in rename_map:
      names.append(feature)
    is_unused = is_known and feature not in in_dataset
    if names and not (is_unused and _PLACEHOLDER.fullmatch(_short(feature))):
      found.append(tuple(map(_short, names)))
    else:
      left_out.append(_short(feature))
  if not found:
    raise errors.UserError(
      f"{folder / 'config.json'} lists no camera that its rename_map leaves "
      f"in use. Name them with {errors.option('camera_names')}."
    )
  if left_out:
    _log.warning(
      "%s lists %s, for which its processors show no camera of its dataset. So "
      "it reads only %s. If that is wrong, pass %s.",
      folder / "config.json",
      " and ".join(left_out),
      " and ".join(names[0] for names in found),
      errors.option("camera_names"),
    )
  return found


def _short(feature: str) -> str:
  """Returns a camera's name as frames have it."""
  return feature.removeprefix("observation.images.")
