"""`hook`: applies any pure JAX function to the activations at a site."""

from collections.abc import Callable, Mapping
import dataclasses
import re
from typing import Any, Self

import jax

from vlatrace_jax import errors
from vlatrace_jax import knockout as knockout_lib
from vlatrace_jax import sites
from vlatrace_jax.interventions import base
from vlatrace_jax.interventions import code_digest
from vlatrace_jax.interventions import site_edits

Function = Callable[[jax.Array], jax.Array]


@dataclasses.dataclass(frozen=True)
class _Digested:
  """A function that equals another if their code and constants do.

  Compiled programs are looked up by it. So a function whose constants have
  changed is compiled again, and one that was only defined again is not.
  """

  function: Function = dataclasses.field(compare=False)
  digest: str

  def __call__(self, activation: jax.Array) -> jax.Array:
    return self.function(activation)


@dataclasses.dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Hook(site_edits.SiteEdit):
  """Replaces activations by a function of them.

  Attributes:
    function: It is None if the hook was read from a stored label.
    digest: Of the function's code and constants, once it is bound.
  """

  kind = "hook"
  options = ("function",)

  function: Function | None = None
  digest: str = ""

  @classmethod
  def read_options(cls, given: Mapping[str, str]) -> dict[str, Any]:
    """Sets nothing: a label only names the function, for reports."""
    return {}

  def write_options(self) -> dict[str, str]:
    """See `SiteEdit`."""
    name = getattr(self.function, "__name__", type(self.function).__name__)
    plain = re.sub(r"\W", "", name)
    return {"function": f"{plain}_{site_edits.short(self.digest)}"}

  def bind(self, stack: knockout_lib.Stack, resources: base.Resources) -> Self:
    """Takes the digest now, since constants may have changed since `hook`."""
    if self.function is None:
      raise errors.UserError(
        "A label cannot hold a hook's function. Pass `vt.hook(...)` to "
        "`vt.sweep.run` in Python."
      )
    bound = super().bind(stack, resources)
    return dataclasses.replace(bound, digest=code_digest.digest(self.function))

  def effect(self) -> str:
    """See `SiteEdit`."""
    return self.digest

  def on_forward(self, hooks: sites.Hooks) -> sites.Hooks:
    """See `Intervention`."""
    assert self.function is not None
    function = _Digested(self.function, self.digest)
    return hooks.with_edit(self.edit(function=function))


def hook(
  site: str,
  function: Function,
  *,
  layers: site_edits.Numbers = None,
  heads: site_edits.Numbers = None,
  roles: site_edits.Roles = None,
  denoising_steps: site_edits.Numbers = None,
  during: str | range | None = None,
  name: str | None = None,
) -> base.Intervention:
  """Returns a condition that applies a function to the activations at a site.

  Args:
    site: Such as `action.mlp_hidden`.
    function: A pure JAX function. It gets one layer's activation for one frame,
      with all tokens and heads, and returns an array of the same shape. Only
      the selected part of that is kept.
    layers: As for `ablate`, like the arguments after it.
    heads: Some heads, at `head_out` and `attention`.
    roles: Some tokens, such as `"image"`.
    denoising_steps: Some steps, at an `action` site.
    during: A part of the episode.
    name: Its label in results. By default the label has the function's name,
      and a digest of its code and constants.
  """
  if not callable(function):
    raise errors.UserError(
      f"function is a {type(function).__name__}. Give a function of one array, "
      "such as `lambda x: 2 * x`."
    )
  return Hook(
    function=function,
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
