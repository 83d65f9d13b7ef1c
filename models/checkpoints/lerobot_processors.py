"""Follows the steps that lerobot saves around a policy, for any family."""

from collections.abc import Collection, Mapping
import dataclasses
import hashlib
import pathlib
from typing import Any

import numpy as np

from vlatrace_jax import errors
from vlatrace_jax import policy
from vlatrace_jax.models import embodiment as embodiment_lib
from vlatrace_jax.models import options as options_lib
from vlatrace_jax.models.checkpoints import lerobot
from vlatrace_jax.models.checkpoints import lerobot_cameras
from vlatrace_jax.models.checkpoints import tensors
from vlatrace_jax.system import files

_RELATIVE = "relative_actions_processor"
_ABSOLUTE = "absolute_actions_processor"
_NORMALIZER, _UNNORMALIZER = "normalizer_processor", "unnormalizer_processor"
_COMMON_STEPS = {
  lerobot.PREPROCESSOR: (
    "rename_observations_processor",
    "to_batch_processor",
    "tokenizer_processor",
    "device_processor",
    _RELATIVE,
    _NORMALIZER,
  ),
  lerobot.POSTPROCESSOR: (_UNNORMALIZER, _ABSOLUTE, "device_processor"),
}


@dataclasses.dataclass(frozen=True)
class Processors:
  """What lies between a robot and the network, but for resizing and the prompt.

  Attributes:
    embodiment: The robot.
    state: How its state is scaled, if it is.
    actions: Likewise, its actions.
    file: Where those statistics are from, if there are any.
  """

  embodiment: embodiment_lib.Embodiment
  state: lerobot.Scaling | None
  actions: lerobot.Scaling | None
  file: pathlib.Path | None

  def normalize_state(self, state: Any) -> np.ndarray:
    """Checks a frame's state, and maps it to the network's units."""
    state = policy.check_state(state, self.embodiment.state_width)
    return self.state.normalize(state) if self.state else state

  def to_robot(self, actions: Any, state: Any) -> np.ndarray:
    """Does what `Policy.to_env` does."""
    actions = np.asarray(actions, float)[:, : self.embodiment.action_width]
    if self.actions:
      actions = self.actions.unnormalize(actions)
    return self.embodiment.to_robot(actions, state)

  def settings(self) -> dict[str, str]:
    """Returns its part of `Description.settings`."""
    numbers = [
      scaling
      and (scaling.mode, scaling.first.tolist(), scaling.second.tolist())
      for scaling in (self.state, self.actions)
    ]
    digest = hashlib.sha256(repr(numbers).encode()).hexdigest()
    return self.embodiment.settings() | {"norm_stats": digest}


def read(
  folder: pathlib.Path,
  settings: Mapping[str, Any],
  options: options_lib.Options,
  *,
  own_steps: Collection[str] = (),
  needs_statistics: bool = True,
) -> Processors:
  """Reads a checkpoint's processors, and refuses what would not be followed.

  Args:
    folder: The checkpoint's.
    settings: Its `config.json`.
    options: `norm_stats`, `camera_names` and `gripper` are followed.
    own_steps: The names of other steps, which the family implements itself.
    needs_statistics: Whether a mode without its statistics marks a base model.
      Otherwise, as in lerobot, nothing is scaled then.
  """
  home = files.user_path("norm_stats", options.get("norm_stats", folder))
  with lerobot.reading(folder):
    check_steps(folder, own_steps)
    lerobot.check_images_unscaled(folder, settings)
    inputs = lerobot.Normalizer.of_observations(home)
    outputs = lerobot.Normalizer.of_actions(home)
    if needs_statistics:
      _check_statistics(home, inputs, outputs)
    is_base = lerobot.Normalizer.of_observations(folder).file is None
    if is_base and (home / "config.json").exists():
      # It knows no robot, and takes the one whose statistics it is given.
      folder, settings = home, tensors.read_json(home / "config.json")

    # A fine-tune's config keeps its base model's width of the state, so the
    # statistics come first.
    state_width = inputs.width(lerobot.STATE) or _listed_width(
      settings["input_features"], lerobot.STATE
    )
    action_width = (
      outputs.width(lerobot.ACTION)
      or settings["output_features"][lerobot.ACTION]["shape"][-1]
    )
    as_libero = (state_width, action_width) == embodiment_lib.LIBERO_WIDTHS
    cameras, aliases = find_cameras(
      folder, settings, options, is_libero_shaped=as_libero
    )
    embodiment = embodiment_lib.Embodiment(
      cameras=cameras,
      aliases=aliases,
      state_width=state_width,
      action_width=action_width,
      action_names=tuple(map(str, settings.get("action_feature_names") or ())),
      relative=relative_values(folder, settings, action_width),
      gripper=options.get("gripper"),
      state_ranges=inputs.ranges(lerobot.STATE),
      action_ranges=outputs.ranges(lerobot.ACTION),
    )
    return Processors(
      embodiment,
      state=inputs.scaling(lerobot.STATE, "STATE", state_width),
      actions=outputs.scaling(lerobot.ACTION, "ACTION", action_width),
      file=inputs.file,
    )


