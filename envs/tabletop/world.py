"""A batch of episodes on the tabletop."""

from collections.abc import Callable, Mapping, Sequence
import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from vlatrace_jax import env
from vlatrace_jax import errors
from vlatrace_jax.envs.tabletop import arm
from vlatrace_jax.envs.tabletop import blocks
from vlatrace_jax.envs.tabletop import cameras as cameras_lib
from vlatrace_jax.envs.tabletop import catalog
from vlatrace_jax.envs.tabletop import mjx_engine
from vlatrace_jax.envs.tabletop import mujoco_engine
from vlatrace_jax.envs.tabletop import physics as physics_lib
from vlatrace_jax.envs.tabletop import scene

ENGINES = ("mujoco", "mjx")

_FILM_SIZE = 320


class World:
  """Implements `env.DeviceEnv`. On `mjx`, its state stays on the device."""

  steps_per_second = scene.STEPS_PER_SECOND
  instances = scene.INSTANCES
  image_size = cameras_lib.IMAGE_SIZE

  def __init__(
    self,
    tasks: Sequence[catalog.Task],
    find_start: Callable[[int, int], scene.Frame],
    *,
    physics: str,
    slots: int,
  ):
    """Builds the world.

    Args:
      tasks: The suite's tasks.
      find_start: Returns the start of a task's trial.
      physics: One of `ENGINES`.
      slots: How many episodes run at once.
    """
    self.slots = slots
    self._tasks, self._find_start = tasks, find_start
    self._on_device = physics == "mjx"
    self._advance: Callable[..., Any] = mjx_engine.advance
    if not self._on_device:
      simulate = mujoco_engine.Simulator(slots)
      self._advance = functools.partial(physics_lib.advance, simulate)
    # MJX steps idle slots too, so they need a sound state.
    self._state = physics_lib.at_rest(
      [find_start(0, 0)] * slots, np.stack([tasks[0].goal] * slots)
    )
    if not self._on_device:  # Or the first episodes would start less exactly.
      exact = jax.tree.map(np.float64, self._state.motion)
      self._state = self._state._replace(motion=exact)
    self._fresh: dict[int, tuple[scene.Frame, np.ndarray]] = {}
    self._qpos: np.ndarray | None = None

  @property
  def state(self) -> physics_lib.State:
    """Every slot's episode. Resets reach it together, in one transfer."""
    if self._fresh:
      frames, goals = zip(*self._fresh.values(), strict=True)
      rows = np.full(self.slots, -1)
      rows[list(self._fresh)] = np.arange(len(frames))
      new = jax.tree.map(
        lambda leaf: leaf[rows], physics_lib.at_rest(frames, np.stack(goals))
      )
      merge = _merge_on_device if self._on_device else _merge
      self._state, self._fresh = merge(rows >= 0, new, self._state), {}
    return self._state

  @property
  def qpos(self) -> np.ndarray:
    """Every slot's joint positions, on the host."""
    if self._qpos is None:
      self._qpos = np.asarray(self.state.motion.qpos)
    return self._qpos

  def reset(self, slot: int, task: int, trial: int) -> None:
    """Puts one slot at the start of an episode."""
    self.place(slot, self._find_start(task, trial), self._tasks[task].goal)

  def place(self, slot: int, start: scene.Frame, goal: np.ndarray) -> None:
    """Puts one slot at any start, with any goal."""
    self._fresh[slot], self._qpos = (start, goal), None

  def step(self, actions: Any, counts: Any) -> env.Progress:
    """Executes each slot's actions, testing its goal after every one."""
    return jax.device_get(self.start_steps(actions, counts))

  def start_steps(self, actions: Any, counts: Any) -> env.Progress:
    """Like `step`, but on `mjx` it waits for and fetches nothing."""
    xp: Any = jnp if self._on_device else np
    env.check_actions(actions, self.slots, arm.ACTION_WIDTH)
    actions = xp.asarray(actions, xp.float32)
    counts = xp.asarray(counts, xp.int32)
    state, progress = self.state, physics_lib.no_progress(self.slots)
    for action in xp.unstack(actions, axis=1):
      state, progress = self._advance(state, progress, action, counts)
    self._state, self._qpos = state, None
    return progress

  def look(self, slots: Sequence[int], cameras: Sequence[str]) -> jax.Array:
    """Returns a row of pictures for every slot. Only `slots` need be drawn."""
    return self._draw(slots, cameras, masks=False)

  def observe(
    self,
    slots: Sequence[int],
    cameras: Sequence[str],
    *,
    masks: bool = False,
  ) -> env.Observation:
    """Returns pictures, masks and proprioception, on the host."""
    rows = list(slots)

    def drawn(masks: bool) -> np.ndarray:
      if cameras:
        return np.asarray(self._draw(rows, cameras, masks=masks))[rows]
      shape = (len(rows), 0, self.image_size, self.image_size, 3)
      return np.zeros(shape[:-1] if masks else shape, np.uint8)

    return env.Observation(
      images=drawn(masks=False),
      state=arm.proprioception(self.qpos[rows]),
      masks=drawn(masks=True) if masks else None,
    )

  def film(self, slots: Sequence[int], cameras: Sequence[str]) -> np.ndarray:
    """Returns what `observe` would draw, but large enough for people."""
    frames, names = jax.device_get(self.state.frame), _checked(cameras)
    return np.stack(
      [
        _draw_one(scene.Frame(*(it[slot] for it in frames)), names)
        for slot in slots
      ]
    )

  def describe(self) -> Mapping[str, Any]:
    """Returns the renderer in use."""
    return {"renderer": "JAX ray caster"}

  def close(self) -> None:
    """Does nothing: the world holds no process and no file."""

  def _draw(
    self, slots: Sequence[int], cameras: Sequence[str], *, masks: bool
  ) -> jax.Array:
    wanted = np.zeros(self.slots, bool)
    wanted[list(slots)] = True
    return _draw_slots(self.state.frame, wanted, _checked(cameras), masks)


def _checked(cameras: Sequence[str]) -> tuple[str, ...]:
  for camera in cameras:
    if camera not in scene.CAMERAS:
      raise errors.unknown("camera", camera, scene.CAMERAS)
  return tuple(cameras)


def _merge(fresh: Any, new: Any, old: Any) -> Any:
  xp = fresh.__array_namespace__()
  return jax.tree.map(lambda a, b: xp.where(fresh, a.T, b.T).T, new, old)


_merge_on_device = jax.jit(_merge)


@functools.partial(jax.jit, static_argnames=("cameras", "masks"))
def _draw_slots(
  frames: scene.Frame, wanted: jax.Array, cameras: tuple[str, ...], masks: bool
) -> jax.Array:
  return blocks.map_wanted(
    lambda frame: cameras_lib.draw(frame, cameras)[masks], wanted, frames
  )


@functools.partial(jax.jit, static_argnames="cameras")
def _draw_one(frame: scene.Frame, cameras: tuple[str, ...]) -> jax.Array:
  return cameras_lib.draw(frame, cameras, _FILM_SIZE)[0]
