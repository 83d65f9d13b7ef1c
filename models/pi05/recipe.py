"""The settings of a fine-tune that openpi's checkpoints do not store.

Wrong values load cleanly and act plausibly, so none is ever guessed.
"""

from collections.abc import Mapping, Sequence
import dataclasses
import itertools
import re
from typing import Any

from vlatrace_jax import errors
from vlatrace_jax.models import embodiment
from vlatrace_jax.models import options as options_lib
from vlatrace_jax.models.pi05 import aloha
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
    state_width: How many values the state has, or None if its statistics say.
    action_width: Likewise, an action.
    family: `pi05` or `pi0`, if its config says.
    cameras: The names of each, in the order of their tokens.
    delta_mask: For each of an action's first values, whether the state is added
      to it.
    adapt_to_pi: Whether an ALOHA's values are converted, as in `aloha`.
    replan_steps: How many actions of a chunk openpi's example executes.
    most_tokens: The length of its prompts, if not the family's usual one.
    tidies_text: Whether an instruction is stripped, and its underscores and
      newlines replaced. Only lerobot's π0 takes it as it is.
  """

  action_horizon: int
  state_in_prompt: bool
  extra_delta_transform: bool = False
  asset_id: str | None = None
  resize_in_float: bool = False
  padded_state_width: int = 0
  state_width: int | None = 8
  action_width: int | None = 7
  family: str | None = None
  cameras: tuple[tuple[str, ...], ...] = (("main",), ("wrist",))
  delta_mask: tuple[bool, ...] = ()
  adapt_to_pi: bool = False
  replan_steps: int = 5
  most_tokens: int | None = None
  tidies_text: bool = True


def _mask(*runs: int) -> tuple[bool, ...]:
  """Does what openpi's `make_bool_mask` does: 2, -1 is true, true, false."""
  return tuple(run > 0 for run in runs for _ in range(abs(run)))


def _pi0(recipe: Recipe, **changes: Any) -> Recipe:
  return dataclasses.replace(
    recipe, family="pi0", state_in_prompt=False, **changes
  )


_LIBERO = Recipe(
  action_horizon=10,
  state_in_prompt=False,
  asset_id="physical-intelligence/libero",
  family="pi05",
)
_ALOHA = Recipe(
  action_horizon=50,
  state_in_prompt=True,
  asset_id="trossen",
  state_width=aloha.WIDTH,
  action_width=aloha.WIDTH,
  family="pi05",
  cameras=(("cam_high",), ("cam_left_wrist",), ("cam_right_wrist",)),
  delta_mask=_mask(6, -1, 6, -1),
  adapt_to_pi=True,
  replan_steps=25,
)
_DROID = Recipe(
  action_horizon=15,
  state_in_prompt=True,
  asset_id="droid",
  action_width=8,
  family="pi05",
  cameras=(("exterior_image_1_left",), ("wrist_image_left",)),
  replan_steps=8,
)
_PI0_LIBERO = _pi0(_LIBERO, action_horizon=50, extra_delta_transform=True)

PRESETS = {
  "pi05_libero": _LIBERO,
  # RLinf calls it pi05_calvin, but others use that name for other settings.
  "rlinf_pi05_calvin": dataclasses.replace(
    _LIBERO,
    action_horizon=5,
    asset_id="InternRobotics/InternData-Calvin_ABC",
    state_width=7,
  ),
  "pi05_aloha": _ALOHA,
  "pi05_aloha_pen_uncap": _ALOHA,
  "pi05_droid": _DROID,
  "pi05_droid_finetune": dataclasses.replace(_DROID, action_horizon=16),
  "pi05_full_droid_finetune": dataclasses.replace(
    _DROID, action_horizon=16, delta_mask=_mask(7, -1)
  ),
  "pi0_libero": _PI0_LIBERO,
  "pi0_libero_low_mem_finetune": _PI0_LIBERO,
  "pi0_aloha": _pi0(_ALOHA),
  "pi0_aloha_towel": _pi0(_ALOHA),
  "pi0_aloha_tupperware": _pi0(_ALOHA),
  "pi0_aloha_pen_uncap": _pi0(_ALOHA),
  "pi0_aloha_sim": _pi0(
    _ALOHA,
    asset_id="lerobot/aloha_sim_transfer_cube_human",
    cameras=(("top", "cam_high"),),
    delta_mask=(),
    replan_steps=10,
  ),
  "pi0_droid": _pi0(_DROID, action_horizon=10),
}
_OTHER_MODELS = ("pi0_fast", "paligemma_")
_OTHER_ROBOTS = ("pi05_aloha", "pi05_droid", "pi05_full_droid")
_SWITCHES = ("state_in_prompt", "extra_delta_transform", "adapt_to_pi")


