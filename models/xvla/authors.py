"""X-VLA as its authors publish it, described as lerobot would describe it."""

from collections.abc import Mapping
import pathlib
from typing import Any

from vlatrace_jax import errors
from vlatrace_jax.models.checkpoints import tensors
from vlatrace_jax.models.xvla import network

_PICTURES = "preprocessor_config.json"
_TRAINED_SIZE = {"height": 224, "width": 224}


def wrote(settings: Mapping[str, Any]) -> bool:
  """Returns whether a `config.json` is theirs."""
  return "type" not in settings and "num_actions" in settings


def as_lerobot(folder: pathlib.Path, settings: Mapping[str, Any]) -> dict:
  """Adds what their processor and their clients hold as constants."""
  file = folder / _PICTURES
  pictures = tensors.read_json(file) if file.exists() else {}
  if pictures.get("size", _TRAINED_SIZE) != _TRAINED_SIZE:
    raise errors.UserError(
      f"{file} has the size {pictures['size']}, and only X-VLA's own 224 by "
      "224 pixels can be run."
    )
  return {
    **settings,
    "chunk_size": settings["num_actions"],
    "n_action_steps": settings["num_actions"],
    "max_state_dim": network.ACTION_WIDTH,
    "num_denoising_steps": 10,
    "tokenizer_name": "facebook/bart-large",
    "tokenizer_max_length": 50,
    "resize_imgs_with_padding": [*_TRAINED_SIZE.values()],
    "normalization_mapping": {"ACTION": "IDENTITY"},
    "input_features": {it: {"type": "VISUAL"} for it in network.CAMERAS},
    "num_image_views": 3,
    "empty_cameras": 0,
  }
