"""What a robot sees, reports and is told to do."""

from collections.abc import Iterable
import dataclasses

from vlatrace_jax import errors


@dataclasses.dataclass(frozen=True)
class Robot:
  """The cameras, state and actions of a robot in an environment.

  Attributes:
    cameras: The names of its cameras.
    state: The name of each value of its state.
    actions: The name of each value of an action.
  """

  cameras: tuple[str, ...]
  state: tuple[str, ...]
  actions: tuple[str, ...]

  @property
  def state_width(self) -> int:
    """How many values its state has."""
    return len(self.state)

  @property
  def action_width(self) -> int:
    """How many values an action has."""
    return len(self.actions)

  def check_cameras(self, wanted: Iterable[str], suite: str) -> None:
    """Refuses a policy that reads a camera which this robot lacks."""
    if missing := set(wanted) - set(self.cameras):
      raise errors.UserError(
        f"The policy reads the camera {min(missing)}, and {suite} has only "
        f"{', '.join(self.cameras)}. Use a checkpoint that was trained for it."
      )


# A position, and a rotation: an axis times an angle, or in CALVIN Euler angles.
POSE = ("x", "y", "z", "rotation_x", "rotation_y", "rotation_z")

# One arm with a two-finger gripper, as in LIBERO and on the tabletop.
SINGLE_ARM = Robot(
  cameras=("main", "wrist"),
  state=(*POSE, "first_finger", "second_finger"),
  actions=(*POSE, "gripper"),
)
