"""What the server needs to know of a benchmark, for one policy."""

from collections.abc import Mapping, Sequence
import copy
import logging
from typing import Any, ClassVar, NamedTuple

import numpy as np

from vlatrace_jax import env
from vlatrace_jax import errors
from vlatrace_jax import policy as policy_lib
from vlatrace_jax import robot as robot_lib
from vlatrace_jax.serving import wire

_FAMILIES = ("pi05", "pi0", "openvla", "openvla_oft", "xvla", "smolvla")


class Start(NamedTuple):
  """Which episode a client has begun.

  Attributes:
    task: Its number in the suite.
    trial: Which of its starts, or None if the client does not say.
    fingerprint: What tells that start from others.
    draw: What stands for the trial in the policy's noise.
    instruction: What the policy is told, if not the client's text.
    caveat: Why it cannot be compared with published results, if it cannot.
  """

  task: int
  trial: int | None
  fingerprint: str
  draw: int
  instruction: str | None = None
  caveat: str = ""


class Adapter:
  """A policy and a benchmark as `vla-eval` presents it.

  It holds nothing of an episode, so all clients share one.

  Attributes:
    name: The suite's.
    policy: What runs it.
    tasks: The suite's, in the paper's order.
    max_steps: The limit that the user has chosen, if any.
    env_seed: Which set of starts.
    one_of_several: Whether other suites have checkpoints of their own.
    client: Our class for `vla-eval`, as `module:Class` in `vlatrace_client`.
    cameras: The client's name for each of ours.
    families: Those of ours whose conventions here are known.
    trials: How many starts of a task the paper runs.
    most_trials: How many there are.
    one_task_at_a_time: Whether the client class takes a `task_name`.
    robot: The simulator's cameras, state and actions.
    converts_for_xvla: Whether X-VLA takes and gives its own 20 values here.
      Other policies always deal in the simulator's.
    phrases: What its instructions speak of, if they vary within a task but
      come from a fixed list.
    state_width: How many values the policy's state has.
    action_width: Likewise, its actions.
    policy_caveats: The signs that its actions mean something else here.
  """

  client: ClassVar[str]
  cameras: ClassVar[Mapping[str, str]]
  families: ClassVar[Sequence[str]] = _FAMILIES
  trials: ClassVar[int]
  most_trials: ClassVar[int]
  one_task_at_a_time: ClassVar[bool] = False
  robot: ClassVar[robot_lib.Robot] = robot_lib.SINGLE_ARM
  converts_for_xvla: ClassVar[bool] = True
  phrases: ClassVar[Sequence[str]] = ()
  tasks: Sequence[env.Task]

  def __init__(
    self,
    name: str,
    policy: policy_lib.Policy,
    max_steps: int | None,
    env_seed: int,
    *,
    one_of_several: bool = False,
  ):
    self.name, self.policy = name, policy
    self.max_steps, self.env_seed = max_steps, env_seed
    self.one_of_several = one_of_several
    self._described = described = policy.description
    # With lerobot's `action_mode=auto`, X-VLA deals in the simulator's values.
    has_poses = described.family == "xvla" and described.absolute_actions
    self._is_xvla = self.converts_for_xvla and has_poses
    self.state_width, self.action_width = (
      (20, 20)
      if self._is_xvla
      else (self.robot.state_width, self.robot.action_width)
    )
    if described.family in set(_FAMILIES) - set(self.families):
      raise errors.UserError(
        f"There is no adapter for {described.family} on {name}. The families "
        f"there are {', '.join(self.families)}."
      )
    if described.robot is not None and not self._is_xvla:
      self.robot.check_fits(described.robot, name)
    self.robot.check_cameras(described.cameras, name)
    self.policy_caveats = self.robot.action_caveats(described.action_ranges)
    for caveat in self.policy_caveats:
      logging.getLogger(__name__).warning("On %s, %s.", name, caveat)

  def resuming(self, stored: Mapping[str, Any]) -> "Adapter":
    """Returns it with the defaults that a folder with these settings has."""
    resumed = copy.copy(self)
    resumed.policy = policy_lib.resuming(self.policy, stored)
    resumed._described = resumed.policy.description
    return resumed

  @property
  def stops_at_success(self) -> bool:
    """Whether an episode can succeed before its limit."""
    return True

  @property
  def instruction_varies(self) -> bool:
    """Whether the policy is told other texts than those of `tasks`."""
    return False

  def usual_steps(self, task: int) -> int:
    """Returns the step limit of this policy's published evaluation."""
    raise NotImplementedError

  def step_limit(self, task: int) -> int:
    """Returns the limit that clients are asked for."""
    return self.max_steps or self.usual_steps(task)

  def client_parameters(self) -> dict[str, Any]:
    """Returns what the client's class must be built with."""
    raise NotImplementedError

  def own_client_parameters(self, task: int | None) -> dict[str, Any]:
    """Returns what else our class takes, perhaps to run one task."""
    return {} if task is None else {"task_name": self.tasks[task].name}

  def identify(self, task: wire.Fields) -> Start:
    """Reads the task of an `episode_start`."""
    raise NotImplementedError

  def state(self, seen: wire.Fields, last: np.ndarray | None) -> np.ndarray:
    """Returns the policy's state, given the last of its actions executed."""
    raise NotImplementedError

  def command(self, action: np.ndarray, task: int) -> np.ndarray:
    """Turns one of the policy's actions into what the client takes."""
    return action

  def hand(self, seen: wire.Fields) -> np.ndarray | None:
    """Returns the hand's position, if the client sends it."""
    return seen.vector("states", 8)[:3] if "states" in seen else None

  def reached(self, start: Start, metrics: wire.Fields) -> list[str] | None:
    """Returns the subtasks that an episode finished, if it has any."""
    return None

  def _task_number(self, name: str) -> int:
    names = [task.name for task in self.tasks]
    if name not in names:
      raise errors.unknown(f"{self.name} task", name[:80], names)
    return names.index(name)
