"""A batch of episodes on the tabletop."""

from collections.abc import Callable, Mapping, Sequence
import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from vlatrace_jax import devices
from vlatrace_jax import env
from vlatrace_jax import errors
from vlatrace_jax import failures
from vlatrace_jax import robot
from vlatrace_jax import task as task_lib
from vlatrace_jax.envs import scoring
from vlatrace_jax.envs import tracking
from vlatrace_jax.envs.tabletop import arm
from vlatrace_jax.envs.tabletop import blocks
from vlatrace_jax.envs.tabletop import cameras as cameras_lib
from vlatrace_jax.envs.tabletop import catalog
from vlatrace_jax.envs.tabletop import contact
from vlatrace_jax.envs.tabletop import editing
from vlatrace_jax.envs.tabletop import goals
from vlatrace_jax.envs.tabletop import mujoco_engine
from vlatrace_jax.envs.tabletop import perturbing
from vlatrace_jax.envs.tabletop import physics as physics_lib
from vlatrace_jax.envs.tabletop import scene

_VIDEO_SIZE = 320
_MOST_GOALS = 2


class Environment:
  """An `env.DeviceEnv` and `ProbedEnv`. On `mjx`, it stays on the device."""

  steps_per_second = scene.STEPS_PER_SECOND
  instances = scene.INSTANCES
  image_size = cameras_lib.IMAGE_SIZE

  def __init__(
    self,
    tasks: Sequence[catalog.Task],
    find_start: Callable[[int, int], scene.Configuration],
    *,
    physics: str,
    slots: int,
  ):
    """Builds the environment.

    Args:
      tasks: The suite's tasks.
      find_start: Returns the start of a task's trial.
      physics: `mujoco` or `mjx`.
      slots: How many episodes run at once. Each device gets as many.
    """
    self.slots = slots = devices.whole_blocks(slots)
    self._tasks, self._find_start = tasks, find_start
    self._on_device = physics == "mjx"
    self.steps_in_parts = not self._on_device
    self._advance: Callable[..., Any]
    if self._on_device:
      # MJX imports Warp, which takes seconds.
      from vlatrace_jax.envs.tabletop import mjx_engine

      self._advance = mjx_engine.advance
    else:
      simulate = mujoco_engine.Simulator(slots)
      self._advance = functools.partial(physics_lib.advance, simulate)
    # MJX steps idle slots too, so they need a valid state.
    self._state = physics_lib.at_rest(
      [find_start(0, 0)] * slots, np.stack([tasks[0].goal] * slots)
    )
    if not self._on_device:  # The C engine works in float64.
      exact = jax.tree.map(np.float64, self._state.motion)
      self._state = self._state._replace(motion=exact)
    self._task_specs = [tasks[0].brief] * slots
    self._score, self._goals = _initial_score(self._task_specs)
    self._pending_resets: dict[int, scene.Configuration] = {}
    self._looks: dict[int, perturbing.Look] = {}  # Of perturbed slots only.
    self._fetched: scoring.Score | None = None
    self._qpos: np.ndarray | None = None
    self._tracker = tracking.Tracker(slots, scene.ITEMS)

  @property
  def state(self) -> physics_lib.State:
    """Every slot's episode. Resets reach it together, in one transfer."""
    if self._pending_resets:
      rows = np.full(self.slots, -1)
      rows[list(self._pending_resets)] = np.arange(len(self._pending_resets))
      score, encoded_goals = _initial_score(
        [self._task_specs[slot] for slot in self._pending_resets]
      )
      # With two goals, only the score may end an episode. So the physics gets
      # a goal that never holds: object 0 on itself.
      only = np.where(score.wanted[:, 1, None, None], 0, encoded_goals[:, 0])
      state = physics_lib.at_rest(list(self._pending_resets.values()), only)
      new = jax.tree.map(lambda leaf: leaf[rows], (state, score, encoded_goals))
      merge = _merge_on_device if self._on_device else _merge
      self._state, self._score, self._goals = merge(
        rows >= 0, new, (self._state, self._score, self._goals)
      )
      self._pending_resets = {}
    return self._state

  @property
  def qpos(self) -> np.ndarray:
    """Every slot's joint positions, on the host."""
    if self._qpos is None:
      self._qpos = np.asarray(self.state.motion.qpos)
    return self._qpos

  def reset(
    self,
    slot: int,
    task: int,
    trial: int,
    brief: task_lib.TaskSpec | None = None,
  ) -> None:
    """Puts one slot at the start of an episode."""
    brief = brief or self._tasks[task].brief
    self.place(slot, self._find_start(task, trial), brief)

  def place(
    self, slot: int, start: scene.Configuration, brief: task_lib.TaskSpec
  ) -> None:
    """Puts one slot at any start, with any task spec."""
    if brief.changes:
      start = editing.apply(start, brief)
    if brief.perturbations:
      start = perturbing.move(start, brief)
    self._looks.pop(slot, None)
    if brief.changes_look:
      self._looks[slot] = perturbing.look(start, brief)
    self._pending_resets[slot] = start
    self._task_specs[slot], self._qpos, self._fetched = brief, None, None
    self._tracker.reset(slot)

  def verdict(self, slot: int) -> task_lib.Verdict:
    """Returns what a slot's episode has done."""
    brief = self._task_specs[slot]
    return scoring.verdict(self._score_on_host(), slot, brief, scene.OBJECTS)

  def path(self, slot: int) -> failures.Path | None:
    """Implements `env.TrackedEnv`."""
    return self._tracker.path(slot, self._task_specs[slot])

  def has_grasped(self, slot: int) -> bool:
    """Implements `env.GraspingEnv`."""
    return bool(self._score_on_host().grasped[slot])

  def inspect(self, slot: int) -> env.Inspection:
    """Implements `env.InspectableEnv`."""
    places = np.asarray(self.state.configuration.places)[slot]
    on_table = np.pad(places, [(0, 0), (0, 1)])
    positions = [*scene.object_positions(self.qpos[slot]), *on_table]
    return env.Inspection(
      positions=dict(zip(scene.ITEMS, positions, strict=True)),
      holding=bool(self._score_on_host().grasping[slot]),
    )

  def step(self, actions: Any, counts: Any) -> env.Progress:
    """Executes each slot's actions, testing its goal after every one."""
    progress, by_step = jax.device_get(self._start_steps(actions, counts))
    for moved, poses in by_step:
      slots = np.flatnonzero(moved)
      self._tracker.add(
        slots, tracking.Poses(*(field[slots] for field in poses))
      )
    return progress

  def start_steps(self, actions: Any, counts: Any) -> env.Progress:
    """Like `step`, but on `mjx` it fetches nothing, so it keeps no path."""
    return self._start_steps(actions, counts)[0]

  def _start_steps(
    self, actions: Any, counts: Any
  ) -> tuple[env.Progress, list[tuple[Any, tracking.Poses]]]:
    """Also returns, for each step, which slots took it and where it led."""
    xp: Any = jnp if self._on_device else np
    env.check_actions(actions, self.slots, robot.SINGLE_ARM.action_width)
    actions = xp.asarray(actions, xp.float32)
    counts = xp.asarray(counts, xp.int32)
    state, progress = self.state, physics_lib.no_progress(self.slots)
    keep_score = _keep_score_on_device if self._on_device else _keep_score
    by_step = []
    for action in xp.unstack(actions, axis=1):
      state, after = self._advance(state, progress, action, counts)
      self._score, progress, moved, poses = keep_score(
        self._score, self._goals, state, progress, after, action
      )
      by_step.append((moved, poses))
    self._state, self._qpos, self._fetched = state, None, None
    return progress, by_step

  def look(self, slots: Sequence[int], cameras: Sequence[str]) -> jax.Array:
    """Returns a row of images for every slot. Only `slots` need be drawn."""
    return self._draw(slots, cameras, masks=False)[0]

  def look_with_masks(
    self, slots: Sequence[int], cameras: Sequence[str]
  ) -> tuple[jax.Array, jax.Array]:
    """Returns the same images, and their instance masks."""
    return self._draw(slots, cameras, masks=True)

  def observe(
    self,
    slots: Sequence[int],
    cameras: Sequence[str],
    *,
    masks: bool = False,
  ) -> env.Observation:
    """Returns images, masks and proprioception, on the host."""
    rows = list(slots)
    shape = (len(rows), 0, self.image_size, self.image_size)
    drawn = [np.zeros((*shape, 3), np.uint8), np.zeros(shape, np.uint8)]
    if cameras:
      both = self._draw(rows, cameras, masks=masks)
      drawn = [np.asarray(pixels)[rows] for pixels in both]
    return env.Observation(
      images=drawn[0],
      state=arm.proprioception(self.qpos[rows]),
      masks=drawn[1] if masks else None,
    )

  def film(self, slots: Sequence[int], cameras: Sequence[str]) -> np.ndarray:
    """Returns what `observe` would draw, but large enough for people."""
    configurations = jax.device_get(self.state.configuration)
    names = _checked(cameras)
    return np.stack(
      [
        _draw_one(
          scene.Configuration(*(field[slot] for field in configurations)),
          self._looks.get(slot),
          names,
        )
        for slot in slots
      ]
    )

  def describe(self) -> Mapping[str, Any]:
    """Returns the renderer in use."""
    return {"renderer": "JAX ray caster"}

  def close(self) -> None:
    """Does nothing: the environment holds no process and no file."""

  def _score_on_host(self) -> scoring.Score:
    if self._fetched is None:
      _, self._fetched = self.state, jax.device_get(self._score)
    return self._fetched

  def _draw(
    self, slots: Sequence[int], cameras: Sequence[str], *, masks: bool
  ) -> Any:
    configurations, names = self.state.configuration, _checked(cameras)
    every_slot = np.arange(self.slots)
    wanted = np.isin(every_slot, list(slots))
    perturbed = wanted & np.isin(every_slot, list(self._looks))
    # Two programs, since one would round the other slots' pixels differently.
    drawn = _draw_slots(configurations, None, wanted & ~perturbed, names, masks)
    if not perturbed.any():
      return drawn
    filler = next(iter(self._looks.values()))
    by_slot = [self._looks.get(slot, filler) for slot in range(self.slots)]
    looks = perturbing.Look(*map(np.stack, zip(*by_slot, strict=True)))
    changed = _draw_slots(configurations, looks, perturbed, names, masks)
    return _merge_on_device(perturbed, changed, drawn)


