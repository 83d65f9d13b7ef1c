"""`patch`: takes the activations at a site from a donor."""

from collections.abc import Mapping
import dataclasses
from typing import Any, Self

import numpy as np

from vlatrace_jax import errors
from vlatrace_jax import knockout as knockout_lib
from vlatrace_jax import layouts
from vlatrace_jax import policy as policy_lib
from vlatrace_jax import sites
from vlatrace_jax import tokens
from vlatrace_jax.interventions import alignment
from vlatrace_jax.interventions import base
from vlatrace_jax.interventions import site_edits

Role = tokens.Role


@dataclasses.dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Patch(site_edits.SiteEdit):
  """Takes activations from the same frame under another condition.

  Attributes:
    source: That condition.
    source_label: Its label, once it is built.
  """

  kind = "patch"
  syntax = ("patch=SITE:from=CONDITION",)
  options = ("from",)

  source: Any
  source_label: str = ""

  @classmethod
  def read_options(cls, given: Mapping[str, str]) -> dict[str, Any]:
    """See `SiteEdit`."""
    if "from" not in given:
      raise errors.UserError(
        "patch needs a donor. Write patch=SITE:from=CONDITION, such as "
        "from=next_instruction."
      )
    return {"source": given["from"]}

  def write_options(self) -> dict[str, str]:
    """See `SiteEdit`."""
    return {"from": self.source_label}

  @property
  def donor(self) -> base.Donor:
    """See `Intervention`."""
    return base.Donor(self.source)

  def with_donor_label(self, label: str) -> Self:
    """See `Intervention`."""
    return dataclasses.replace(self, source_label=label)

  def effect(self) -> str:
    """Returns a constant, since a condition's digest includes its donor's."""
    return "donor"

  def on_call(self, hooks: sites.Hooks, call: base.Call) -> sites.Hooks:
    """See `Intervention`."""
    edit = aligned(self.edit(), call, call.donor_tokens())
    return hooks.with_edit(edit.replace(from_donor=True))


@dataclasses.dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class StoredPatch(site_edits.SiteEdit):
  """Takes activations that an earlier `run` captured.

  Attributes:
    output: What that run returned.
    digest: Of its capture and its tokens, once it is bound.
  """

  kind = "patch"

  output: Any
  digest: str = ""

  @classmethod
  def read_options(cls, given: Mapping[str, str]) -> dict[str, Any]:
    """Refuses, since no label can hold a capture."""
    raise errors.UserError("A patch from a capture exists only in Python.")

  def write_options(self) -> dict[str, str]:
    """See `SiteEdit`."""
    return {"from": site_edits.short(self.digest)}

  def bind(self, stack: knockout_lib.Stack, resources: base.Resources) -> Self:
    """Refuses a capture that is not whole, or not of these frames."""
    bound, output = super().bind(stack, resources), self.output
    values = output.activations[self.site]
    if len(values) not in (1, len(resources.frames)):
      fix = f"Run it on the same {len(resources.frames)} frames, or on one."
      if not resources.frames:
        fix = (
          "In a rollout, use a run of one frame, or name a condition as the "
          'donor, such as "next_instruction".'
        )
      raise errors.UserError(f"The donor has {len(values)} frames. {fix}")
    if values.shape[1:] != (whole := self._whole_shape(stack, resources)):
      raise errors.UserError(
        f"The donor's {self.site} has shape {values.shape[1:]} for a frame, "
        f"and this policy needs {whole}. Capture it with this policy, at all "
        "layers and tokens."
      )
    digest = site_edits.digest_of(
      values, output.roles, output.tokens, output.action_roles, output.key_roles
    )
    return dataclasses.replace(bound, digest=digest)

  def effect(self) -> str:
    """See `SiteEdit`."""
    return self.digest

  def on_call(self, hooks: sites.Hooks, call: base.Call) -> sites.Hooks:
    """See `Intervention`."""
    values = self.output.activations[self.site]
    frame = 0 if len(values) == 1 else call.index
    assert frame is not None, "Only `run` has frames to pair with the donor's."
    edit = aligned(self.edit(), call, self._tokens(frame, call.description))
    return hooks.with_edit(edit.replace(value=values[frame]))

  def _tokens(
    self, frame: int, description: policy_lib.Description
  ) -> alignment.Tokens:
    roles, texts = self.output.roles[frame], self.output.tokens[frame]
    key_roles = self.output.key_roles[frame]
    layout = layouts.Layout(
      roles=roles,
      action_roles=self.output.action_roles[frame],
      key_roles=key_roles,
      prefix_key_roles=roles if description.actions_after_prefix else key_roles,
    )
    return alignment.Tokens(layout, lambda role: texts[roles == role].tolist())

  def _whole_shape(
    self, stack: knockout_lib.Stack, resources: base.Resources
  ) -> tuple[int, ...]:
    description, transformer = resources.description, self.transformer(stack)
    layout = self._tokens(0, description).layout
    count = len(layout.tokens_at(self.site))
    if sites.is_attention(self.site):
      keys = len(layout.keys_at(self.site))
      shape = [transformer.heads, count, keys]
    else:
      heads = [transformer.heads] if self.has_heads else []
      shape = [count, *heads, description.widths[self.site]]
    has_steps = self.site in sites.ACTION and description.denoising_steps
    steps = [description.denoising_steps] if has_steps else []
    return (*steps, transformer.depth, *shape)


