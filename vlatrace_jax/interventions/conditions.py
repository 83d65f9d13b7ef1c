"""`Condition`: the interventions that an episode is run under, together."""

from collections.abc import Callable, Sequence
import dataclasses
import functools
import hashlib
import itertools
import json
import logging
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
from vlatrace_jax.interventions import matched_control
from vlatrace_jax.interventions import timing as timing_lib

# A kind that overrides one of these methods must say that it has the need, or
# the method would never be called.
_NEED_OF_METHOD = {
  "on_task": base.Need.EDITABLE_TASK,
  "applies_to": base.Need.EDITABLE_TASK,
  "second_pass": base.Need.SECOND_PASS,
}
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
      text += " " + " ".join(map(_identity_text, in_order))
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
      instruction = intervention.on_instruction(instruction)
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
      _identity_text(intervention) + timing.suffix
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


def parse(
  spec: labels.Spec,
  stack: knockout_lib.Stack,
  resources: base.Resources = base.NO_RESOURCES,
) -> Condition:
  """Builds one condition from a label, an intervention or a list of them."""
  return _build_all([spec], stack, resources)[0]


def expand(
  specs: Sequence[labels.Spec],
  stack: knockout_lib.Stack,
  windows: Sequence[str | int] = ("all",),
  heads: Sequence[str | int] = ("all",),
  *,
  resources: base.Resources = base.NO_RESOURCES,
  controls: bool = False,
) -> list[Condition]:
  """Lists the conditions of a sweep, those at all layers first.

  Args:
    specs: Conditions. Only those with a term that acts in layers and has no
      place are swept; the others stay as they are.
    stack: The model's transformer.
    windows: `all` for every layer at once, and widths to try at each centre.
    heads: `all` for every head at once, and heads to try one at a time.
    resources: What else the sweep has.
    controls: Whether each condition that has a matched control gets it.

  Returns:
    Each label once.
  """
  labels.check(specs, windows, heads)
  widths, head_numbers = labels.read_widths(windows), labels.read_heads(heads)
  as_given: list[labels.Spec] = []
  swept: list[labels.Spec] = []
  for spec in specs:
    moved = labels.open_interventions(spec)
    if not moved or (None in widths and None in head_numbers):
      as_given.append(spec)
    if moved:
      # Terms in two transformers share the layers that both have.
      depth = min(one.transformer(stack).depth for one in moved)
      places = _places(depth, widths, head_numbers)
      swept += [labels.moved(spec, place) for place in places]
  if not swept and (widths, head_numbers) != ([None], [None]):
    logging.getLogger(__name__).warning(
      "--windows and --heads change nothing here: every condition is the "
      "baseline, has no knockout, or names its own layers."
    )
  wanted = _with_controls(as_given + swept) if controls else as_given + swept
  by_label: dict[str, Condition] = {}
  for condition in _build_all(wanted, stack, resources):
    first = by_label.setdefault(condition.label, condition)
    if first is not condition and first.digest != condition.digest:
      raise errors.UserError(
        f"Two different conditions are called {first.label!r}. Rename one."
      )
  return list(by_label.values())


def _with_controls(specs: Sequence[labels.Spec]) -> list[labels.Spec]:
  """Puts each condition's matched control after it, if it has one."""
  extended: list[labels.Spec] = []
  for spec in specs:
    extended.append(spec)
    interventions = [term.intervention for term in labels.read(spec)]
    if matched_control.can_be_added(interventions):
      extended.append([matched_control.TERM, *labels.members(spec)])
  return extended


def _places(
  depth: int, widths: Sequence[int | None], heads: Sequence[int | None]
) -> list[str]:
  """Returns what follows `@` in a sweep, except all layers with all heads."""
  places = []
  for width in sorted(widths, key=lambda width: width or 0):
    spans = [f"{layer}w{width}" for layer in range(depth)] if width else ["all"]
    for head, span in itertools.product(heads, spans):
      if head is not None:
        places.append(f"{span}h{head}")
      elif width:
        places.append(span)
  return places


def _build_all(
  specs: Sequence[labels.Spec],
  stack: knockout_lib.Stack,
  resources: base.Resources,
) -> list[Condition]:
  terms_of_each = [labels.read(spec) for spec in specs]
  used = [term.intervention for terms in terms_of_each for term in terms]
  for kind in kinds.KINDS:
    kind.check_resources(used, resources)
  # Binding may read a file, so a term that acts in no layer is bound only once.
  bound_by_text: dict[str, base.Intervention] = {}

  def bind(term: labels.Term, spec: labels.Spec) -> base.Intervention:
    _check_needs(term.intervention)
    if not term.text:
      return term.intervention.bind(stack, resources)
    if term.intervention.has_layers:
      try:
        return term.intervention.bind(stack, resources)
      except errors.UserError as error:
        raise errors.UserError(f"In the condition {spec!r}: {error}") from None
    if term.text not in bound_by_text:
      bound_by_text[term.text] = term.intervention.bind(stack, resources)
    return bound_by_text[term.text]

  def build(spec: labels.Spec, terms: Sequence[labels.Term]) -> Condition:
    interventions = tuple(bind(term, spec) for term in terms)
    donor = None
    if wanted := [one.donor for one in interventions if one.donor]:
      donors = [
        build(one.condition, labels.read(one.condition)) for one in wanted
      ]
      _check_donors(spec, wanted, donors, resources)
      donor = donors[0]
      interventions = tuple(
        one.with_donor_label(donor.label) for one in interventions
      )
    label = _label(spec, terms, interventions)
    interventions = matched_control.resolve(interventions)
    timings = tuple(term.timing for term in terms)
    try:
      for term, intervention in zip(terms, interventions, strict=True):
        _check_timing(term.timing, intervention, resources)
      hooks = build_hooks(interventions, timings)
    except errors.UserError as error:
      raise errors.UserError(f"In the condition {label!r}: {error}") from None
    for policy in resources.policies.values():
      _check_supported(label, hooks, policy.description)
    return Condition(
      label=label,
      interventions=interventions,
      hooks=hooks,
      timings=timings,
      donor=donor,
      build_hooks=build_hooks,
    )

  description = resources.description if resources.policies else None
  build_hooks = functools.partial(_build_hooks, stack, description)
  return list(map(build, specs, terms_of_each))