def resolve(
  path_parts: Sequence[str], openpi_config: str | None, **given: Any
) -> tuple[Recipe, str]:
  """Returns a checkpoint's recipe, and where it came from in words.

  Args:
    path_parts: The folders of its path, of which one may name its config.
    openpi_config: Its config, if the user named it.
    **given: Those of `models.load`'s options that override the config.
  """
  given = {name: value for name, value in given.items() if value is not None}
  overrides = _as_fields(given)
  origins = [errors.option(name) for name in given]
  is_by_hand = {"action_horizon", "state_in_prompt"} <= given.keys()
  by_hand = (
    f"For a config of your own, give both {errors.option('action_horizon')}=N "
    f"and {errors.option('state_in_prompt')}=true or false (openpi's "
    "discrete_state_input, which for π0 is false)."
  )
  if openpi_config is not None:
    name = openpi_config
    origin = f"{errors.option('openpi_config')}={openpi_config}"
  elif in_path := _name_in_path(path_parts):
    name, origin = in_path, f"{in_path} in the checkpoint's path"
  elif is_by_hand:
    return _checked(Recipe(**overrides)), ", ".join(origins)
  else:
    raise options_lib.NotFineTunedError(
      "openpi's checkpoints store neither their action horizon nor their "
      "prompt style, and this path does not name a known config. Pass "
      f"{errors.option('openpi_config')} ({', '.join(PRESETS)}). {by_hand}"
    )
  if name.startswith(_OTHER_MODELS):
    raise errors.UserError(
      f"{name} is a config for π0-FAST or another model that spells out its "
      "actions, and only π0.5 and π0 can be run."
    )
  if name not in PRESETS:
    unknown = errors.unknown(errors.option("openpi_config"), name, PRESETS)
    raise errors.UserError(f"{unknown} {by_hand}")
  recipe = dataclasses.replace(PRESETS[name], **overrides)
  return _checked(recipe), ", ".join([origin, *origins])


def _as_fields(given: Mapping[str, Any]) -> dict[str, Any]:
  """Checks the options, and returns the fields of `Recipe` that they set."""
  fields = dict(given)
  if "action_horizon" in given:
    limits.check("action_horizon", given["action_horizon"])
  for switch in given.keys() & _SWITCHES:
    errors.check_switch(switch, given[switch])
  if "camera_names" in given:  # The robot is the user's own.
    names = embodiment.parse_camera_names(fields.pop("camera_names"))
    fields["cameras"] = tuple((name,) for name in names)
    fields["state_width"] = fields["action_width"] = None
  if "delta_mask" in given:
    runs = str(given["delta_mask"]).strip("()[]").replace(" ", "")
    if not re.fullmatch(r"-?\d{1,3}(,-?\d{1,3})*", runs):
      raise errors.UserError(
        f"{errors.option('delta_mask')}={given['delta_mask']} must be the "
        "arguments of openpi's make_bool_mask, such as 5,-1."
      )
    fields["delta_mask"] = _mask(*map(int, runs.split(",")))
    fields.setdefault("extra_delta_transform", False)
  return fields


def _checked(recipe: Recipe) -> Recipe:
  if recipe.extra_delta_transform and any(recipe.delta_mask):
    raise errors.UserError(
      f"{errors.option('extra_delta_transform')} stands for the mask 6,-1, and "
      f"there is a {errors.option('delta_mask')} already. Give only the mask."
    )
  if recipe.adapt_to_pi:
    return dataclasses.replace(
      recipe, state_width=aloha.WIDTH, action_width=aloha.WIDTH
    )
  return recipe


def _name_in_path(parts: Sequence[str]) -> str:
  """Returns the one config that a path names, or nothing."""
  names = {part for part in parts if part in PRESETS}
  # In checkpoints/CONFIG/EXPERIMENT/STEP, an experiment may be named after the
  # config that the user's own was copied from.
  configs = {
    child
    for parent, child in itertools.pairwise(parts)
    if parent == "checkpoints"
  }
  rivals = {config for config in configs if config.startswith("pi0")}
  rivals |= {part for part in parts if part.startswith(_OTHER_ROBOTS)}
  if len(parts) > 3 and parts[-4] == "checkpoints" and parts[-1].isdigit():
    rivals |= {parts[-3]} if parts[-2] in names else set()
  return names.pop() if len(names) == 1 and rivals <= names else ""
