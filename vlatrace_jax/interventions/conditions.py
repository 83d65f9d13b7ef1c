"""`Condition`: the interventions that an episode is run under, together."""

from collections.abc import Sequence
import dataclasses
import functools
import hashlib
import itertools
import json
import logging
import re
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
from vlatrace_jax.interventions import labels

# A kind that overrides one of these methods must say that it has the need, or
# the method would never be called.
_NEED_OF_METHOD = {
  "on_task": base.Need.EDITABLE_TASK,
  "applies_to": base.Need.EDITABLE_TASK,
  "second_pass": base.Need.SECOND_PASS,
}


@dataclasses.dataclass(frozen=True, eq=False)
class Condition:
  """What differs between the episodes of a study.

  Attributes:
    label: Its name in results.
    interventions: What it does, in order. They are bound to one run.
    hooks: What they do inside the policy.
  """

  label: str
  interventions: tuple[base.Intervention, ...] = dataclasses.field(repr=False)
  hooks: sites.Hooks = dataclasses.field(repr=False)

  @functools.cached_property
  def digest(self) -> str:
    """A name that conditions with the same effect share, and no others do."""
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
    return types <= set(kinds.DIGESTED_AS_EDGES)

  @functools.cached_property
  def needs(self) -> frozenset[base.Need]:
    """All that its interventions require."""
    return frozenset(
      need for intervention in self.interventions for need in intervention.needs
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
    kept = [one for one in self.interventions if need not in one.needs]
    return dataclasses.replace(self, interventions=tuple(kept))

  def applies_to(self, suite: str, task: int) -> bool:
    """Returns whether a task is run under it at all."""
    return all(
      intervention.applies_to(suite, task)
      for intervention in self.interventions
    )

  def task_spec(
    self, suite: env.Suite, task: int, trial: int
  ) -> task_lib.TaskSpec | None:
    """Returns an episode's task as it leaves it, or None if it edits none."""
    if base.Need.EDITABLE_TASK not in self.needs:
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
) -> list[Condition]:
  """Lists the conditions of a sweep, those at all layers first.

  Args:
    specs: Conditions. Only labels with a term that acts in layers and has no
      place are swept; the others stay as they are.
    stack: The model's transformer.
    windows: `all` for every layer at once, and widths to try at each centre.
    heads: `all` for every head at once, and heads to try one at a time.
    resources: What else the sweep has.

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
      swept += [f"{spec}@{to}" for to in _places(depth, widths, head_numbers)]
  if not swept and (widths, head_numbers) != ([None], [None]):
    logging.getLogger(__name__).warning(
      "--windows and --heads change nothing here: every condition is the "
      "baseline, has no knockout, or names its own layers."
    )
  by_label: dict[str, Condition] = {}
  for condition in _build_all(as_given + swept, stack, resources):
    first = by_label.setdefault(condition.label, condition)
    if first is not condition and first.digest != condition.digest:
      raise errors.UserError(
        f"Two different conditions are called {first.label!r}. Rename one."
      )
  return list(by_label.values())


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

  conditions = []
  for spec, terms in zip(specs, terms_of_each, strict=True):
    interventions = tuple(bind(term, spec) for term in terms)
    hooks = sites.none(stack)
    for intervention in interventions:
      hooks = intervention.on_forward(hooks)
    label = _label(spec, terms, interventions)
    for policy in resources.policies.values():
      _check_supported(label, hooks, policy.description)
    conditions.append(Condition(label, interventions, hooks))
  return conditions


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
  members = labels.members(spec)
  names = []
  for index, member in enumerate(members):
    if isinstance(member, str):
      name = labels.tidy(member)
      later = [
        other for other in members[index + 1 :] if isinstance(other, str)
      ]
      if labels.open_interventions(name) and "@" in "".join(later):
        name += "@all"  # Or the later place would read as this term's too.
      names.append(name)
    elif id(member) in bound_by_id:
      names.append(_object_name(bound_by_id[id(member)]))
  return "+".join(names)


def _object_name(intervention: base.Intervention) -> str:
  name = intervention.label
  if name is None:
    digest = hashlib.sha256(_identity_text(intervention).encode()).hexdigest()
    return f"{intervention.kind}_{digest[:8]}"
  if not re.fullmatch(r"[\w.=-]+", name):
    raise errors.UserError(
      f"{name!r} cannot name an intervention. Use only letters, digits and the "
      "signs _ . = -"
    )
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
