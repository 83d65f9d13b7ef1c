"""The robot that a checkpoint was trained on, whatever its family or format."""

from collections.abc import Mapping, Sequence
import dataclasses
import itertools
import re
from typing import Any

import numpy as np

from vlatrace_jax import errors
from vlatrace_jax import robot
from vlatrace_jax import tokens

LIBERO_CAMERAS = robot.SINGLE_ARM.cameras
LIBERO_WIDTHS = (robot.SINGLE_ARM.state_width, robot.SINGLE_ARM.action_width)
# What lerobot's and openpi's LIBERO datasets call the two cameras.
LIBERO_ALIASES = {"image": "main", "image2": "wrist", "wrist_image": "wrist"}

# The simulator's commands for a gripper at 0 and at 1 in the training data.
_GRIPPER_COMMANDS = {"zero_closes": (1, -1), "zero_opens": (-1, 1)}
_WRIST = re.compile(r"wrist|hand|gripper|^image2$", re.IGNORECASE)


@dataclasses.dataclass(frozen=True)
class Embodiment:
  """A policy's cameras, state and actions. The default is LIBERO's.

  Attributes:
    cameras: Their names, in the order of their tokens.
    aliases: As `Description.camera_aliases`.
    state_width: Values in the state.
    action_width: Values in an action.
    action_names: Theirs, if the checkpoint has them.
    relative: For each of an action's first values, whether the network predicts
      its distance from the same value of the state.
    gripper: `zero_closes` or `zero_opens`, to turn a gripper that goes from 0
      to 1 into LIBERO's command.
    state_ranges: Where each value lay in training, if known.
    action_ranges: Likewise, as the network predicts them once unnormalized.
  """

  cameras: tuple[str, ...] = LIBERO_CAMERAS
  aliases: Mapping[str, str] = dataclasses.field(
    default_factory=LIBERO_ALIASES.copy
  )
  state_width: int = LIBERO_WIDTHS[0]
  action_width: int = LIBERO_WIDTHS[1]
  action_names: tuple[str, ...] = ()
  relative: tuple[bool, ...] = ()
  gripper: str | None = None
  state_ranges: tuple[robot.Range, ...] = ()
  action_ranges: tuple[robot.Range, ...] = ()

  def __post_init__(self) -> None:
    tokens.camera_roles(self.cameras)
    if any(self.relative[min(self.state_width, self.action_width) :]):
      raise errors.UserError(
        f"The state is added to an action by the mask {self._delta_mask}, but "
        f"the state has {self.state_width} values and an action "
        f"{self.action_width}. Check how the checkpoint was trained."
      )
    if self.gripper is None:
      return
    option = errors.option("gripper")
    if self.gripper not in _GRIPPER_COMMANDS:
      raise errors.unknown(option, self.gripper, _GRIPPER_COMMANDS)
    low, high = (self.action_ranges or [(0, 1)])[-1]
    if low < -0.1 or high > 1.1:
      raise errors.UserError(
        f"{option} is for a gripper from 0 to 1, and the checkpoint's goes "
        f"from {low:.3g} to {high:.3g}. Leave it out."
      )

  @property
  def roles(self) -> tuple[tokens.Role, ...]:
    """The role of each camera's tokens."""
    return tokens.camera_roles(self.cameras)

  def roles_by_name(self) -> dict[str, tokens.Role]:
    """Returns `Stack.cameras`."""
    roles = dict(zip(self.cameras, self.roles, strict=True))
    return roles | {alias: roles[name] for alias, name in self.aliases.items()}

  def described(self) -> dict[str, Any]:
    """Returns the fields of a `policy.Description` that it decides."""
    trained = robot.Robot.of_widths(
      self.cameras, state=self.state_width, actions=self.action_width
    )
    if len(self.action_names) == self.action_width:
      trained = dataclasses.replace(trained, actions=self.action_names)
    return {
      "cameras": self.cameras,
      "camera_aliases": self.aliases,
      "robot": trained,
      "action_ranges": self._commanded_ranges(),
      "action_values": self.action_width,
      "mixed_image_sizes": True,
    }

  def settings(self) -> dict[str, str]:
    """Returns its part of `Description.settings`, which for LIBERO is none."""
    settings = {}
    if self.cameras != LIBERO_CAMERAS:
      settings["camera_names"] = ",".join(self.cameras)
    if any(self.relative):
      settings["delta_mask"] = self._delta_mask
    if self.gripper:
      settings["gripper"] = self.gripper
    return settings

  def to_robot(self, actions: np.ndarray, state: Any) -> np.ndarray:
    """Turns an unnormalized chunk into the robot's, `[horizon, values]`."""
    actions = np.array(actions[:, : self.action_width], float)
    if any(self.relative):
      relative = np.flatnonzero(self.relative)
      actions[:, relative] += np.asarray(state)[relative]
    if self.gripper:
      at_zero, at_one = _GRIPPER_COMMANDS[self.gripper]
      actions[:, -1] = at_zero + (at_one - at_zero) * actions[:, -1]
    return actions

  @property
  def _delta_mask(self) -> str:
    """`relative` as the arguments of openpi's `make_bool_mask`."""
    return ",".join(
      str(len(list(run)) * (1 if is_relative else -1))
      for is_relative, run in itertools.groupby(self.relative)
    )

  def _commanded_ranges(self) -> tuple[robot.Range, ...]:
    if not self.action_ranges or (any(self.relative) and not self.state_ranges):
      return ()
    # For a relative value these are the outer bounds of a sum.
    states = np.transpose(self.state_ranges or [(0, 0)])
    ends = [
      self.to_robot(actions[None], state)[0]
      for actions, state in zip(
        np.transpose(self.action_ranges), states, strict=True
      )
    ]
    return tuple(zip(*np.sort(ends, axis=0).tolist(), strict=True))


