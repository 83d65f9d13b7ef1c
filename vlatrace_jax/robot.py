"""What a robot sees, reports and is told to do."""

from collections.abc import Iterable, Sequence
import dataclasses

from vlatrace_jax import errors

# The least and greatest of one value in a policy's training data.
Range = tuple[float, float]

# Scripted data can exceed an action's limit a little, and is clipped.
_FAR_BEYOND = 3
# A gripper's command that is nearer to zero than this does not open it.
_LEAST_OPENING = 0.1


@dataclasses.dataclass(frozen=True)
class Robot:
  """The cameras, state and actions of a robot in an environment.

  Attributes:
    cameras: The names of its cameras.
    state: The name of each value of its state.
    actions: The name of each value of an action.
    action_limit: If actions are moves and then a gripper, which a negative
      command opens: the size to which each value is clipped.
  """

  cameras: tuple[str, ...]
  state: tuple[str, ...]
  actions: tuple[str, ...]
  action_limit: float | None = None

  @classmethod
  def of_widths(
    cls, cameras: Sequence[str], *, state: int, actions: int
  ) -> "Robot":
    """Returns a robot whose values have no names but their numbers."""
    return cls(
      cameras=tuple(cameras),
      state=tuple(f"state_{index}" for index in range(state)),
      actions=tuple(f"action_{index}" for index in range(actions)),
    )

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

  def summary(self) -> str:
    """Returns its shape in words."""
    state = f"{self.state_width} state values" if self.state else "no state"
    return (
      f"the cameras {', '.join(self.cameras)}, {state} and "
      f"{self.action_width} action values"
    )

  def check_fits(self, trained: "Robot", place: str) -> None:
    """Refuses a policy that was trained for a robot of another shape.

    Args:
      trained: The policy's robot. It may have fewer cameras, and no state.
      place: The suite or dataset that has this robot, for the message.
    """
    missing = [name for name in trained.cameras if name not in self.cameras]
    if (
      missing
      or trained.state_width not in (0, self.state_width)
      or trained.action_width != self.action_width
    ):
      reason = f", as it reads the camera {missing[0]}" if missing else ""
      raise errors.UserError(
        f"The policy does not fit {place}{reason}. Its robot has "
        f"{trained.summary()}, and that of {place} has {self.summary()}. Use a "
        f"checkpoint that was trained for {place}, or run this one on "
        "recordings of its own robot."
      )

  def action_caveats(self, ranges: Sequence[Range]) -> list[str]:
    """Returns the signs that a policy's actions mean something else here.

    Args:
      ranges: Those of each action value, as `Description.action_ranges`.
    """
    limit, caveats = self.action_limit, []
    if limit is None or len(ranges) != self.action_width:
      return []
    for name, (low, high) in zip(self.actions[:-1], ranges, strict=False):
      found = (
        f"the policy's statistics put {name} between {low:.3g} and {high:.3g}, "
        f"and the robot clips it to ±{limit:g}"
      )
      if low > limit or high < -limit:
        caveats.append(
          f"{found}, so the policy was trained with another delta transform "
          f"(see {errors.option('extra_delta_transform')}), or on another robot"
        )
      elif max(-low, high) > _FAR_BEYOND * limit:
        caveats.append(f"{found}, so the policy may be of another robot")
    caveats = caveats[:1]  # One cause is enough, and they share it.
    low, high = ranges[-1]
    if low > -_LEAST_OPENING * limit or high < _LEAST_OPENING * limit:
      caveats.append(
        f"the policy's statistics put the gripper between {low:.3g} and "
        f"{high:.3g}, and here only a negative command opens it and a positive "
        "one closes it; if its data has 0 to 1, say which end closes with "
        f"{errors.option('gripper')}"
      )
    return caveats


# A position, and a rotation: an axis times an angle, or in CALVIN Euler angles.
POSE = ("x", "y", "z", "rotation_x", "rotation_y", "rotation_z")

# One arm with a two-finger gripper, as in LIBERO and on the tabletop.
SINGLE_ARM = Robot(
  cameras=("main", "wrist"),
  state=(*POSE, "first_finger", "second_finger"),
  actions=(*POSE, "gripper"),
  action_limit=1.0,
)