def _checked(cameras: Sequence[str]) -> tuple[str, ...]:
  for camera in cameras:
    if camera not in scene.CAMERAS:
      raise errors.unknown("camera", camera, scene.CAMERAS)
  return tuple(cameras)


def _initial_score(
  specs: Sequence[task_lib.TaskSpec],
) -> tuple[scoring.Score, np.ndarray]:
  """Returns the score at the start, and goals, `[slots, goals, 2, 2]`."""
  score = scoring.start(specs, len(scene.OBJECTS), _MOST_GOALS)
  return score, np.stack([_encoded(spec.goals) for spec in specs])


@functools.lru_cache(maxsize=1024)
def _encoded(task_goals: tuple[task_lib.Goal, ...]) -> np.ndarray:
  first, second = task_goals if len(task_goals) > 1 else task_goals * 2
  return np.stack([goals.encode(goal.predicates) for goal in (first, second)])


def _keep_score(
  score: scoring.Score,
  encoded_goals: Any,
  state: physics_lib.State,
  before: env.Progress,
  after: env.Progress,
  actions: Any,
) -> tuple[scoring.Score, env.Progress, Any, tracking.Poses]:
  """Returns the score, the progress, which slots moved, and their poses."""
  qpos = state.motion.qpos
  xp = qpos.__array_namespace__()
  by_goal = [
    goals.subgoals_reached(state.configuration, state.motion.qvel, goal)
    for goal in xp.unstack(encoded_goals, axis=1)
  ]
  subgoals, touching = xp.stack(by_goal, axis=1), contact.touching(qpos)
  moved = (after.steps > before.steps) & ~after.diverged
  score, ended = scoring.update(
    score,
    moved,
    touching,
    xp.all(subgoals, axis=-1),
    closing=actions[:, -1] > 0,
  )
  # The plate and the mat are painted on the table, and cannot be touched.
  places = xp.pad(state.places, [(0, 0), (0, 0), (0, 1)])
  poses = tracking.Poses(
    hand=arm.pose(qpos)[:, :3],
    positions=xp.concat([scene.object_positions(qpos), places], axis=1),
    touching=xp.pad(touching, [(0, 0), (0, len(scene.PLACES))]),
    subgoals=subgoals,
  )
  return score, after._replace(success=after.success | ended), moved, poses


