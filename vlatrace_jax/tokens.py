"""What each token of a sequence is for."""

from collections.abc import Sequence
import enum

from vlatrace_jax import errors


class Role(enum.IntEnum):
  """What a token is. Add new roles at the end, and never renumber one."""

  PADDING = 0
  BOS = 1
  MAIN_IMAGE = 2
  WRIST_IMAGE = 3
  TEMPLATE = 4
  INSTRUCTION = 5
  NEWLINE = 6  # The prompt's last token, whatever its text.
  PROPRIO = 7
  SOFT_PROMPT = 8
  READOUT = 9
  ACTION = 10
  EMPTY_IMAGE = 11  # A missing camera that is attended to all the same.
  # A camera with another name than `main` or `wrist`, by its place among them.
  CAMERA_1 = 12
  CAMERA_2 = 13
  CAMERA_3 = 14
  CAMERA_4 = 15
  CAMERA_5 = 16
  CAMERA_6 = 17
  CAMERA_7 = 18
  CAMERA_8 = 19
  FILM = 20  # No token, but what reads the prompt for the vision tower.


NUMBERED_CAMERAS = tuple(role for role in Role if role.name[:7] == "CAMERA_")
CAMERAS = frozenset({Role.MAIN_IMAGE, Role.WRIST_IMAGE, *NUMBERED_CAMERAS})
IMAGE = CAMERAS | {Role.EMPTY_IMAGE}
STRUCTURE = frozenset({Role.BOS, Role.TEMPLATE, Role.NEWLINE})
TEXT = STRUCTURE | {Role.INSTRUCTION}
OF_CAMERA = {"main": Role.MAIN_IMAGE, "wrist": Role.WRIST_IMAGE}


def camera_roles(cameras: Sequence[str]) -> tuple[Role, ...]:
  """Returns a role of its own for each of a policy's cameras, in order."""
  if len(cameras) > len(NUMBERED_CAMERAS):
    raise errors.UserError(
      f"The policy reads {len(cameras)} cameras ({', '.join(cameras)}), and at "
      f"most {len(NUMBERED_CAMERAS)} can be told apart."
    )
  return tuple(
    OF_CAMERA.get(camera, numbered)
    for camera, numbered in zip(cameras, NUMBERED_CAMERAS, strict=False)
  )
