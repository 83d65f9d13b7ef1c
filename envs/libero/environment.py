"""A batch of episodes in one LIBERO scene."""

from collections.abc import Callable, Mapping, Sequence
from concurrent import futures
import dataclasses
import functools
import itertools
from typing import Any, NamedTuple

import mujoco
import numpy as np

from vlatrace_jax import env
from vlatrace_jax import errors
from vlatrace_jax import failures
from vlatrace_jax import robot
from vlatrace_jax import task as task_lib
from vlatrace_jax.envs import scoring
from vlatrace_jax.envs import tracking
from vlatrace_jax.envs.libero import bddl
from vlatrace_jax.envs.libero import distractors as distractors_lib
from vlatrace_jax.envs.libero import editing
from vlatrace_jax.envs.libero import goals
from vlatrace_jax.envs.libero import mjcf
from vlatrace_jax.envs.libero import perturbing
from vlatrace_jax.envs.libero import scene
from vlatrace_jax.envs.libero import scene_editor
from vlatrace_jax.envs.physics import engine as engine_lib
from vlatrace_jax.envs.physics import engines
from vlatrace_jax.envs.physics import mujoco_engine
from vlatrace_jax.envs.rendering import messages
from vlatrace_jax.envs.rendering import renderers


class Setup(NamedTuple):
  """What a task changes beyond its file. By default nothing.

  Attributes:
    look: How its images differ.
    posture: The joint angles that the controller rests at. Only MuJoCo's own
      engine takes any.
    corrupt: Changes the main camera's image, given the steps taken so far. The
      image has its bottom row first.
  """

  look: messages.Look = messages.USUAL_LOOK
  posture: np.ndarray | None = None
  corrupt: Callable[[np.ndarray, int], np.ndarray] | None = None


