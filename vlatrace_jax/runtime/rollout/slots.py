"""The episodes under way in one world: beginning, observing and stepping.

Beyond `env.Env`, a world may have two members that let stages overlap:

- `steps_in_parts` says whether a slot that takes no step costs next to nothing.
  A world that has it, true or false, may be open beside another.
- `observe_later` takes the arguments of `observe`, and returns a function that
  waits for its result. Other slots step meanwhile.
"""

from collections.abc import Callable, Sequence
import dataclasses
import functools
from typing import Any, NamedTuple, cast

import jax
import numpy as np

from vlatrace_jax import devices
from vlatrace_jax import env
from vlatrace_jax import policy as policy_lib
from vlatrace_jax import task as task_lib
from vlatrace_jax.interventions import masking
from vlatrace_jax.runtime import acting
from vlatrace_jax.runtime.rollout import episodes

_mask_on_device = jax.jit(devices.over_rows(masking.apply_to_all))


@dataclasses.dataclass(eq=False)
class Slot:
  """An episode under way. It stays with one replica of the policy."""

  owner: "Slots"
  index: int
  replica: int
  episode: episodes.Episode
  cover: masking.VisualMask
  steps: int = 0
  ended: bool = False
  error: str = ""
  chunk: Any = None  # Its actions, until they are executed.
  last_action: np.ndarray | None = None

  @property
  def needs_masks(self) -> bool:
    """Whether its pictures must come with instance masks."""
    return bool(self.episode.condition.mask or self.episode.listener)


class Seen(NamedTuple):
  """What some slots see, each indexed by slot. Pictures are masked already."""

  images: Any
  masks: Any
  states: Any


