"""Opens π0.5 from a lerobot folder and its processor files."""

from collections.abc import Mapping
import dataclasses
import logging
import pathlib
from typing import Any

import numpy as np

from vlatrace_jax import errors
from vlatrace_jax.models import options as options_lib
from vlatrace_jax.models.checkpoints import lerobot
from vlatrace_jax.models.checkpoints import places
from vlatrace_jax.models.checkpoints import tensors
from vlatrace_jax.models.pi05 import loading
from vlatrace_jax.models.pi05 import network
from vlatrace_jax.models.pi05 import policy
from vlatrace_jax.models.pi05 import recipe as recipe_lib
from vlatrace_jax.models.pi05 import statistics as statistics_lib
from vlatrace_jax.models.pi05 import torch_weights
from vlatrace_jax.system import files

_STATE_WIDTH, _ACTION_WIDTH = 8, 7
_TRAINING_CONFIG = "train_config.json"
# lerobot's published LIBERO rates are with this many actions of each chunk.
_EVALUATED_REPLAN_STEPS = 10

_log = logging.getLogger(__name__)


def open_policy(
  place: places.Place, options: options_lib.Options
) -> policy.Policy:
  """See `models.load`. Small files are checked before weights are fetched."""
  folder = place.folder
  settings = tensors.read_json(folder / "config.json")
  lerobot.require(folder, settings, use_peft=False, use_visual_memory=False)
  if options.encode_only:
    return loading.make_encoder(_find_weights(place), options)
  lerobot.require(
    folder,
    settings,
    num_inference_steps=network.FLOW_STEPS,
    min_period=0.004,
    max_period=4.0,
    use_relative_actions=False,
    use_proprioceptive_memory=False,
    rtc_config=None,
  )
  if options.fine_tuned is not None:
    return loading.make_like_fine_tuned(_find_weights(place), options)
  with lerobot.reading(folder):
    home = files.user_path("norm_stats", options.get("norm_stats", folder))
    statistics, statistics_file = _read_statistics(home)
    lerobot.check_cameras(folder, settings)
    lerobot.check_images_unscaled(folder, settings)
    padded = _pads_state(folder, settings, options)
    recipe = recipe_lib.Recipe(
      action_horizon=settings["chunk_size"],
      state_in_prompt=True,
      resize_in_float=True,
      padded_state_width=settings["max_state_dim"] if padded else 0,
    )
    stored_replan_steps = settings["n_action_steps"]
  model = loading.make_policy(
    _find_weights(place),
    options,
    recipe=recipe,
    statistics=statistics,
    replan_steps=options.get("replan_steps", stored_replan_steps),
    norm_stats=statistics_file,
  )
  if not options.given("replan_steps"):
    if model.description.replan_steps != stored_replan_steps:
      model.changed_defaults = {"replan_steps": stored_replan_steps}
    elif stored_replan_steps > _EVALUATED_REPLAN_STEPS:
      _log.warning(
        "%s executes %d actions of each chunk, as its config says. lerobot's "
        "published LIBERO rates are with %d, and long chunks score far lower. "
        "Choose with %s.",
        place.address,
        stored_replan_steps,
        _EVALUATED_REPLAN_STEPS,
        errors.option("replan_steps"),
      )
  return model


def _find_weights(place: places.Place) -> loading.Stored:
  weights = torch_weights.canonical(
    tensors.in_shards(place.fetch("model*.safetensors"))
  )
  config = torch_weights.config_of(weights, acts=True)
  return loading.from_torch(
    weights,
    dataclasses.replace(config, exact_time=True),
    address=place.address,
    folder=place.folder,
  )


def _pads_state(
  folder: pathlib.Path,
  settings: Mapping[str, Any],
  options: options_lib.Options,
) -> bool:
  """Returns whether the prompt has the state padded with zeros.

  lerobot stopped padding in 0.5.0, and no file holds its version. Entries that
  were added later give the version away.
  """
  training_file = folder / _TRAINING_CONFIG
  training = tensors.read_json(training_file) if training_file.exists() else {}
  is_recent = (
    "cudnn_deterministic" in training  # Since 0.5.0.
    or "use_relative_actions" in settings  # Since 0.5.1.
    or "use_proprioceptive_memory" in settings
  )
  if is_recent and not options.given("pad_state"):
    return False
  padded = options.get("pad_state")
  if padded is None:
    raise errors.UserError(
      f"{folder} seems to be from lerobot 0.5.0 or earlier. Up to 0.4.4, "
      "lerobot padded the state in the prompt with zeros, and the wrong prompt "
      f"can fail every episode. Pass {errors.option('pad_state')}=true if it "
      "was trained with 0.4.4 or earlier, and else false."
    )
  errors.check_switch("pad_state", padded)
  return padded


def _read_statistics(
  folder: pathlib.Path,
) -> tuple[statistics_lib.Statistics, pathlib.Path]:
  observations = lerobot.Normalizer.of_observations(folder)
  actions = lerobot.Normalizer.of_actions(folder)
  if observations.file is None:
    raise options_lib.NotFineTunedError(
      f"{folder} has no {lerobot.PREPROCESSOR} with statistics. Pass a lerobot "
      "folder that has those of its training as "
      f"{errors.option('norm_stats')}."
    )
  statistics = statistics_lib.Statistics(
    state=_bounds(observations, lerobot.STATE, "STATE", _STATE_WIDTH),
    actions=_bounds(actions, lerobot.ACTION, "ACTION", _ACTION_WIDTH),
  )
  return statistics, observations.file


def _bounds(
  normalizer: lerobot.Normalizer, feature: str, kind: str, width: int
) -> statistics_lib.Quantiles:
  """Returns the values that a feature's scaling maps to -1 and 1."""
  scaling = normalizer.scaling(feature, kind, width)
  if scaling is None:
    if normalizer.file is None or normalizer.mode(kind) != "IDENTITY":
      raise errors.UserError(
        f"The checkpoint's processors hold no statistics for {feature}, which "
        "π0.5 is trained with. Pass a lerobot folder that has them as "
        f"{errors.option('norm_stats')}."
      )
    low, high = -np.ones(width), np.ones(width)
  elif scaling.mode == "MEAN_STD":
    mean, deviation = scaling.first, scaling.second
    low, high = mean - deviation, mean + deviation + 2 * lerobot.EPSILON
  else:
    low, high = scaling.first, scaling.second
  high = np.where(high == low, low + lerobot.EPSILON, high)
  return statistics_lib.Quantiles(low, high, epsilon=0.0)
