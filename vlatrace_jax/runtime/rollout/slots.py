"""The episodes under way in one environment: begun, observed and stepped."""

from collections.abc import Callable, Sequence
import dataclasses
import functools
from typing import Any, NamedTuple, cast

import numpy as np

from vlatrace_jax import env
from vlatrace_jax import errors
from vlatrace_jax import failures
from vlatrace_jax import observations
from vlatrace_jax import policy as policy_lib
from vlatrace_jax import task as task_lib
from vlatrace_jax.interventions import base
from vlatrace_jax.runtime import acting
from vlatrace_jax.runtime import querying
from vlatrace_jax.runtime.rollout import episodes


@dataclasses.dataclass(eq=False)
class Slot:
  """An episode under way. It stays with one replica of the policy.

  Attributes:
    owner: The slots of its environment.
    index: Its place among them.
    replica: Which of the actor's devices runs it.
    episode: Which episode it is.
    instruction: Its task's text.
    scene: What its condition must know of the scene, without the masks.
    donor_instruction: Its task's text under the condition's donor, if any.
    steps: How many actions have been executed.
    succeeded: Whether its goals have ended it.
    error: What has gone wrong, if anything has.
    chunk: Its next actions, until they are executed.
    last_action: The last one executed, which some policies are fed.
    executed: All that have been, in pieces of `[steps, values]`.
  """

  owner: "Slots"
  index: int
  replica: int
  episode: episodes.Episode
  instruction: str
  scene: base.Scene
  donor_instruction: str | None = None
  steps: int = 0
  succeeded: bool = False
  error: str = ""
  chunk: Any = None
  last_action: np.ndarray | None = None
  executed: list[np.ndarray] = dataclasses.field(default_factory=list)

  @property
  def needs_masks(self) -> bool:
    """Whether its images must come with instance masks."""
    episode = self.episode
    return episode.condition.needs_instance_masks or bool(episode.listener)


class Rendered(NamedTuple):
  """Some slots' observations, each indexed by slot.

  Attributes:
    images: Each slot's cameras, on the host or all in one device array.
    masks: Their instance masks, for the slots that need them.
    states: The robot's states, unless the images are on the device.
  """

  images: Any
  masks: Any
  states: Any


