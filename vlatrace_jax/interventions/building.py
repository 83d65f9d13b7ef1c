"""From labels and interventions to checked `Condition`s."""

from collections.abc import Sequence
import functools
import hashlib
import itertools
import logging

from vlatrace_jax import errors
from vlatrace_jax import knockout as knockout_lib
from vlatrace_jax import policy as policy_lib
from vlatrace_jax import sites
from vlatrace_jax.interventions import base
from vlatrace_jax.interventions import conditions
from vlatrace_jax.interventions import kinds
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


def parse(
  spec: labels.Spec,
  stack: knockout_lib.Stack,
  resources: base.Resources = base.NO_RESOURCES,
) -> conditions.Condition:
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
) -> list[conditions.Condition]:
  """Lists the conditions of a sweep, those at all layers first.

  Args:
    specs: Conditions. Only those with a term that acts in layers and has no
      place are swept; the others stay as they are.
    stack: The model's transformer.
    windows: `all` for every layer at once, and widths to try at each centre.
      `3s2` is a width of 3 at every second one.
    heads: `all` for every head at once, and heads to try one at a time.
    resources: What else the sweep has.
    controls: Whether each condition that has a matched control gets it.

  Returns:
    Each label once.
  """
  labels.check(specs, windows, heads)
  widths, head_numbers = labels.read_windows(windows), labels.read_heads(heads)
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
  by_label: dict[str, conditions.Condition] = {}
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
  depth: int,
  windows: Sequence[labels.Windows | None],
  heads: Sequence[int | None],
) -> list[str]:
  """Returns what follows `@` in a sweep, except all layers with all heads."""
  places = []
  for sliding in sorted(windows, key=lambda sliding: sliding or ()):
    spans = ["all"]
    if sliding:
      spans = [f"{layer}w{sliding.width}" for layer in sliding.centers(depth)]
    for head, span in itertools.product(heads, spans):
      if head is not None:
        places.append(f"{span}h{head}")
      elif sliding:
        places.append(span)
  return places


def _build_all(
  specs: Sequence[labels.Spec],
  stack: knockout_lib.Stack,
  resources: base.Resources,
) -> list[conditions.Condition]:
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

  def build(
    spec: labels.Spec, terms: Sequence[labels.Term]
  ) -> conditions.Condition:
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
    return conditions.Condition(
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
  donors: Sequence[conditions.Condition],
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
        if edited is not None and edited.changes_scene:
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
    digest = hashlib.sha256(
      conditions.identity_text(intervention).encode()
    ).hexdigest()
    return f"{intervention.kind}_{digest[:8]}"
  # A sweep over layers adds a place to the name.
  base.check_name(name.partition("@")[0] if intervention.has_layers else name)
  # A report goes by labels, and would take this one for the built-in condition.
  if labels.kinds_in(name) not in ({labels.UNKNOWN}, {intervention.kind}):
    raise errors.UserError(
      f"{name!r} is the label of another condition. Choose another name."
    )
  return name
