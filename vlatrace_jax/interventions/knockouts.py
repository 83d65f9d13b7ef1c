"""Attention knockouts, such as `gen_no_image@14w3` or `action:wrist`."""

import dataclasses
from typing import Self

from vlatrace_jax import knockout as knockout_lib
from vlatrace_jax import sites
from vlatrace_jax.interventions import base

BASELINE = "baseline"


@dataclasses.dataclass(frozen=True)
class AttentionKnockout(base.Intervention):
  """Removes some attention edges. The baseline is the one that removes none.

  Attributes:
    name: One of `knockout.NAMES`, or `QUERY:KEY`.
    place: Its layers and heads.
    knockout: Its edges in one model, once it is bound.
  """

  kind = "knockout"
  syntax = (*knockout_lib.NAMES, "QUERY:KEY")
  has_layers = True

  name: str
  place: base.Place = dataclasses.field(default_factory=base.Place)
  knockout: knockout_lib.Knockout | None = dataclasses.field(
    default=None, compare=False, repr=False
  )

  @classmethod
  def parse(cls, term: str) -> Self | None:
    """See `Intervention`."""
    names_roles = ":" in term and "=" not in term
    if not names_roles and term not in knockout_lib.NAMES:
      return None
    # Its roles are checked in `bind`, since cameras are named by the policy.
    return cls(term)

  def at(self, place: base.Place) -> Self:
    """See `Intervention`."""
    return dataclasses.replace(self, place=place)

  def transformer(self, stack: knockout_lib.Stack) -> knockout_lib.Stack:
    """Returns X-VLA's encoder for its prefill knockouts."""
    return stack.of(self.name)

  def bind(self, stack: knockout_lib.Stack, resources: base.Resources) -> Self:
    """Looks up its edges, and refuses layers and heads that the model lacks."""
    knockout = knockout_lib.named(
      self.name,
      stack,
      layers=self.place.layers(self.transformer(stack).depth),
      heads=self.place.heads or None,
    )
    return dataclasses.replace(self, knockout=knockout)

  def identity(self) -> str:
    """Returns the digest of its edges."""
    assert self.knockout is not None
    return self.knockout.digest()

  def on_forward(self, hooks: sites.Hooks) -> sites.Hooks:
    """See `Intervention`."""
    assert self.knockout is not None
    return hooks.with_knockout(self.knockout)