class Slots:
  """One open environment.

  Attributes:
    environment: The environment.
    capabilities: Which of the optional members it has.
    max_steps: After how many actions an episode fails.
    live: The episodes under way, by slot.
    exhausted: Whether all its episodes have begun.
    on_device: Whether images and actions stay on the device.
  """

  def __init__(
    self,
    actor: acting.Actor,
    scene: episodes.SceneEpisodes,
    environment: env.Env,
    seed: int,
  ):
    self.environment, self.max_steps = environment, scene.max_steps
    self.capabilities = env.capabilities(environment)
    self.live: dict[int, Slot] = {}
    self.exhausted = False
    self._device_env = cast(env.DeviceEnv, environment)
    self.on_device = (
      self.capabilities.draws_on_device
      and actor.takes_device_images(
        self._device_env.image_size, environment.slots
      )
    )
    self._actor, self._suite, self._seed = actor, scene.suite, seed
    self._cameras = actor.description.cameras
    self._waiting = iter(scene.episodes(environment))
    # On the device, each replica holds a block of the slots.
    blocks = len(actor.devices) if self.on_device else 1
    indices = np.arange(environment.slots).reshape(blocks, -1)
    self._free: list[list[int]] = indices[:, ::-1].tolist()

  def has_room(self, replica: int) -> bool:
    """Returns whether an episode could begin on a replica."""
    return bool(self._free_on(replica))

  def begin(self, replica: int) -> Slot | episodes.EpisodeResult | None:
    """Starts the next episode, if there is one. An unplayable one ends."""
    episode = next(self._waiting, None)
    if episode is None:
      self.exhausted = True
      return None
    free, task, trial = self._free_on(replica), episode.task, episode.trial
    needs_grasps = base.Need.GRASPS in episode.condition.needs
    if needs_grasps and not self.capabilities.detects_grasps:
      raise errors.UserError(
        f"{episode.condition.label} waits for a grasp, which "
        f"{self._suite.name} does not detect. Give its environment a method "
        "`has_grasped(slot)`, or name steps instead, as in @steps10-."
      )
    edited = episode.edited_task(self._suite)
    try:
      if edited is None:
        self.environment.reset(free[-1], task, trial)
      else:
        editable = cast(env.ProbedEnv, self.environment)
        editable.reset(free[-1], task, trial, edited)
    except task_lib.UnplayableError as error:
      return episodes.EpisodeResult(
        episode=episode,
        suite=self._suite,
        device=self._actor.devices[replica],
        outcome="error",
        steps=0,
        hand=np.zeros(3),
        error=str(error),
      )
    scene = base.Scene()
    if episode.condition.needs_instance_masks:
      scene = base.Scene(
        instances=tuple(self.environment.instances),
        targets=env.targets(self._suite, task, edited),
        objects=env.probed(self._suite).scenery(task),
      )
    slot = Slot(
      owner=self,
      index=free.pop(),
      replica=replica,
      episode=episode,
      instruction=(edited or self._suite.tasks[task]).instruction,
      scene=scene,
    )
    if donor := episode.condition.donor:
      told = donor.task_spec(self._suite, task, trial)
      slot.donor_instruction = (told or self._suite.tasks[task]).instruction
    self.live[slot.index] = slot
    self._film([slot])
    return slot

  def render(self, slots: Sequence[Slot]) -> Callable[[], Rendered]:
    """Starts on some slots' images, and returns what waits for them."""
    if self.on_device:
      return self._render_on_device(slots)
    return self._render_on_host(slots)

  def query(self, slot: Slot, rendered: Rendered) -> querying.Query:
    """Returns a slot's request, and shows it to the episode's observers."""
    episode = slot.episode
    if self.on_device:
      frame = observations.Frame(slot.instruction, images={}, step=slot.steps)
      query = self._query(slot, frame, masks=None)
      must_fetch = query.needs_images_on_host
      if must_fetch or episode.observers:
        on_host = self._query_on_host(slot, self._fetch(slot, rendered))
        query = on_host if must_fetch else query
    else:
      query = on_host = self._query_on_host(slot, rendered)
    for observer in episode.observers:
      observer(slot.steps, on_host)
    if episode.listener is None:
      return query
    # A device array keeps its copy on the host, so a batch is fetched once.
    masks = np.asarray(rendered.masks) if self.on_device else rendered.masks
    listener = functools.partial(
      episode.listener, slot.steps, masks[slot.index]
    )
    return query.replace(listener=listener)

  def execute_chunks(self) -> list[Slot]:
    """Steps the slots that have a chunk, once that pays, and returns them."""
    planned = [slot for slot in self.live.values() if slot.chunk is not None]
    all_planned = len(planned) == len(self.live)
    if not planned or not (self.capabilities.steps_in_parts or all_planned):
      return []
    actions = np.zeros((self.environment.slots, *planned[0].chunk.shape))
    for slot in planned:
      slot.last_action = slot.chunk[: self._actor.description.replan_steps][-1]
      actions[slot.index], slot.chunk = slot.chunk, None
    self.execute(planned, actions)
    return planned

  def execute(self, slots: Sequence[Slot], actions: Any) -> None:
    """Steps some slots to their next replan, given a chunk for every slot."""
    if self.capabilities.steps_in_parts:
      # Fetch now: the device is busy with the next group, and any arithmetic
      # on these actions would queue behind it.
      actions = np.asarray(actions)
    actions = actions[:, : self._actor.description.replan_steps]
    finite = actions.__array_namespace__().isfinite(actions).all(axis=(1, 2))
    counts = np.zeros(self.environment.slots, np.int32)
    for slot in slots:
      counts[slot.index] = min(actions.shape[1], self.max_steps - slot.steps)
    # A video needs an image after every step.
    filmed = any(slot.episode.viewer for slot in slots)
    stride = 1 if filmed else actions.shape[1]
    for first in range(0, counts.max(), stride):
      progress = self.environment.step(
        actions[:, first : first + stride],
        finite * np.clip(counts - first, 0, stride),
      )
      moved = [slot for slot in slots if progress.steps[slot.index]]
      on_host = np.asarray(actions)  # Fetched once, after the physics started.
      for slot in moved:
        steps = int(progress.steps[slot.index])
        slot.executed.append(on_host[slot.index, first : first + steps].copy())
        slot.steps += steps
        slot.succeeded = bool(progress.success[slot.index])
        if progress.diverged[slot.index]:
          slot.error = "simulator diverged"
      counts[progress.success | progress.diverged] = 0
      self._film(moved)
    for index in np.flatnonzero(~np.asarray(finite)).tolist():
      self.live[index].error = "non-finite action"

  def end(self, slot: Slot) -> episodes.EpisodeResult | None:
    """Frees a slot if its episode is over, and says how that ended."""
    if not (slot.error or slot.succeeded or slot.steps >= self.max_steps):
      return None
    del self.live[slot.index]
    self._free_on(slot.replica).append(slot.index)
    verdict = None
    if self.capabilities.gives_verdicts:
      verdict = cast(env.ProbedEnv, self.environment).verdict(slot.index)
    success = verdict.success if verdict else slot.succeeded
    path = failure = None
    if self.capabilities.keeps_paths:
      path = cast(env.TrackedEnv, self.environment).path(slot.index)
    if not (success or slot.error):
      failure = self._failure(slot.episode, verdict, path)
    return episodes.EpisodeResult(
      episode=slot.episode,
      suite=self._suite,
      device=self._actor.devices[slot.replica],
      outcome="error" if slot.error else "success" if success else "failure",
      steps=slot.steps,
      hand=self._state(slot)[:3],
      error=slot.error,
      verdict=verdict,
      failure=failure,
      actions=np.concatenate(slot.executed) if slot.executed else None,
      path=path,
    )

  def _failure(
    self,
    episode: episodes.Episode,
    verdict: task_lib.Verdict | None,
    path: failures.Path | None,
  ) -> str:
    suite = self._suite
    if verdict is None or not isinstance(suite, env.ProbedSuite):
      return failures.UNKNOWN
    spec = episode.edited_task(suite) or suite.brief(episode.task)
    return failures.kind(spec, suite.scenery(episode.task), verdict, path)

  def _free_on(self, replica: int) -> list[int]:
    return self._free[replica if self.on_device else 0]

  def _state(self, slot: Slot) -> np.ndarray:
    return self.environment.observe([slot.index], ()).state[0]

  def _query(
    self, slot: Slot, frame: observations.Frame, masks: np.ndarray | None
  ) -> querying.Query:
    episode, has_grasped = slot.episode, None
    if base.Need.GRASPS in episode.condition.needs:
      environment = cast(env.GraspingEnv, self.environment)
      has_grasped = environment.has_grasped(slot.index)
    return querying.Query(
      frame=frame,
      condition=episode.condition,
      noise_seed=querying.noise_seed(
        seed=self._seed,
        suite=self._suite.name,
        task=episode.task,
        trial=episode.trial,
        replan=slot.steps // self._actor.description.replan_steps,
      ),
      slot=slot.index,
      scene=slot.scene._replace(masks=masks),
      replica=slot.replica,
      has_grasped=has_grasped,
      donor_instruction=slot.donor_instruction,
    )

  def _query_on_host(self, slot: Slot, rendered: Rendered) -> querying.Query:
    state = rendered.states[slot.index]
    if self._actor.capabilities.reads_last_action:
      state = policy_lib.fed_state(self._actor.policy, state, slot.last_action)
    images = dict(zip(self._cameras, rendered.images[slot.index], strict=True))
    frame = observations.Frame(slot.instruction, images, state, step=slot.steps)
    return self._query(slot, frame, rendered.masks.get(slot.index))

  def _fetch(self, slot: Slot, rendered: Rendered) -> Rendered:
    """Brings one slot's observation from the device to the host."""
    index, masks = slot.index, {}
    if slot.episode.condition.needs_instance_masks:
      masks[index] = np.asarray(rendered.masks[index])
    return Rendered(
      images={index: np.asarray(rendered.images[index])},
      masks=masks,
      states={index: self._state(slot)},
    )

  def _render_on_device(self, slots: Sequence[Slot]) -> Callable[[], Rendered]:
    indices, masks = [slot.index for slot in slots], None
    if any(slot.needs_masks for slot in slots):
      images, masks = self._device_env.look_with_masks(indices, self._cameras)
    else:
      images = self._device_env.look(indices, self._cameras)
    return lambda: Rendered(images, masks, states=None)

  def _render_on_host(self, slots: Sequence[Slot]) -> Callable[[], Rendered]:
    started = []
    for with_masks in (False, True):  # Masks cost a pass of their own.
      indices = [slot.index for slot in slots if slot.needs_masks == with_masks]
      if indices:
        started.append((indices, self._start_observing(indices, with_masks)))

    def wait() -> Rendered:
      rendered = Rendered(images={}, masks={}, states={})
      for indices, wait_for_observation in started:
        observation = wait_for_observation()
        for row, index in enumerate(indices):
          rendered.images[index] = observation.images[row]
          rendered.states[index] = observation.state[row]
          if observation.masks is not None:
            rendered.masks[index] = observation.masks[row]
      return rendered

    return wait

  def _start_observing(
    self, indices: Sequence[int], masks: bool
  ) -> Callable[[], env.Observation]:
    if self.capabilities.observes_later:
      environment = cast(env.PipelinedEnv, self.environment)
      return environment.observe_later(indices, self._cameras, masks=masks)
    observation = self.environment.observe(indices, self._cameras, masks=masks)
    return lambda: observation

  def _film(self, slots: Sequence[Slot]) -> None:
    """Gives viewers the images as the policy would see them now."""
    filmed = [slot for slot in slots if slot.episode.viewer]
    images = {}
    unchanged = [
      slot.index for slot in filmed if not slot.episode.condition.changes_frames
    ]
    if unchanged and self.capabilities.draws_on_device:
      enlarged = self._device_env.film(unchanged, self._cameras)
      images = dict(zip(unchanged, enlarged, strict=True))
    if others := [slot for slot in filmed if slot.index not in images]:
      rendered = self._render_on_host(others)()
      for slot in others:
        shown = self._query_on_host(slot, rendered).shown
        images[slot.index] = shown.stacked(self._cameras)
    for slot in filmed:
      cast(episodes.Viewer, slot.episode.viewer)(images[slot.index])
