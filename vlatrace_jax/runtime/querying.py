"""A request for actions, its answer, and the noise that it is given."""

from collections.abc import Callable, Sequence
import copy
import dataclasses
import functools
from typing import Any, NamedTuple
import zlib

import jax
import numpy as np

from vlatrace_jax import observations
from vlatrace_jax import policy as policy_lib
from vlatrace_jax.interventions import base
from vlatrace_jax.interventions import conditions
from vlatrace_jax.runtime import donors
from vlatrace_jax.runtime import workers

# Takes a query's inputs, and its action queries' attention, `[layers, keys]`.
Listener = Callable[[policy_lib.Inputs, np.ndarray], None]
# Shrinks a batch's record on the device, given each row's inputs.
Reduce = Callable[[policy_lib.Record, Sequence[policy_lib.Inputs]], Any]

_EMPTY_SCENE = base.Scene()


@dataclasses.dataclass(frozen=True, eq=False)
class Query:
  """One request for actions.

  Attributes:
    frame: The observation, before the condition acts on it. It has no images if
      they are on the device; see `acting.Actor.start_on_device`.
    condition: What is done to it and to the policy.
    noise_seed: What `noise_seed` returns.
    scene: Its instance masks, if the condition needs them.
    noise: The policy's noise, in place of what the seed would give.
    capture: The sites whose activations are returned.
    listener: Receives its attention, if that is wanted.
    slot: Where its episode is in an environment, for observers.
    replica: Which of `acting.Actor.devices` runs it, if that matters.
    reduce: Shrinks its captures before they are fetched. Queries that capture
      the same sites in one call must share it.
    index: The frame's place in `Resources.frames`, if it is one of those.
    has_grasped: Whether its episode has, if the condition needs to know.
    donor_instruction: The task's text under the condition's donor, if that may
      differ from the frame's.
  """

  frame: observations.Frame
  condition: conditions.Condition
  noise_seed: np.ndarray
  scene: base.Scene = _EMPTY_SCENE
  noise: np.ndarray | None = None
  capture: tuple[str, ...] = ()
  listener: Listener | None = None
  slot: int | None = None
  replica: int | None = None
  reduce: Reduce | None = None
  index: int | None = None
  has_grasped: bool | None = None
  donor_instruction: str | None = None

  @functools.cached_property
  def active(self) -> conditions.Condition:
    """What is left of the condition at this point of the episode."""
    return self.condition.at(self.frame.step, self.has_grasped)

  @functools.cached_property
  def shown(self) -> observations.Frame:
    """The frame as the condition leaves it, which is what the policy sees."""
    return _show(self)

  @functools.cached_property
  def donor(self) -> "Query | None":
    """The query whose activations it takes, if any."""
    if self.active.donor is None:
      return None
    frame = self.frame
    if (frames := self.active.donor_frames) is not None:
      frame = donors.draw(frames, frame, self.noise_seed)
    elif self.donor_instruction is not None:
      frame = frame.replace(instruction=self.donor_instruction)
    return self.replace(frame=frame, condition=self.active.donor)

  @functools.cached_property
  def device_edit(self) -> base.DeviceEdit | None:
    """How its images are changed on the device, if they are and can be."""
    return self.active.device_edit(self.seeded_scene)

  @property
  def needs_images_on_host(self) -> bool:
    """Whether its frame cannot do without images."""
    if self.active.acts_on_calls and self.active.needs_instance_masks:
      return True  # The masks are fetched with them.
    if self.donor is not None:  # On the device, both would see the same.
      return self.active.changes_frames or self.donor.active.changes_frames
    return self.active.changes_frames and self.device_edit is None

  @property
  def seeded_scene(self) -> base.Scene:
    """The scene, with the seed that interventions draw from."""
    return self.scene._replace(seed=self.noise_seed)

  def replace(self, **changes: Any) -> "Query":
    """Returns a copy with some fields changed."""
    return dataclasses.replace(self, **changes)

  def with_shown(self, shown: observations.Frame) -> "Query":
    """Returns a copy for observers, in which another frame is `shown`."""
    other = copy.copy(self)
    vars(other)["shown"] = shown
    return other


class Output(NamedTuple):
  """The answer to one query.

  Attributes:
    actions: The whole chunk in the environment's units, `[horizon, values]`.
    activations: What was captured, by site.
    inputs: What the policy was given.
  """

  actions: np.ndarray
  activations: dict[str, np.ndarray]
  inputs: policy_lib.Inputs


def show_on_workers(queries: Sequence[Query]) -> None:
  """Works out `shown` ahead, for those queries whose images get changed."""
  changing = [
    query
    for query in queries
    if query.frame.images
    and query.active.changes_frames
    and "shown" not in vars(query)
    and all(map(workers.is_thread_safe, query.active.interventions))
  ]
  # Before Python 3.12, all threads would share one lock inside `Query.shown`.
  frames = workers.map_in_order(_show, changing)
  for query, frame in zip(changing, frames, strict=True):
    vars(query)["shown"] = frame


def _show(query: Query) -> observations.Frame:
  return query.active.show(query.frame, query.seeded_scene)


def noise_seed(
  seed: int, suite: str, task: int, trial: int, replan: int
) -> np.ndarray:
  """Names a call. Conditions are left out, so that they share their noise."""
  suite_number = zlib.crc32(suite.encode())
  return np.array([seed, suite_number, task, trial, replan], np.uint32)


def noise(seed: Any, shape: tuple[int, ...]) -> jax.Array:
  """Draws the noise of a `noise_seed`, whatever JAX's random settings are."""
  with jax.threefry_partitionable(True):
    key = jax.random.key(0, impl="threefry2x32")
    for part in seed:
      key = jax.random.fold_in(key, part)
    return jax.random.normal(key, shape, np.float32)