class Environment:
  """An `env.ProbedEnv`. No renderer starts until a camera is read."""

  steps_per_second = 20
  steps_on_any_thread = True

  def __init__(
    self,
    assembly: mjcf.Assembly,
    problems: Mapping[int, bddl.Problem],
    default_specs: Mapping[int, task_lib.TaskSpec],
    find_start: Callable[[int, int], engine_lib.Start],
    *,
    physics: str,
    slots: int,
    absolute: bool = False,
    edited: Sequence[tuple[int, task_lib.TaskSpec]] = (),
    shows_burners: bool = True,
    renderer: str = "gl",
    distractors: distractors_lib.Distractors | None = None,
    find_setup: Callable[[int], Setup] = lambda task: Setup(),
  ):
    """Builds the scene.

    Args:
      assembly: The scene that the tasks share.
      problems: Task files by task number.
      default_specs: Each task as it is without an edit.
      find_start: Returns the start of a task's trial.
      physics: One of `engines.NAMES`.
      slots: How many episodes run at once.
      absolute: Whether actions are poses to reach, not moves.
      edited: The edited specs that those tasks may be run with.
      shows_burners: Whether a lit burner is drawn.
      renderer: One of `renderers.NAMES`.
      distractors: Those of the scene, if an edited spec has any.
      find_setup: Returns a task's.
    """
    self.slots = slots
    self.steps_in_parts = physics == "mujoco"
    self._assembly, self._distractors = assembly, distractors
    self._layout = mjcf.Layout.of(next(iter(problems.values())))
    self.instances = scene.instance_names(self._layout)
    self._things = self.instances[1 : -len(scene.ROBOT_PARTS)]
    specs = [*default_specs.items(), *edited]
    goal_problems_of = {
      (task, brief.goals): [
        dataclasses.replace(problems[task], goal=goal.predicates)
        for goal in brief.goals
      ]
      for task, brief in specs
    }
    touches = [("gripper", name) for name in self._things]
    touches += goals.touches(
      itertools.chain.from_iterable(goal_problems_of.values())
    )
    physics_scene = scene.compile_physics(assembly, self._layout, touches)
    self.model = physics_scene.model
    self.editor = scene_editor.SceneEditor(physics_scene, self._layout)
    self._default_specs = default_specs
    # Each pair of a task and its goals that a slot may run, and their tests.
    self._variants = list(goal_problems_of)
    self._goals = [
      [goals.Goal(problem, self.model, touches) for problem in goal_problems]
      for goal_problems in goal_problems_of.values()
    ]
    self._sizes = (len(self._things), max(map(len, self._goals)))
    self._specs = [specs[0][1]] * slots
    self._looks = [messages.USUAL_LOOK] * slots
    self._find_setup, self._setups = find_setup, [Setup()] * slots
    self._steps_taken = np.zeros(slots, int)
    self._shifts = np.zeros((slots, 1, 3))  # Of perturbed layouts.
    self._score = scoring.start(self._specs, *self._sizes)
    self._most_predicates = max(
      len(goal.predicates) for _, spec in specs for goal in spec.goals
    )
    self._tracker = tracking.Tracker(slots, self._things)
    self._grip_site = self.model.site(scene.GRIP_SITE).id
    self._root_bodies = [
      self.model.body(scene.root_body(name)).id for name in self._things
    ]
    self._shows_burners, self._renderer_name = shows_burners, renderer
    self._find_start = find_start
    self._engine = engines.build(
      physics, dataclasses.replace(physics_scene, absolute=absolute), slots
    )
    self._arm = physics_scene.arm
    self._arm_data = mujoco.MjData(self._arm)
    self._knobs = [
      self.model.joint(knob).qposadr[0]
      for knob in scene.burners(self._layout).values()
    ]
    self._starts: dict[int, engine_lib.Start] = {}
    self._variant_of_slot = np.zeros(slots, int)
    self.qpos = np.zeros((slots, self.model.nq))
    self._qvel = np.zeros((slots, self.model.nv))
    self._gripper = np.zeros((slots, 2))
    self._seen_qpos = np.zeros((slots, self.model.nq))
    self._seen_fingers = np.zeros((slots, 2))
    self._seen_lit = np.zeros((slots, len(self._knobs)), bool)

  def reset(
    self,
    slot: int,
    task: int,
    trial: int,
    brief: task_lib.TaskSpec | None = None,
  ) -> None:
    """Puts one slot at the start of an episode."""
    self.place(slot, task, self._find_start(task, trial), brief)

  def place(
    self,
    slot: int,
    task: int,
    start: engine_lib.Start,
    brief: task_lib.TaskSpec | None = None,
  ) -> None:
    """Puts one slot at any start."""
    if start.qpos.shape != (self.model.nq,):
      raise errors.UserError(
        f"Task {task} starts from {start.qpos.size} joint values, but its "
        f"scene has {self.model.nq}. Run `vlatrace doctor` to check its files."
      )
    brief = brief or self._default_specs[task]
    start = editing.apply(start, brief.changes, self.editor, self._layout)
    start, self._shifts[slot] = perturbing.shift_layout(
      start, brief.perturbation(task_lib.OBJECTS), self.editor, self._layout
    )
    start = perturbing.move_hand(
      start, brief.perturbation(task_lib.START_POSE), self.editor
    )
    setup = self._setups[slot] = self._find_setup(task)
    self._looks[slot] = self._look(start, brief, setup.look)
    self._steps_taken[slot] = 0
    if setup.posture is None:
      self._engine.reset(slot, start)
    else:
      assert isinstance(self._engine, mujoco_engine.MujocoEngine)
      self._engine.reset(slot, start, rest_posture=setup.posture)
    self._starts[slot], self._specs[slot] = start, brief
    self._tracker.reset(slot)
    self._variant_of_slot[slot] = self._variants.index((task, brief.goals))
    fresh = scoring.start([brief], *self._sizes)
    for field, (value,) in zip(self._score, fresh, strict=True):
      field[slot] = value
    self.qpos[slot] = start.qpos
    self._qvel[slot] = start.qvel
    self._gripper[slot] = start.gripper
    self._seen_qpos[slot] = start.seen_qpos
    self._seen_fingers[slot] = start.seen_fingers
    self._seen_lit[slot] = start.seen_qpos[self._knobs] >= goals.STOVE_ON_FROM

  def snapshot(self, slot: int) -> engine_lib.Start:
    """Returns a slot's state, from which `place` can go on.

    The orientation that the controller holds is still the start's. It matters
    only to an action that does not turn the hand at all.

    Args:
      slot: One that has been reset.
    """
    return dataclasses.replace(
      self._starts[slot],
      qpos=self.qpos[slot].copy(),
      qvel=self._qvel[slot].copy(),
      gripper=self._gripper[slot].copy(),
      seen_qpos=self._seen_qpos[slot].copy(),
      seen_fingers=self._seen_fingers[slot].copy(),
    )

  def step(self, actions: np.ndarray, counts: np.ndarray) -> env.Progress:
    """Executes each slot's actions, testing its goal after every one."""
    env.check_actions(actions, self.slots, robot.SINGLE_ARM.action_width)
    steps = np.zeros(self.slots, int)
    success, diverged = np.zeros((2, self.slots), bool)
    for index in range(max(counts)):
      (live,) = np.nonzero((index < counts) & ~success & ~diverged)
      if not live.size:
        break
      result = self._engine.step(live, actions[live, index])
      steps[live] += 1
      diverged[live] = result.diverged
      success |= self._keep_score(live, result, actions[:, index])
      # The original switches a burner after taking the step's images.
      knobs = self.qpos[live][:, self._knobs]
      self._seen_lit[live] = knobs >= goals.STOVE_ON_FROM
      valid = ~result.diverged
      self.qpos[live[valid]] = result.qpos[valid]
      self._qvel[live[valid]] = result.qvel[valid]
      self._gripper[live[valid]] = result.gripper[valid]
      self._seen_qpos[live[valid]] = result.seen_qpos[valid]
      self._seen_fingers[live[valid]] = result.seen_fingers[valid]
    self._steps_taken[steps > 0] += steps[steps > 0]
    return env.Progress(steps, success, diverged)

  def verdict(self, slot: int) -> task_lib.Verdict:
    """Returns what a slot's episode has done."""
    return scoring.verdict(self._score, slot, self._specs[slot], self._things)

  def path(self, slot: int) -> failures.Path | None:
    """Implements `env.TrackedEnv`."""
    return self._tracker.path(slot, self._specs[slot])

  def has_grasped(self, slot: int) -> bool:
    """Implements `env.GraspingEnv`."""
    return bool(self._score.grasped[slot])

  def inspect(self, slot: int) -> env.Inspection:
    """Implements `env.InspectableEnv`."""
    start, editor = self._starts[slot], self.editor
    editor.load(self.qpos[slot], start.fixture_pos, start.fixture_quat)
    mujoco.mj_kinematics(editor.model, editor.data)
    positions = {
      name: editor.data.body(scene.root_body(name)).xpos.copy()
      for name in self._things
    }
    return env.Inspection(positions, holding=bool(self._score.grasping[slot]))

  def observe(
    self,
    slots: Sequence[int],
    cameras: Sequence[str],
    *,
    masks: bool = False,
  ) -> env.Observation:
    """Returns what the original's sensors would report."""
    return self.observe_later(slots, cameras, masks=masks)()

  def observe_later(
    self,
    slots: Sequence[int],
    cameras: Sequence[str],
    *,
    masks: bool = False,
  ) -> Callable[[], env.Observation]:
    """Starts `observe`. Until it is waited for, only other slots may change."""
    requests = [
      self._request(slot, camera, masks) for slot in slots for camera in cameras
    ]
    state = np.array([self._state(slot) for slot in slots])
    shape = (len(slots), len(cameras), scene.IMAGE_SIZE, scene.IMAGE_SIZE)
    renderer = self._renderer if requests else None
    corruptions = [
      self._corruption(slot, camera) for slot in slots for camera in cameras
    ]

    def rotated(frames: list[Any], *channels: int) -> np.ndarray:
      # Evaluations give OpenGL's bottom-up frames a half turn, so policies are
      # trained on an upright image that is mirrored left to right.
      turned = np.empty((len(frames), *shape[2:], *channels), np.uint8)
      for frame, new in zip(frames, turned, strict=True):
        # A channel at a time is several times as fast as pixel by pixel.
        for channel in np.ndindex(*channels):
          new[..., *channel] = frame[::-1, ::-1, *channel]
      return turned.reshape(*shape, *channels)

    def draw() -> env.Observation:
      images = renderer.draw(requests) if renderer else []
      colours = [
        corrupt(image.rgb) if corrupt else image.rgb
        for corrupt, image in zip(corruptions, images, strict=True)
      ]
      return env.Observation(
        rotated(colours, 3),
        state,
        rotated([image.mask for image in images]) if masks else None,
      )

    # Warp draws in this process, and may be stepping too.
    if renderer is None or self._renderer_name == "warp":
      return draw
    return self._dispatcher.submit(draw).result

  def describe(self) -> Mapping[str, Any]:
    """Returns the renderer in use and its speed."""
    started = "_renderer" in vars(self)
    return self._renderer.describe() if started else {}

  def close(self) -> None:
    """Ends the rendering processes."""
    if "_dispatcher" in vars(self):
      # Closing the renderer ends a draw that is under way, or has stalled.
      self._dispatcher.shutdown(wait=False, cancel_futures=True)
      del self._dispatcher
    if "_renderer" in vars(self):
      self._renderer.close()
      del self._renderer

  def _keep_score(
    self, live: np.ndarray, result: engine_lib.StepResult, actions: np.ndarray
  ) -> np.ndarray:
    moved = np.isin(np.arange(self.slots), live[~result.diverged])
    touching, holding = (
      np.zeros((self.slots, size), bool) for size in self._sizes
    )
    touching[live] = result.sensors[:, : len(self._things)] > 0
    subgoals = np.zeros((*holding.shape, self._most_predicates), bool)
    # Goals see a shifted layout where it was, so the table's regions follow it.
    unshifted = result._replace(
      body_pos=result.body_pos - self._shifts[live],
      site_pos=result.site_pos - self._shifts[live],
    )
    for number in np.unique(self._variant_of_slot[live]):
      rows = self._variant_of_slot[live] == number
      for column, goal in enumerate(self._goals[number]):
        held = goal.subgoals(unshifted)[rows]
        subgoals[live[rows], column, : held.shape[1]] = held
        holding[live[rows], column] = held.all(axis=1)
    valid = ~result.diverged
    poses = tracking.Poses(
      hand=result.site_pos[valid, self._grip_site],
      positions=result.body_pos[valid][:, self._root_bodies],
      touching=touching[moved],
      subgoals=subgoals[moved],
    )
    self._tracker.add(live[valid], poses)
    self._score, ended = scoring.update(
      self._score, moved, touching, holding, closing=actions[:, -1] > 0
    )
    return ended

  @functools.cached_property
  def _dispatcher(self) -> futures.Executor:
    """The one thread that talks to the rendering processes."""
    return futures.ThreadPoolExecutor(1)

  @functools.cached_property
  def _renderer(self) -> renderers.Renderer:
    fixtures = [name for name, _ in self._layout.fixtures]
    added = self._distractors
    assembly = added.assembly if added else self._assembly
    visual_scene = messages.VisualScene(
      xml=scene.visual_xml(assembly, self._layout),
      size=scene.IMAGE_SIZE,
      placed_bodies=tuple(map(scene.root_body, fixtures)),
      switched_sites=tuple(scene.burners(self._layout)),
      mask_values=scene.instance_of_body(self.model, self._layout),
      optional_bodies=added.bodies if added else (),
      surfaces=scene.surface_materials(assembly),
    )
    most_requests = self.slots * len(scene.CAMERAS)
    return renderers.build(self._renderer_name, visual_scene, most_requests)

  def _look(
    self, start: engine_lib.Start, spec: task_lib.TaskSpec, usual: messages.Look
  ) -> messages.Look:
    look = perturbing.look(spec, self._layout.arena, usual)
    if (added := spec.perturbation(task_lib.DISTRACTORS)).severity:
      assert self._distractors, "Open the suite with this spec in `edited`."
      poses = self._distractors.place(start, added)
      look = dataclasses.replace(look, shown_bodies=poses)
    return look

  def _corruption(
    self, slot: int, camera: str
  ) -> Callable[[np.ndarray], np.ndarray] | None:
    corrupt, steps = self._setups[slot].corrupt, int(self._steps_taken[slot])
    if corrupt is None or camera != "main":
      return None
    return lambda image: corrupt(image, steps)

  def _request(self, slot: int, camera: str, mask: bool) -> messages.Request:
    if camera not in scene.CAMERAS:
      raise errors.unknown("camera", camera, scene.CAMERAS)
    return messages.Request(
      camera=scene.CAMERAS[camera],
      qpos=self._seen_qpos[slot],
      body_pos=self._starts[slot].fixture_pos,
      body_quat=self._starts[slot].fixture_quat,
      sites_shown=self._seen_lit[slot] & self._shows_burners,
      mask=mask,
      series=slot,
      colours={
        self.instances.index(change.thing): editing.colour(change.colour)
        for change in self._specs[slot].changes
        if change.colour
      },
      look=self._looks[slot],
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
