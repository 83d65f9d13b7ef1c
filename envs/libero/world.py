"""A batch of episodes in one LIBERO scene."""

from collections.abc import Callable, Mapping, Sequence
import dataclasses
import functools
from typing import Any

import mujoco
import numpy as np

from vlatrace_jax import env
from vlatrace_jax import errors
from vlatrace_jax.envs.libero import bddl
from vlatrace_jax.envs.libero import goals
from vlatrace_jax.envs.libero import mjcf
from vlatrace_jax.envs.libero import scene
from vlatrace_jax.envs.physics import engine as engine_lib
from vlatrace_jax.envs.rendering import messages
from vlatrace_jax.envs.rendering import pool

_ACTION_WIDTH = 7


class World:
  """Implements `env.Env`. OpenGL is not touched until a camera is read."""

  steps_per_second = 20

  def __init__(
    self,
    assembly: mjcf.Assembly,
    problems: Mapping[int, bddl.Problem],
    find_start: Callable[[int, int], engine_lib.Start],
    *,
    physics: str,
    slots: int,
    absolute: bool = False,
  ):
    """Builds the scene.

    Args:
      assembly: The scene that the tasks share.
      problems: Task files by task number.
      find_start: Returns the start of a task's trial.
      physics: One of `engine.ENGINES`.
      slots: How many episodes run at once.
      absolute: Whether actions are poses to reach, not moves.
    """
    self.slots = slots
    self._assembly = assembly
    self._layout = mjcf.Layout.of(next(iter(problems.values())))
    self.instances = scene.instance_names(self._layout)
    touches = goals.touches(problems.values())
    rig = scene.rig(assembly, self._layout, touches)
    self.model = rig.model
    self._goals = {
      task: goals.Goal(problem, self.model, touches)
      for task, problem in problems.items()
    }
    self._find_start = find_start
    self._engine = engine_lib.build(
      physics, dataclasses.replace(rig, absolute=absolute), slots
    )
    self._arm, self._arm_data = rig.arm, mujoco.MjData(rig.arm)
    self._knobs = [
      self.model.joint(knob).qposadr[0]
      for knob in scene.burners(self._layout).values()
    ]
    self._starts: dict[int, engine_lib.Start] = {}
    self._tasks = np.full(slots, -1)
    self.qpos = np.zeros((slots, self.model.nq))
    self._seen_qpos = np.zeros((slots, self.model.nq))
    self._seen_fingers = np.zeros((slots, 2))
    self._seen_lit = np.zeros((slots, len(self._knobs)), bool)

  def reset(self, slot: int, task: int, trial: int) -> None:
    """Puts one slot at the start of an episode."""
    self.place(slot, task, self._find_start(task, trial))

  def place(self, slot: int, task: int, start: engine_lib.Start) -> None:
    """Puts one slot at any start."""
    if start.qpos.shape != (self.model.nq,):
      raise errors.UserError(
        f"Task {task} starts from {start.qpos.size} joint values, but its "
        f"scene has {self.model.nq}. Run `vlatrace doctor` to check its files."
      )
    self._engine.reset(slot, start)
    self._starts[slot] = start
    self._tasks[slot] = task
    self.qpos[slot] = start.qpos
    self._seen_qpos[slot] = start.seen_qpos
    self._seen_fingers[slot] = start.seen_fingers
    self._seen_lit[slot] = start.seen_qpos[self._knobs] >= goals.STOVE_ON_FROM

  def step(self, actions: np.ndarray, counts: np.ndarray) -> env.Progress:
    """Executes each slot's actions, testing its goal after every one."""
    env.check_actions(actions, self.slots, _ACTION_WIDTH)
    steps = np.zeros(self.slots, int)
    success, diverged = np.zeros((2, self.slots), bool)
    for index in range(max(counts)):
      (live,) = np.nonzero((index < counts) & ~success & ~diverged)
      if not live.size:
        break
      reading = self._engine.step(live, actions[live, index])
      steps[live] += 1
      diverged[live] = reading.diverged
      tasks = self._tasks[live]
      for task in np.unique(tasks):
        reached = self._goals[task].holds(reading) & ~reading.diverged
        success[live] |= reached & (tasks == task)
      # The original switches a burner after taking the step's pictures.
      knobs = self.qpos[live][:, self._knobs]
      self._seen_lit[live] = knobs >= goals.STOVE_ON_FROM
      sound = ~reading.diverged
      self.qpos[live[sound]] = reading.qpos[sound]
      self._seen_qpos[live[sound]] = reading.seen_qpos[sound]
      self._seen_fingers[live[sound]] = reading.seen_fingers[sound]
    return env.Progress(steps, success, diverged)

  def observe(
    self,
    slots: Sequence[int],
    cameras: Sequence[str],
    *,
    masks: bool = False,
  ) -> env.Observation:
    """Returns what the original's sensors would report."""
    shots = [self._shot(s, camera, masks) for s in slots for camera in cameras]
    pictures = self._pool.draw(shots) if shots else []
    shape = (len(slots), len(cameras), scene.IMAGE_SIZE, scene.IMAGE_SIZE)

    def turned(frames: list[Any], *channels: int) -> np.ndarray:
      # Evaluations give OpenGL's bottom-up frames a half turn, so policies are
      # trained on an upright picture that is mirrored left to right.
      stacked = np.array(frames, np.uint8).reshape(*shape, *channels)
      return np.ascontiguousarray(stacked[:, :, ::-1, ::-1])

    return env.Observation(
      images=turned([picture.rgb for picture in pictures], 3),
      state=np.array([self._state(slot) for slot in slots]),
      masks=turned([picture.mask for picture in pictures]) if masks else None,
    )

  def describe(self) -> Mapping[str, Any]:
    """Returns the renderer in use and its speed."""
    return self._pool.describe() if "_pool" in vars(self) else {}

  def close(self) -> None:
    """Ends the rendering processes."""
    if "_pool" in vars(self):
      self._pool.close()
      del self._pool

  @functools.cached_property
  def _pool(self) -> pool.Pool:
    fixtures = [name for name, _ in self._layout.fixtures]
    stage = messages.Stage(
      xml=scene.visual_xml(self._assembly, self._layout),
      size=scene.IMAGE_SIZE,
      placed_bodies=tuple(map(scene.root_body, fixtures)),
      switched_sites=tuple(scene.burners(self._layout)),
      mask_values=scene.instance_of_body(self.model, self._layout),
    )
    return pool.Pool(stage, most_workers=self.slots * len(scene.CAMERAS))

  def _shot(self, slot: int, camera: str, mask: bool) -> messages.Shot:
    if camera not in scene.CAMERAS:
      raise errors.unknown("camera", camera, scene.CAMERAS)
    return messages.Shot(
      camera=scene.CAMERAS[camera],
      qpos=self._seen_qpos[slot],
      body_pos=self._starts[slot].fixture_pos,
      body_quat=self._starts[slot].fixture_quat,
      sites_shown=self._seen_lit[slot],
      mask=mask,
    )

  def _state(self, slot: int) -> np.ndarray:
    data = self._arm_data
    data.qpos[:] = self._seen_qpos[slot, : self._arm.nq]
    mujoco.mj_kinematics(self._arm, data)
    return np.concatenate(
      [
        data.site(scene.GRIP_SITE).xpos,
        axis_angle(data.body(scene.HAND_BODY).xquat),
        self._seen_fingers[slot],
      ]
    )


def axis_angle(quaternion: np.ndarray) -> np.ndarray:
  """Converts wxyz as robosuite does, without choosing the shorter way round.

  The hand points down, so the angle hovers around pi. Wrapping it would flip
  the vector's sign in mid-episode, which policies have never seen.

  Args:
    quaternion: A unit quaternion, `[4]`.

  Returns:
    The axis times an angle in [0, 2 pi], `[3]`.
  """
  scalar = np.clip(quaternion[0], -1.0, 1.0)
  sine = np.sqrt(1.0 - scalar**2)
  if sine == 0:
    return np.zeros(3)
  return quaternion[1:] * 2 * np.arccos(scalar) / sine
