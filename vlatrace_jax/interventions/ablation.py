"""`ablate`: replaces the activations at a site by zeros, a mean or others."""

from collections.abc import Mapping, Sequence
import dataclasses
from typing import Any, Self

import numpy as np

from vlatrace_jax import errors
from vlatrace_jax import knockout as knockout_lib
from vlatrace_jax import observations
from vlatrace_jax import sites
from vlatrace_jax import tokens
from vlatrace_jax.interventions import base
from vlatrace_jax.interventions import patching
from vlatrace_jax.interventions import reference_frames
from vlatrace_jax.interventions import site_edits
from vlatrace_jax.system import files

REPLACEMENTS = ("zero", "mean", "resample")


@dataclasses.dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Ablation(site_edits.SiteEdit):
  """Removes what some activations say about the frame.

  Attributes:
    to: One of `REPLACEMENTS`.
    frames: Where a mean or a resampling takes its values from: frames, their
      path, or None for those of `run`.
    reference: Those frames, once it is bound.
  """

  kind = "ablate"
  syntax = ("ablate=SITE",)
  options = ("to", "frames")

  to: str = "zero"
  frames: str | Sequence[observations.Frame] | None = None
  reference: base.FrameSet | None = None

  def __post_init__(self) -> None:
    super().__post_init__()
    if self.to not in REPLACEMENTS:
      raise errors.unknown("replacement", self.to, REPLACEMENTS)
    if self.to == "zero" and self.frames is not None:
      raise errors.UserError(
        "An ablation to zero takes no frames. Set `to` to mean or resample."
      )
    if self.to == "mean" and sites.is_attention(self.site):
      raise errors.UserError(
        f"{self.site} has no mean over frames, whose keys differ. Ablate it to "
        "zero or resample it, or take the mean of `head_out`."
      )

  @classmethod
  def read_options(cls, given: Mapping[str, str]) -> dict[str, Any]:
    """See `SiteEdit`."""
    return {"to": given.get("to", "zero"), "frames": given.get("frames")}

  def write_options(self) -> dict[str, str]:
    """See `SiteEdit`."""
    if self.reference is None:
      return {}
    path = self.frames if isinstance(self.frames, str) else ""
    digest = site_edits.short(self.reference.digest)
    return {"to": self.to, "frames": path or digest}

  @property
  def donor(self) -> base.Donor | None:
    """See `Intervention`."""
    if self.to != "resample":
      return None
    return base.Donor("baseline", frames=self.reference)

  def bind(self, stack: knockout_lib.Stack, resources: base.Resources) -> Self:
    """Finds the frames that it takes values from."""
    bound = super().bind(stack, resources)
    if self.to == "zero":
      return bound
    reference = reference_frames.resolve(self.frames, resources)
    return dataclasses.replace(bound, reference=reference)

  def effect(self) -> list[str]:
    """See `SiteEdit`."""
    return [self.to, self.reference.digest if self.reference else ""]

  @property
  def acts_on_calls(self) -> bool:
    """See `Intervention`."""
    return self.to != "zero"

  def on_forward(self, hooks: sites.Hooks) -> sites.Hooks:
    """See `Intervention`."""
    if self.acts_on_calls:
      return hooks
    return hooks.with_edit(self.edit(keep=np.float32(0)))

  def on_call(self, hooks: sites.Hooks, call: base.Call) -> sites.Hooks:
    """See `Intervention`."""
    if self.to == "resample":
      donor = call.donor_tokens()
      edit = patching.aligned(self.edit(), call, donor, stretch=True)
      return hooks.with_edit(edit.replace(from_donor=True))
    assert self.reference is not None
    means = call.role_means(self.site, self.reference)
    roles = call.tokens().layout.tokens_at(self.site)
    edit = self.edit(
      keep=np.float32(0), value=means.values, value_tokens=means.places[roles]
    )
    if len(absent := roles[edit.roles[roles] & (edit.value_tokens < 0)]):
      raise errors.UserError(
        f"The frames of a mean have no {tokens.Role(absent[0]).name.lower()} "
        "tokens. Give frames like those that are run, or choose other roles."
      )
    return hooks.with_edit(edit)


def ablate(
  site: str,
  *,
  to: str = "zero",
  frames: Sequence[observations.Frame] | files.PathLike | None = None,
  layers: site_edits.Numbers = None,
  heads: site_edits.Numbers = None,
  roles: site_edits.Roles = None,
  denoising_steps: site_edits.Numbers = None,
  during: str | range | None = None,
  name: str | None = None,
) -> base.Intervention:
  """Returns a condition that replaces the activations at a site.

  Args:
    site: Such as `action.head_out`.
    to: `zero`; `mean`, over `frames` and over all tokens of the same role; or
      `resample`, which takes them from one other frame, drawn for each call.
    frames: For `mean` and `resample`: a list, or a folder of `vlatrace screen`.
      In `run`, the default is the frames that are run.
    layers: Some layers, counted from 0. By default all.
    heads: Some heads, at `head_out` and `attention`. By default all.
    roles: Some tokens, by a role or a group such as `"image"`, or a list of
      them. At `attention` they choose the queries. By default all.
    denoising_steps: Some steps, at an `action` site. By default all.
    during: A part of the episode: `"before_grasp"`, `"after_grasp"`, or steps
      such as `range(10, 20)`.
    name: Its label in results. By default the label describes it.
  """
  return Ablation(
    to=to,
    frames=reference_frames.check(frames),
    **site_edits.fields(
      site=site,
      layers=layers,
      heads=heads,
      roles=roles,
      denoising_steps=denoising_steps,
      during=during,
      name=name,
    ),
  )
