"""`Condition`: the interventions that an episode is run under, together."""

from collections.abc import Callable
import dataclasses
import functools
import hashlib
import itertools
import json
from typing import Any

import jax
import numpy as np

from vlatrace_jax import env
from vlatrace_jax import errors
from vlatrace_jax import knockout as knockout_lib
from vlatrace_jax import observations
from vlatrace_jax import policy as policy_lib
from vlatrace_jax import sites
from vlatrace_jax import task as task_lib
from vlatrace_jax.interventions import base
from vlatrace_jax.interventions import kinds
from vlatrace_jax.interventions import knockouts
from vlatrace_jax.interventions import labels
from vlatrace_jax.interventions import timing as timing_lib

_NEEDS_OF_TIMINGS = (base.Need.EPISODE_STEP, base.Need.GRASPS)
_BASELINE = knockouts.AttentionKnockout(knockouts.BASELINE)


@dataclasses.dataclass(frozen=True, eq=False)
class Condition:
  """What differs between the episodes of a study.

  Attributes:
    label: Its name in results.
    interventions: What it does, in order. They are bound to one run.
    hooks: What they do inside the policy, but for what `hooks_for` adds.
    timings: When each of them acts. See `at`.
    donor: The condition of the pass that its edits take values from, if any.
    build_hooks: Makes hooks of interventions, their timings and any call.
  """

  label: str
  interventions: tuple[base.Intervention, ...] = dataclasses.field(repr=False)
  hooks: sites.Hooks = dataclasses.field(repr=False)
  timings: tuple[timing_lib.Timing, ...] = dataclasses.field(repr=False)
  donor: "Condition | None" = dataclasses.field(repr=False)
  build_hooks: Callable[..., sites.Hooks] = dataclasses.field(repr=False)

  @functools.cached_property
  def digest(self) -> str:
    """A name that conditions with the same effect share, and no others do."""
    if self.donor is not None or self._is_timed:
      return self._digest_with_timings()
    by_position = dict(kinds.DIGESTED_BY_POSITION)
    others = []
    # By exact type, since a subclass may do more than its parent.
    for intervention in self.interventions:
      if type(intervention) in by_position:
        by_position[type(intervention)] = intervention.identity()
      elif type(intervention) not in kinds.DIGESTED_AS_EDGES:
        others.append(intervention)
    if self.is_only_knockout:
      return self.knockout.digest()
    text = f"{self.knockout.digest()} {tuple(by_position.values())!r}"
    if others:
      # A new kind may not commute with the rest, so their order counts too.
      in_order = [
        intervention
        for intervention in self.interventions
        if type(intervention) not in kinds.DIGESTED_AS_EDGES
      ]
      text += " " + " ".join(map(identity_text, in_order))
    return hashlib.sha256(text.encode()).hexdigest()[:16]

  @property
  def knockout(self) -> knockout_lib.Knockout:
    """All the attention that it removes."""
    return self.hooks.knockout

  @functools.cached_property
  def is_only_knockout(self) -> bool:
    """Whether `knockout` is all that it does."""
    types = set(map(type, self.interventions))
    return types <= set(kinds.DIGESTED_AS_EDGES) and not self._is_timed

  @functools.cached_property
  def needs(self) -> frozenset[base.Need]:
    """All that its interventions require."""
    return frozenset().union(
      *(intervention.needs for intervention in self.interventions),
      *map(labels.needs_of_timing, self.timings),
      self.donor.needs if self.donor else (),
    )

  @property
  def needs_instance_masks(self) -> bool:
    """Whether its frames must come with a filled `base.Scene`."""
    return base.Need.INSTANCE_MASKS in self.needs

  @property
  def changes_frames(self) -> bool:
    """Whether it may change an observation's images or state."""
    return bool(self._frame_changers)

  def without(self, need: base.Need) -> "Condition":
    """Returns a copy for warming up, in which only the hooks may need that."""
    kept = [need not in one.needs for one in self.interventions]
    return dataclasses.replace(
      self,
      interventions=tuple(itertools.compress(self.interventions, kept)),
      timings=tuple(itertools.compress(self.timings, kept)),
      donor=self.donor and self.donor.without(need),
    )

  def at(self, step: int | None, has_grasped: bool | None) -> "Condition":
    """Returns what is left of it at one call of the policy in an episode."""
    if self.needs.isdisjoint(_NEEDS_OF_TIMINGS):
      return self
    active = tuple(timing.holds(step, has_grasped) for timing in self.timings)
    donor = self.donor and self.donor.at(step, has_grasped)
    if (active, donor) not in self._phases:
      interventions = tuple(itertools.compress(self.interventions, active))
      timings = tuple(
        timing_lib.Timing(denoising_steps=timing.denoising_steps)
        for timing in itertools.compress(self.timings, active)
      )
      self._phases[active, donor] = dataclasses.replace(
        self,
        interventions=interventions,
        timings=timings,
        hooks=self.build_hooks(interventions, timings),
        donor=donor if any(one.donor for one in interventions) else None,
      )
    return self._phases[active, donor]

  @property
  def phases(self) -> list["Condition"]:
    """All that `at` can return."""
    steps = {0}
    for timing in self.timings + (self.donor.timings if self.donor else ()):
      first, last = timing.steps or (0, None)
      steps |= {first, 0 if last is None else last + 1}
    moments = itertools.product(sorted(steps), (False, True))
    return list(dict.fromkeys(itertools.starmap(self.at, moments)))

  @functools.cached_property
  def acts_on_calls(self) -> bool:
    """Whether its hooks differ from frame to frame."""
    return any(one.acts_on_calls for one in self.interventions)

  @property
  def program_key(self) -> tuple[Any, ...]:
    """Is equal for two conditions that the same compiled programs can run."""
    leaves, structure = jax.tree.flatten(self.hooks)
    by_call = [
      (type(one), one.edited_sites, bool(timing.denoising_steps))
      for one, timing in zip(self.interventions, self.timings, strict=True)
      if one.acts_on_calls
    ]
    donor = self.donor and self.donor.program_key
    return structure, *map(np.shape, leaves), self.needs, *by_call, donor

  def hooks_for(self, call: base.Call) -> sites.Hooks:
    """Returns all that it does inside the policy in one call."""
    return self.build_hooks(self.interventions, self.timings, call)

  @property
  def donor_frames(self) -> base.FrameSet | None:
    """The frames that its donor is drawn from, if it is not the same frame."""
    donors = [one.donor for one in self.interventions if one.donor]
    return donors[0].frames if donors else None

  def applies_to(self, suite: str, task: int) -> bool:
    """Returns whether a task is run under it at all."""
    if self.donor and not self.donor.applies_to(suite, task):
      return False
    return all(
      intervention.applies_to(suite, task)
      for intervention in self.interventions
    )

  def task_spec(
    self, suite: env.Suite, task: int, trial: int
  ) -> task_lib.TaskSpec | None:
    """Returns an episode's task as it leaves it, or None if it edits none."""
    if not any(
      base.Need.EDITABLE_TASK in one.needs for one in self.interventions
    ):
      return None
    spec = env.probed(suite).brief(task)
    for intervention in self.interventions:
      spec = intervention.on_task(spec, base.Start(suite.name, task, trial))
    return spec

  def show(
    self, frame: observations.Frame, scene: base.Scene
  ) -> observations.Frame:
    """Returns what the policy is given in place of an observation.

    Args:
      frame: The observation. If it has no images, they are on the device, and
        are left to `device_edit`.
      scene: What else is known of it.
    """
    instruction = frame.instruction
    for intervention in self.interventions:
      instruction = intervention.for_episode(scene).on_instruction(instruction)
    if instruction != frame.instruction:
      frame = frame.replace(instruction=instruction)
    for intervention in self._frame_changers if frame.images else ():
      frame = intervention.on_frame(frame, scene)
    return frame

  def device_edit(self, scene: base.Scene) -> base.DeviceEdit | None:
    """Returns how its frames are changed on the device, if they can be."""
    if len(self._frame_changers) != 1:
      return None
    return self._frame_changers[0].on_device(scene)

  def second_pass(
    self, shown: observations.Frame, capabilities: policy_lib.Capabilities
  ) -> base.SecondPass | None:
    """Returns the pass that goes with a frame from `show`, if it has one."""
    for intervention in self.interventions:
      if second := intervention.second_pass(shown, self.hooks, capabilities):
        return second
    return None

  @property
  def _is_timed(self) -> bool:
    return any(timing != timing_lib.ALWAYS for timing in self.timings)

  @functools.cached_property
  def _phases(self) -> dict[Any, "Condition"]:
    return {}

  def _digest_with_timings(self) -> str:
    """Hashes every term in order, since a union of edges would hide times."""
    parts = [
      identity_text(intervention) + timing.suffix
      for intervention, timing in zip(
        self.interventions, self.timings, strict=True
      )
      if intervention != _BASELINE
    ]
    parts.append(self.donor.digest if self.donor else "")
    return hashlib.sha256(json.dumps(parts).encode()).hexdigest()[:16]

  @functools.cached_property
  def _frame_changers(self) -> list[base.Intervention]:
    return [
      intervention
      for intervention in self.interventions
      if intervention.overrides("on_frame")
    ]


def identity_text(intervention: base.Intervention) -> str:
  """Returns a text that two interventions share if their effect is equal."""

  def describe_array(value: Any) -> list[Any]:
    if not isinstance(value, np.ndarray | np.generic | jax.Array):
      raise errors.UserError(
        f"The identity of {type(intervention).__name__} holds a "
        f"{type(value).__name__}. Return texts, numbers, arrays, and lists or "
        "dicts of them."
      )
    array = np.asarray(value)
    content = hashlib.sha256(array.tobytes()).hexdigest()
    return [array.dtype.name, array.shape, content]

  identity = [intervention.kind, intervention.identity()]
  return json.dumps(identity, sort_keys=True, default=describe_array)