def patch(
  site: str,
  donor: Any,
  *,
  layers: site_edits.Numbers = None,
  heads: site_edits.Numbers = None,
  roles: site_edits.Roles = None,
  denoising_steps: site_edits.Numbers = None,
  during: str | range | None = None,
  name: str | None = None,
) -> base.Intervention:
  """Returns a condition that takes the activations at a site from a donor.

  Tokens are paired by role. Where the donor has another number of a role's
  tokens, only their common start and end are patched, with a warning.

  Args:
    site: Such as `prefix.resid_pre`.
    donor: A condition, such as `"next_instruction"` or `"edit=ID"`, under which
      the same frame is run with the same noise. Or what `run` returned, with
      this site captured for the same number of frames, or for one.
    layers: As for `ablate`, like the arguments after it.
    heads: Some heads, at `head_out` and `attention`.
    roles: Some tokens, such as `"instruction"`.
    denoising_steps: Some steps, at an `action` site.
    during: A part of the episode.
    name: Its label in results.
  """
  fields = site_edits.fields(
    site=site,
    layers=layers,
    heads=heads,
    roles=roles,
    denoising_steps=denoising_steps,
    during=during,
    name=name,
  )
  if isinstance(donor, str | base.Intervention | list | tuple):
    return Patch(source=donor, **fields)
  if not hasattr(donor, "activations"):
    raise errors.UserError(
      f"The donor is a {type(donor).__name__}. Give a condition, or what `run` "
      "returned."
    )
  stored = StoredPatch(output=donor, **fields)
  part = donor.captures.get(site)
  if site not in donor.activations or (part and not part.is_whole):
    raise errors.UserError(
      f"The donor did not capture all of {site}. Run it with "
      f'capture=["{site}"].'
    )
  return stored


def aligned(
  edit: sites.Edit,
  call: base.Call,
  donor: alignment.Tokens,
  *,
  stretch: bool = False,
) -> sites.Edit:
  """Makes an edit take each token's value from its partner in a donor.

  Args:
    edit: It selects what is replaced.
    call: The call that it is for, which is told of tokens without a partner.
    donor: The tokens that the edit's `value` will have.
    stretch: See `alignment.align`.

  Returns:
    The edit, still without that value.
  """
  own, site = call.tokens(), edit.site
  stack = call.description.stack

  def pair(along: Any, selected: np.ndarray, what: str) -> np.ndarray:
    places = alignment.align(own, donor, along, stretch=stretch)
    roles, donor_roles = along(own.layout), along(donor.layout)
    counts, donor_counts, paired = (
      np.bincount(some, minlength=len(Role))
      for some in (roles, donor_roles, roles[places != alignment.UNMATCHED])
    )
    lacks_partner = paired < counts
    if not stretch:
      lacks_partner |= paired < donor_counts
    for role in np.flatnonzero(selected & lacks_partner).tolist():
      call.report(
        f"At {site}, a frame has {counts[role]} {Role(role).name.lower()} "
        f"{what} and its donor {donor_counts[role]}. Only {paired[role]} are "
        "replaced: those of their common start and end."
      )
    return places

  edit = edit.replace(
    keep=np.float32(0),
    value_tokens=pair(
      lambda layout: layout.tokens_at(site), edit.roles, "tokens"
    ),
  )
  if not sites.is_attention(site):
    return edit
  attended = np.isin(list(Role), [key for _, key in stack.edges])
  keys = pair(lambda layout: layout.keys_at(site), attended, "keys")
  return edit.replace(value_keys=keys)