def name_cameras(
  names: Sequence[Sequence[str]], *, is_libero_shaped: bool
) -> tuple[tuple[str, ...], dict[str, str]]:
  """Returns `Embodiment.cameras` and `Embodiment.aliases`.

  Args:
    names: All names of each camera, its dataset's first, in token order.
    is_libero_shaped: Whether the state and actions have LIBERO's widths. One or
      two cameras are then called `main` and `wrist`, so that it can run there.
  """
  cameras = tuple(own[0] for own in names)
  if is_libero_shaped and len(names) <= len(LIBERO_CAMERAS):
    cameras = _as_in_libero(names) or cameras
  aliases: dict[str, str] = {}
  for camera, own in zip(cameras, names, strict=True):
    aliases |= {alias: camera for alias in own if alias not in cameras}
  if is_libero_shaped:
    for alias, camera in LIBERO_ALIASES.items():
      if camera in cameras and alias not in cameras:
        aliases.setdefault(alias, camera)
  return cameras, aliases


def parse_camera_names(given: Any) -> tuple[str, ...]:
  """Reads the option `camera_names`, which is a text with commas or a list."""
  names = given.split(",") if isinstance(given, str) else given
  if isinstance(names, list | tuple):
    names = [
      str(name).strip().removeprefix("observation.images.") for name in names
    ]
    if names and all(names) and len(set(names)) == len(names):
      return tuple(names)
  raise errors.UserError(
    f"{errors.option('camera_names')}={given} must name each camera once, such "
    "as top,wrist."
  )


def _as_in_libero(names: Sequence[Sequence[str]]) -> tuple[str, ...] | None:
  """Tells the wrist's camera by its names, and else takes it to be second."""
  for which in (0, -1):  # The dataset's names say more than a base model's.
    at_wrist = [bool(_WRIST.search(own[which])) for own in names]
    if sum(at_wrist) > 1:
      return None
    if any(at_wrist):
      return tuple("wrist" if found else "main" for found in at_wrist)
    if names[-1][which] == "main":
      return LIBERO_CAMERAS[: len(names)][::-1]
  return LIBERO_CAMERAS[: len(names)]