def find_cameras(
  folder: pathlib.Path,
  settings: Mapping[str, Any],
  options: options_lib.Options,
  *,
  is_libero_shaped: bool,
) -> tuple[tuple[str, ...], dict[str, str]]:
  """Returns the cameras that the user or the files name, and their aliases."""
  if (given := options.get("camera_names")) is None:
    names = lerobot_cameras.find(folder, settings)
  else:
    names = [(name,) for name in embodiment_lib.parse_camera_names(given)]
  return embodiment_lib.name_cameras(names, is_libero_shaped=is_libero_shaped)


def check_steps(folder: pathlib.Path, own_steps: Collection[str]) -> None:
  """Refuses a step that neither this module nor the family implements."""
  for processor, common in _COMMON_STEPS.items():
    for name in lerobot.steps(folder, processor):
      if name not in (*common, *own_steps):
        raise errors.UserError(
          f"{folder / processor} has the step {name!r}, which is not "
          "implemented, so the policy would not run as it was trained. If you "
          "apply that step to the frames yourself, remove it from a copy of "
          "the checkpoint."
        )


def _check_statistics(
  folder: pathlib.Path, inputs: lerobot.Normalizer, outputs: lerobot.Normalizer
) -> None:
  fix = (
    "Pass a lerobot folder that has those of its training as "
    f"{errors.option('norm_stats')}."
  )
  if inputs.file is None:
    raise options_lib.NotFineTunedError(
      f"{folder} has no {lerobot.PREPROCESSOR} with statistics. {fix}"
    )
  for normalizer, feature, kind in [
    (inputs, lerobot.STATE, "STATE"),
    (outputs, lerobot.ACTION, "ACTION"),
  ]:
    is_wanted = normalizer.file is None or normalizer.mode(kind) != "IDENTITY"
    if is_wanted and not normalizer.scales(feature, kind):
      raise options_lib.NotFineTunedError(
        f"The processors in {folder} hold no statistics for {feature}. {fix}"
      )


def _listed_width(features: Mapping[str, Any], name: str) -> int:
  return features[name]["shape"][-1] if name in features else 0


def relative_values(
  folder: pathlib.Path, settings: Mapping[str, Any], width: int
) -> tuple[bool, ...]:
  """Returns which values of an action the state is added to."""
  before = lerobot.steps(folder)
  after = lerobot.steps(folder, lerobot.POSTPROCESSOR)
  relative = before.get(_RELATIVE, {}).get("config", {})
  absolute = after.get(_ABSOLUTE, {}).get("config", {})
  switches = (relative.get("enabled"), absolute.get("enabled"))
  if not any(switches) and not settings.get("use_relative_actions"):
    return ()
  order = [*before, *after]
  usual = [_RELATIVE, _NORMALIZER, _UNNORMALIZER, _ABSOLUTE]
  if not all(switches) or [name for name in order if name in usual] != usual:
    raise errors.UserError(
      f"{folder} has use_relative_actions or one of its steps, but its "
      f"processors do not run {', '.join(usual)}, all enabled and in this "
      "order. Restore them from the checkpoint."
    )
  # As in lerobot, a joint is excluded by any part of its name, and without the
  # names none is.
  names = [str(name).lower() for name in relative.get("action_names") or ()]
  excluded = [
    str(name).lower() for name in relative.get("exclude_joints") or ()
  ]
  mask = [not any(part and part in name for part in excluded) for name in names]
  return tuple((mask + [True] * width)[:width])
