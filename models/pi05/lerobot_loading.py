"""Puts π0.5 together from a lerobot folder and its processor files."""

from collections.abc import Callable, Mapping
import dataclasses
import functools
import pathlib
from typing import Any

import numpy as np

from vlatrace_jax import errors
from vlatrace_jax.models import base
from vlatrace_jax.models import options as options_lib
from vlatrace_jax.models.checkpoints import lerobot
from vlatrace_jax.models.checkpoints import places
from vlatrace_jax.models.checkpoints import tensors
from vlatrace_jax.models.pi05 import network
from vlatrace_jax.models.pi05 import policy
from vlatrace_jax.models.pi05 import prompt
from vlatrace_jax.models.pi05 import recipe as recipe_lib
from vlatrace_jax.models.pi05 import statistics
from vlatrace_jax.models.pi05 import torch_weights
from vlatrace_jax.system import files

_FEATURES = {"STATE": ("observation.state", 8), "ACTION": ("action", 7)}
_ENDS = {
  "QUANTILES": ("q01", "q99"),
  "QUANTILE10": ("q10", "q90"),
  "MIN_MAX": ("min", "max"),
  "MEAN_STD": ("mean", "std"),
}
_EPSILON = 1e-8


def open_policy(
  place: places.Place, options: options_lib.Options
) -> policy.Policy:
  """See `models.load`. What is quick to check is checked first."""
  options.allow("tokenizer", "norm_stats", "replan_steps", "pad_state")
  folder = place.folder
  settings = tensors.read_json(folder / "config.json")
  with lerobot.reading(folder):
    if options.encode_only:
      lerobot.require(folder, settings, use_peft=False, use_visual_memory=False)
      config, read = _open_weights(place)
      return policy.encoder(config, read, folder, place.address, options)
    lerobot.require(
      *(folder, settings),
      num_inference_steps=network.FLOW_STEPS,
      min_period=0.004,
      max_period=4.0,
      use_peft=False,
      use_relative_actions=False,
      use_visual_memory=False,
      use_proprioceptive_memory=False,
      rtc_config=None,
    )
    lerobot.check_cameras(folder, settings)
    recipe = recipe_lib.Recipe(
      settings["chunk_size"],
      state_in_prompt=True,
      resize_in_float=True,
      spelled_values=_spelled_values(folder, settings, options),
    )
    replan_steps = options.get("replan_steps", settings["n_action_steps"])
    home = files.user_path("--norm_stats", options.get("norm_stats", folder))
    scales, statistics_file = _read_statistics(home)
  config, read = _open_weights(place)
  tokenizer_file = prompt.find(
    options.get("tokenizer"), folder, config.vocabulary
  )
  return policy.Policy(
    config,
    base.Weights(functools.partial(read, options.dtype)),
    recipe=recipe,
    tokenizer=prompt.Tokenizer(tokenizer_file, config.vocabulary),
    statistics=scales,
    dtype=options.dtype,
    replan_steps=replan_steps,
    origins={
      "checkpoint": place.address,
      "norm_stats": str(statistics_file),
      "tokenizer": str(tokenizer_file),
    },
    published_rates=options.published_rates,
  )


def _open_weights(
  place: places.Place,
) -> tuple[network.Config, Callable[[str], tuple[Any, str]]]:
  stored = torch_weights.canonical(
    tensors.in_shards(place.fetch("model*.safetensors"))
  )
  config = dataclasses.replace(
    torch_weights.config_of(stored, acts=True), exact_time=True
  )
  layout = torch_weights.layout_of(config)
  layout.check(stored, place.address)
  return config, functools.partial(layout.read, stored)


def _spelled_values(
  folder: pathlib.Path,
  settings: Mapping[str, Any],
  options: options_lib.Options,
) -> int:
  # lerobot 0.4.4 padded the state before spelling it out, and 0.7.1 does not.
  # Only the later one writes this entry.
  recent = "use_proprioceptive_memory" in settings
  padded = options.get("pad_state", False if recent else None)
  if padded is None:
    raise errors.UserError(
      f"{folder} is from an older lerobot, which may have padded the state "
      "in the prompt with zeros, and no file says. Pass --pad_state=true if "
      "its processor_pi05.py calls pad_vector, as in 0.4.4, and else false."
    )
  errors.check_switch("pad_state", padded)
  return settings["max_state_dim"] if padded else 0


def _read_statistics(
  folder: pathlib.Path,
) -> tuple[statistics.Statistics, pathlib.Path]:
  step = lerobot.steps(folder).get("normalizer_processor", {})
  if "state_file" not in step:
    raise errors.UserError(
      f"{folder} has no {lerobot.PREPROCESSOR} with statistics. Pass a lerobot "
      "folder that has those of its training as --norm_stats."
    )
  file = folder / step["state_file"]
  stored, scales = tensors.in_file(file), []
  for kind, (feature, width) in _FEATURES.items():
    mode = step["config"]["norm_map"][kind]
    names = [f"{feature}.{end}" for end in _ENDS.get(mode, ())]
    if not names or any(
      name not in stored or stored[name].shape != (width,) for name in names
    ):
      raise errors.UserError(
        f"{file} lacks {mode} statistics of {width} values for {feature}, so "
        "it is not LIBERO's. Pass the right folder as --norm_stats."
      )
    low, high = (stored[name].read().astype(float) for name in names)
    if mode == "MEAN_STD":
      low, high = low - high, low + high + 2 * _EPSILON
    if not (np.isfinite(high - low) & (low <= high)).all():
      raise errors.UserError(f"{file} has unusable statistics for {feature}.")
    high = np.where(high == low, low + _EPSILON, high)
    scales.append(statistics.Quantiles(low, high, epsilon=0.0))
  return statistics.Statistics(*scales), file
