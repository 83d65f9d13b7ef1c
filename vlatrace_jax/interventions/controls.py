"""LIBERO-CF's two controls, which leave a policy only one of its inputs."""

import dataclasses
from typing import Self

from vlatrace_jax import knockout as knockout_lib
from vlatrace_jax import sites
from vlatrace_jax.interventions import base


@dataclasses.dataclass(frozen=True)
class VisionOnly(base.Intervention):
  """Gives the policy no instruction."""

  kind = "vision_only"
  syntax = ("vision_only",)
  once_per_condition = True

  @classmethod
  def parse(cls, term: str) -> Self | None:
    """See `Intervention`."""
    return cls() if term == cls.kind else None

  @property
  def needs(self) -> frozenset[base.Need]:
    """See `Intervention`."""
    return frozenset({base.Need.EMPTY_INSTRUCTION})

  def identity(self) -> bool:
    """Returns True, since it has no settings."""
    return True

  def on_instruction(self, instruction: str | None) -> None:
    """See `Intervention`."""
    return None


@dataclasses.dataclass(frozen=True)
class LanguageOnly(base.Intervention):
  """Blocks all attention to the images, except from image tokens.

  Attributes:
    knockout: Those edges in one model, once it is bound.
  """

  kind = "language_only"
  syntax = ("language_only",)
  once_per_condition = True

  knockout: knockout_lib.Knockout | None = dataclasses.field(
    default=None, compare=False, repr=False
  )

  @classmethod
  def parse(cls, term: str) -> Self | None:
    """See `Intervention`."""
    return cls() if term == cls.kind else None

  def bind(self, stack: knockout_lib.Stack, resources: base.Resources) -> Self:
    """See `Intervention`."""
    return dataclasses.replace(self, knockout=knockout_lib.blind(stack))

  def identity(self) -> str:
    """Returns the digest of its edges."""
    assert self.knockout is not None
    return self.knockout.digest()

  def on_forward(self, hooks: sites.Hooks) -> sites.Hooks:
    """See `Intervention`."""
    assert self.knockout is not None
    return hooks.with_knockout(self.knockout)
