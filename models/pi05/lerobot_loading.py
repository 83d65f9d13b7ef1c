"""Opens π0.5 or π0 from a lerobot folder and its processor files."""

from collections.abc import Mapping
import dataclasses
import functools
import logging
import pathlib
from typing import Any

import numpy as np

from vlatrace_jax import errors
from vlatrace_jax.models import embodiment as embodiment_lib
from vlatrace_jax.models import options as options_lib
from vlatrace_jax.models import reopening
from vlatrace_jax.models.checkpoints import lerobot
from vlatrace_jax.models.checkpoints import lerobot_processors
from vlatrace_jax.models.checkpoints import lerobot_weights
from vlatrace_jax.models.checkpoints import places
from vlatrace_jax.models.checkpoints import tensors
from vlatrace_jax.models.pi05 import loading
from vlatrace_jax.models.pi05 import network
from vlatrace_jax.models.pi05 import policy
from vlatrace_jax.models.pi05 import prompt
from vlatrace_jax.models.pi05 import recipe as recipe_lib
from vlatrace_jax.models.pi05 import statistics as statistics_lib
from vlatrace_jax.models.pi05 import torch_weights

_PROMPT_STEPS = {
  "pi05": "pi05_prepare_state_tokenizer_processor_step",
  "pi0": "pi0_new_line_processor",
}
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
  lerobot.require(folder, settings, use_visual_memory=False)
  if options.encode_only:
    return loading.make_encoder(_find_weights(place, options)[0], options)
  lerobot.require(
    folder,
    settings,
    num_inference_steps=network.FLOW_STEPS,
    min_period=0.004,
    max_period=4.0,
    use_proprioceptive_memory=False,
    rtc_config=None,
  )
  if options.fine_tuned is not None:
    stored, _ = _find_weights(place, options)
    return loading.make_like_fine_tuned(stored, options)
  with lerobot.reading(folder):
    processors = lerobot_processors.read(
      folder, settings, options, own_steps=[_PROMPT_STEPS[settings["type"]]]
    )
    recipe = _recipe(folder, settings, options)
    stored_replan_steps = settings["n_action_steps"]
  embodiment = processors.embodiment
  stored, origins = _find_weights(place, options)
  model = loading.make_policy(
    stored,
    options,
    recipe=recipe,
    statistics=statistics_lib.Statistics(
      state=_scaling(processors.state, embodiment.state_width),
      actions=_scaling(processors.actions, embodiment.action_width),
    ),
    embodiment=embodiment,
    replan_steps=options.get("replan_steps", stored_replan_steps),
    norm_stats=processors.file,
    **origins,
  )
  widths = (embodiment.state_width, embodiment.action_width)
  is_libero_shaped = widths == embodiment_lib.LIBERO_WIDTHS
  if is_libero_shaped and recipe.family == "pi05":
    tokenizer = pathlib.Path(model.description.origins["tokenizer"])
    model.reopen_as_before = functools.partial(
      reopening.as_before,
      functools.partial(open_policy, place),
      options,
      model.description.settings,
      tokenizer=prompt.earlier_default(tokenizer, stored.config.vocabulary),
    )
  if not options.given("replan_steps"):
    if model.description.replan_steps != stored_replan_steps:
      model.changed_defaults = {"replan_steps": stored_replan_steps}
    elif is_libero_shaped and stored_replan_steps > _EVALUATED_REPLAN_STEPS:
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


def _find_weights(
  place: places.Place, options: options_lib.Options
) -> tuple[loading.Stored, dict[str, str]]:
  """Returns the weights, and where an adapter's base model was found."""
  weights, origins = lerobot_weights.find(
    place, options, rename=torch_weights.canonical
  )
  config = torch_weights.config_of(weights, acts=True)
  stored = loading.from_torch(
    weights,
    dataclasses.replace(config, exact_time=True),
    address=place.address,
    folder=place.folder,
  )
  return stored, origins


def _recipe(
  folder: pathlib.Path,
  settings: Mapping[str, Any],
  options: options_lib.Options,
) -> recipe_lib.Recipe:
  is_pi05 = settings["type"] == "pi05"
  padded = is_pi05 and _pads_state(folder, settings, options)
  text = lerobot.steps(folder).get("tokenizer_processor", {}).get("config", {})
  return recipe_lib.Recipe(
    action_horizon=settings["chunk_size"],
    state_in_prompt=is_pi05,
    resize_in_float=True,
    padded_state_width=settings["max_state_dim"] if padded else 0,
    family=settings["type"],
    most_tokens=text.get("max_length", settings.get("tokenizer_max_length")),
    tidies_text=is_pi05,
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


def _scaling(
  scaling: lerobot.Scaling | None, width: int
) -> statistics_lib.Quantiles | statistics_lib.Moments:
  """Returns lerobot's scaling of a feature in the form that openpi's has."""
  if scaling is None:
    return statistics_lib.Quantiles(-np.ones(width), np.ones(width), epsilon=0)
  first, second = scaling.first, scaling.second
  if scaling.mode == "MEAN_STD":
    return statistics_lib.Moments(first, second, scaling.epsilon)
  high = np.where(second == first, first + scaling.epsilon, second)
  return statistics_lib.Quantiles(first, high, epsilon=0)