_keep_score_on_device = jax.jit(devices.over_rows(_keep_score))


def _merge(fresh: Any, new: Any, old: Any) -> Any:
  xp = fresh.__array_namespace__()
  return jax.tree.map(
    lambda new, old: xp.where(fresh, new.T, old.T).T, new, old
  )


_merge_on_device = jax.jit(devices.over_rows(_merge))


@functools.partial(jax.jit, static_argnames=("cameras", "masks"))
def _draw_slots(
  configurations: scene.Configuration,
  looks: perturbing.Look | None,
  wanted: jax.Array,
  cameras: tuple[str, ...],
  masks: bool,
) -> tuple[jax.Array, ...]:
  def draw(
    configuration: scene.Configuration, look: perturbing.Look | None
  ) -> tuple[jax.Array, ...]:
    return cameras_lib.draw(configuration, cameras, look=look)[: 1 + masks]

  spread = devices.over_rows(functools.partial(blocks.map_wanted, draw))
  return spread(wanted, configurations, looks)


@functools.partial(jax.jit, static_argnames="cameras")
def _draw_one(
  configuration: scene.Configuration,
  look: perturbing.Look | None,
  cameras: tuple[str, ...],
) -> jax.Array:
  return cameras_lib.draw(configuration, cameras, _VIDEO_SIZE, look)[0]