class Slots:
  """One open world.

  Attributes:
    world: The world.
    max_steps: After how many actions an episode fails.
    live: The episodes under way, by slot.
    exhausted: Whether all its episodes have begun.
    direct: Whether pictures and actions stay on the device.
    in_parts: Whether it pays to step some slots without the others.
  """

  def __init__(
    self, actor: acting.Actor, scene: episodes.Scene, world: env.Env, seed: int
  ):
    self.world, self.max_steps = world, scene.max_steps
    self.live: dict[int, Slot] = {}
    self.exhausted = False
    self.direct = isinstance(world, env.DeviceEnv) and actor.takes_directly(
      world.image_size, world.slots
    )
    self.in_parts = getattr(world, "steps_in_parts", False)
    self._actor, self._suite, self._seed = actor, scene.suite, seed
    self._cameras = actor.description.cameras
    self._waiting = iter(scene.episodes(world))
    # On the device, each replica holds a block of the slots.
    blocks = len(actor.devices) if self.direct else 1
    indices = np.arange(world.slots).reshape(blocks, -1)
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
    free, task = self._free_on(replica), episode.task
    try:
      if episode.brief is None:
        self.world.reset(free[-1], task, episode.trial)
      else:
        world = cast(env.ProbedEnv, self.world)
        world.reset(free[-1], task, episode.trial, episode.brief)
    except task_lib.UnplayableError as error:
      place = (self._suite, self._actor.devices[replica])
      return episodes.EpisodeResult(
        episode, *place, "error", 0, np.zeros(3), str(error)
      )
    mask = episode.condition.mask
    hidden = env.targets(self._suite, task, episode.brief) if mask else ()
    cover = masking.cover(mask, self.world.instances, hidden)
    slot = Slot(self, free.pop(), replica, episode, cover)
    self.live[slot.index] = slot
    self._show([slot])
    return slot

  def look(self, slots: Sequence[Slot]) -> Callable[[], Seen]:
    """Starts on some slots' pictures, and returns what waits for them."""
    return self._look_on_device(slots) if self.direct else self._observe(slots)

  def query(self, slot: Slot, seen: Seen) -> acting.Query:
    """Returns a slot's request, and shows it to those who watch the episode."""
    episode, index = slot.episode, slot.index
    text = (episode.brief or self._suite.tasks[episode.task]).instruction
    replan = slot.steps // self._actor.description.replan_steps
    listener = episode.listener and functools.partial(
      episode.listener, slot.steps, seen.masks[index]
    )
    state = None if self.direct else seen.states[index]
    query = acting.Query(
      text if episode.condition.language else None,
      None if self.direct else seen.images[index],
      policy_lib.fed_state(self._actor.policy, state, slot.last_action),
      episode.condition.knockout,
      acting.noise_seed(
        self._seed, self._suite.name, episode.task, episode.trial, replan
      ),
      episode.condition.guidance,
      listener,
      slot.replica,
    )
    shown = query
    if self.direct and episode.observers:
      shown = query._replace(
        images=np.asarray(seen.images[index]),
        state=self.world.observe([index], ()).state[0],
      )
    for observer in episode.observers:
      observer(slot.steps, shown)
    return query

  def execute_chunks(self) -> list[Slot]:
    """Steps the slots that have a chunk, once that pays, and returns them."""
    planned = [it for it in self.live.values() if it.chunk is not None]
    if not planned or not (self.in_parts or len(planned) == len(self.live)):
      return []
    actions = np.zeros((self.world.slots, *planned[0].chunk.shape))
    for slot in planned:
      slot.last_action = slot.chunk[: self._actor.description.replan_steps][-1]
      actions[slot.index], slot.chunk = slot.chunk, None
    self.execute(planned, actions)
    return planned

  def execute(self, slots: Sequence[Slot], actions: Any) -> None:
    """Steps some slots to their next replan, given a chunk for every slot."""
    if self.in_parts:
      # The device is busy with the next group, and would get to these after it.
      actions = np.asarray(actions)
    actions = actions[:, : self._actor.description.replan_steps]
    finite = actions.__array_namespace__().isfinite(actions).all(axis=(1, 2))
    counts = np.zeros(self.world.slots, np.int32)
    for slot in slots:
      counts[slot.index] = min(actions.shape[1], self.max_steps - slot.steps)
    watched = any(slot.episode.viewer for slot in slots)
    stride = 1 if watched else actions.shape[1]
    for first in range(0, counts.max(), stride):
      progress = self.world.step(
        actions[:, first : first + stride],
        finite * np.clip(counts - first, 0, stride),
      )
      moved = [slot for slot in slots if progress.steps[slot.index]]
      for slot in moved:
        slot.steps += int(progress.steps[slot.index])
        slot.ended = bool(progress.success[slot.index])
        if progress.diverged[slot.index]:
          slot.error = "simulator diverged"
      counts[progress.success | progress.diverged] = 0
      self._show(moved)
    for index in np.flatnonzero(~np.asarray(finite)).tolist():
      self.live[index].error = "non-finite action"

  def end(self, slot: Slot) -> episodes.EpisodeResult | None:
    """Frees a slot if its episode is over, and says how that ended."""
    if not (slot.error or slot.ended or slot.steps >= self.max_steps):
      return None
    del self.live[slot.index]
    self._free_on(slot.replica).append(slot.index)
    judge = getattr(self.world, "verdict", None)
    verdict = judge(slot.index) if judge else None
    success = verdict.success if verdict else slot.ended
    return episodes.EpisodeResult(
      *(slot.episode, self._suite, self._actor.devices[slot.replica]),
      "error" if slot.error else "success" if success else "failure",
      slot.steps,
      self.world.observe([slot.index], ()).state[0, :3],
      slot.error,
      verdict,
    )

  def _free_on(self, replica: int) -> list[int]:
    return self._free[replica if self.direct else 0]

  def _look_on_device(self, slots: Sequence[Slot]) -> Callable[[], Seen]:
    world = cast(env.DeviceEnv, self.world)
    indices = [slot.index for slot in slots]
    if not any(slot.needs_masks for slot in slots):
      plain = world.look(indices, self._cameras)
      return lambda: Seen(plain, None, None)
    images, masks = world.look_with_masks(indices, self._cameras)
    if any(slot.episode.condition.mask for slot in slots):
      covers = [masking.cover(None, world.instances)] * world.slots
      for slot in slots:
        covers[slot.index] = slot.cover
      stacked = masking.VisualMask(*map(np.stack, zip(*covers, strict=True)))
      images = _mask_on_device(*devices.split_rows((images, masks)), stacked)
    heard = any(slot.episode.listener for slot in slots)
    return lambda: Seen(images, np.asarray(masks) if heard else None, None)

  def _observe(self, slots: Sequence[Slot]) -> Callable[[], Seen]:
    def at_once(*arguments: Any, masks: bool) -> Callable[[], env.Observation]:
      observation = self.world.observe(*arguments, masks=masks)
      return lambda: observation

    start = getattr(self.world, "observe_later", at_once)
    started = [
      (some, start([it.index for it in some], self._cameras, masks=masks))
      for masks in (False, True)
      if (some := [slot for slot in slots if slot.needs_masks == masks])
    ]

    def wait() -> Seen:
      seen = Seen({}, {}, {})
      for some, waiting in started:
        images, states, masks = waiting()
        for row, slot in enumerate(some):
          index = slot.index
          seen.images[index], seen.states[index] = images[row], states[row]
          if masks is not None:
            seen.masks[index] = masks[row]
          if slot.episode.condition.mask:
            hidden = masking.apply(images[row], seen.masks[index], slot.cover)
            seen.images[index] = np.asarray(hidden)
      return seen

    return wait

  def _show(self, slots: Sequence[Slot]) -> None:
    filmed = [slot for slot in slots if slot.episode.viewer]
    frames = {}
    plain = [slot.index for slot in filmed if not slot.episode.condition.mask]
    if plain and isinstance(self.world, env.DeviceEnv):
      large = self.world.film(plain, self._cameras)
      frames = dict(zip(plain, large, strict=True))
    if others := [slot for slot in filmed if slot.index not in frames]:
      frames |= self._observe(others)().images
    for slot in filmed:
      cast(episodes.Viewer, slot.episode.viewer)(frames[slot.index])
