"""The settings of a fine-tune that openpi's checkpoints do not store.

Wrong values load cleanly and act plausibly, so none is ever guessed.
"""

from collections.abc import Sequence
import dataclasses
import itertools
from typing import Any

from vlatrace_jax import errors
from vlatrace_jax.models import options as options_lib
from vlatrace_jax.system import limits


@dataclasses.dataclass(frozen=True)
class Recipe:
  """How a checkpoint was trained.

  Attributes:
    action_horizon: Actions in a chunk.
    state_in_prompt: openpi's `discrete_state_input`.
    extra_delta_transform: Whether the state is added to predicted poses.
    asset_id: Which of several sets of statistics it uses, if known.
    resize_in_float: Whether images are resized as lerobot does it.
    padded_state_width: How many values the state is padded to in the prompt.
    state_width: How many values the state has.
  """

  action_horizon: int
  state_in_prompt: bool
  extra_delta_transform: bool = False
  asset_id: str | None = None
  resize_in_float: bool = False
  padded_state_width: int = 0
  state_width: int = 8


PRESETS = {
  "pi05_libero": Recipe(
    action_horizon=10,
    state_in_prompt=False,
    asset_id="physical-intelligence/libero",
  ),
  # RLinf calls it pi05_calvin, but others use that name for other settings.
  "rlinf_pi05_calvin": Recipe(
    action_horizon=5,
    state_in_prompt=False,
    asset_id="InternRobotics/InternData-Calvin_ABC",
    state_width=7,
  ),
}
_OTHER_MODELS = ("pi0_", "paligemma_")
_OTHER_ROBOTS = ("pi05_aloha", "pi05_droid", "pi05_full_droid")


def resolve(
  path_parts: Sequence[str],
  openpi_config: str | None,
  *,
  action_horizon: int | None = None,
  state_in_prompt: bool | None = None,
  extra_delta_transform: bool | None = None,
) -> tuple[Recipe, str]:
  """Returns a checkpoint's recipe, and where it came from in words."""
  if action_horizon is not None:
    limits.check("action_horizon", action_horizon)
  given = {
    "action_horizon": action_horizon,
    "state_in_prompt": state_in_prompt,
    "extra_delta_transform": extra_delta_transform,
  }
  for switch in ("state_in_prompt", "extra_delta_transform"):
    if given[switch] is not None:
      errors.check_switch(switch, given[switch])
  overrides: dict[str, Any] = {
    name: value for name, value in given.items() if value is not None
  }
  origins = [errors.option(name) for name in overrides]
  by_hand = (
    f"For a config of your own, give both {errors.option('action_horizon')}=N "
    f"and {errors.option('state_in_prompt')}=true or false (openpi's "
    "discrete_state_input)."
  )
  if openpi_config is not None:
    name, origin = (
      openpi_config,
      f"{errors.option('openpi_config')}={openpi_config}",
    )
  elif name := _name_in_path(path_parts):
    origin = f"{name} in the checkpoint's path"
  elif action_horizon is not None and state_in_prompt is not None:
    return Recipe(**overrides), ", ".join(origins)
  else:
    raise options_lib.NotFineTunedError(
      "openpi's checkpoints store neither their action horizon nor their "
      "prompt style, and this path does not name a known config. Pass "
      f"{errors.option('openpi_config')} ({', '.join(PRESETS)}). {by_hand}"
    )
  if name.startswith(_OTHER_ROBOTS):
    raise errors.UserError(
      f"{name} is a config for another robot, whose actions mean nothing in "
      f"LIBERO. Choose from: {', '.join(PRESETS)}. {by_hand}"
    )
  if name.startswith(_OTHER_MODELS):
    raise errors.UserError(
      f"{name} is a config for π0 or π0-FAST, and only π0.5 can be run."
    )
  if name not in PRESETS:
    unknown = errors.unknown(errors.option("openpi_config"), name, PRESETS)
    raise errors.UserError(f"{unknown} {by_hand}")
  recipe = dataclasses.replace(PRESETS[name], **overrides)
  return recipe, ", ".join([origin, *origins])


def _name_in_path(parts: Sequence[str]) -> str:
  """Returns the one config that a path names, or nothing."""
  names = {
    part for part in parts if part in PRESETS or part.startswith(_OTHER_ROBOTS)
  }
  # In checkpoints/CONFIG/EXPERIMENT/STEP, an experiment may be named after the
  # config that the user's own was copied from.
  configs = {
    child
    for parent, child in itertools.pairwise(parts)
    if parent == "checkpoints"
  }
  rivals = {config for config in configs if config.startswith("pi0")}
  if len(parts) > 3 and parts[-4] == "checkpoints" and parts[-1].isdigit():
    rivals |= {parts[-3]} if parts[-2] in names else set()
  return names.pop() if len(names) == 1 and rivals <= names else ""