def _build_hooks(
  stack: knockout_lib.Stack,
  description: policy_lib.Description | None,
  interventions: Sequence[base.Intervention],
  timings: Sequence[timing_lib.Timing],
  call: base.Call | None = None,
) -> sites.Hooks:
  def apply(intervention: base.Intervention, hooks: sites.Hooks) -> sites.Hooks:
    hooks = intervention.on_forward(hooks)
    if call is not None and intervention.acts_on_calls:
      hooks = intervention.on_call(hooks, call)
    return hooks

  hooks = nothing = sites.none(stack)
  for intervention, timing in zip(interventions, timings, strict=True):
    if timing.denoising_steps:
      assert description is not None
      added = apply(intervention, nothing)
      hooks = timing_lib.add_at_denoising_steps(
        hooks, added, timing, description
      )
    else:
      hooks = apply(intervention, hooks)
  return hooks


def _check_timing(
  timing: timing_lib.Timing,
  intervention: base.Intervention,
  resources: base.Resources,
) -> None:
  if timing.denoising_steps or (timing.steps and resources.max_steps):
    timing.check(resources.description, resources.max_steps)
  edits_prefix = not set(sites.PREFIX).isdisjoint(intervention.edited_sites)
  if timing.denoising_steps and edits_prefix:
    raise timing_lib.prefix_error(timing)


def _check_donors(
  spec: labels.Spec,
  wanted: Sequence[base.Donor],
  donors: Sequence[Condition],
  resources: base.Resources,
) -> None:
  """Refuses two different donors, and one that could not share the frame."""
  different = {
    (donor.digest, one.frames and one.frames.digest)
    for one, donor in zip(wanted, donors, strict=True)
  }
  if len(different) > 1:
    raise errors.UserError(
      f"The condition {spec!r} has two different donors. Give each a condition "
      "of its own."
    )
  donor = donors[0]
  for suite, tasks in resources.tasks:
    for task in tasks:
      if donor.applies_to(suite.name, task):
        edited = donor.task_spec(suite, task, trial=0)
        if edited is not None and edited.changes:
          raise errors.UserError(
            f"The donor {donor.label} changes the scene, and a donor sees the "
            "same frame. Choose an edit of the instruction alone."
          )


def _check_supported(
  label: str, hooks: sites.Hooks, description: policy_lib.Description
) -> None:
  """Refuses hooks that a policy might ignore without anyone noticing."""
  sites.check(hooks.sites, description.sites)
  by_token = (hooks.blocked_tokens, hooks.encoder_blocked_tokens)
  if any(mask is not None for mask in by_token) and not description.sites:
    raise errors.UserError(
      f"{label} blocks single tokens, which only the built-in families are "
      "known to carry out. Use a policy from `models.load`."
    )
  if hooks.blocked_by_step is not None and not description.sites:
    raise errors.UserError(
      f"{label} acts at some denoising steps, which only the built-in families "
      "are known to carry out. Use a policy from `models.load`."
    )


def _check_needs(intervention: base.Intervention) -> None:
  for method, need in _NEED_OF_METHOD.items():
    if intervention.overrides(method) and need not in intervention.needs:
      raise errors.UserError(
        f"{type(intervention).__name__} defines `{method}`, so its `needs` "
        f"must include Need.{need.name}."
      )


def _label(
  spec: labels.Spec,
  terms: Sequence[labels.Term],
  bound: Sequence[base.Intervention],
) -> str:
  """Returns a condition's name: labels as typed, and a name for each object."""
  bound_by_id = {
    id(term.intervention): intervention
    for term, intervention in zip(terms, bound, strict=True)
  }
  names: list[str] = []
  for member in reversed(labels.members(spec)):
    if isinstance(member, str):
      name = labels.tidy(member)
    elif id(member) in bound_by_id:
      name = _object_name(bound_by_id[id(member)])
    else:
      continue
    if labels.open_interventions(member) and "@" in "".join(names):
      name += "@all"  # Or the later place would read as this term's too.
    names.insert(0, name)
  return "+".join(names)


def _object_name(intervention: base.Intervention) -> str:
  name = intervention.label
  if name is None:
    if term := intervention.as_term():
      return term
    digest = hashlib.sha256(_identity_text(intervention).encode()).hexdigest()
    return f"{intervention.kind}_{digest[:8]}"
  # A sweep over layers adds a place to the name.
  base.check_name(name.partition("@")[0] if intervention.has_layers else name)
  # A report goes by labels, and would take this one for the built-in condition.
  if labels.kinds_in(name) not in ({labels.UNKNOWN}, {intervention.kind}):
    raise errors.UserError(
      f"{name!r} is the label of another condition. Choose another name."
    )
  return name


def _identity_text(intervention: base.Intervention) -> str:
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
