"""Controls that close every path from one input, or FiLM's from the words."""

import dataclasses
from typing import Self

from vlatrace_jax import errors
from vlatrace_jax import knockout as knockout_lib
from vlatrace_jax import sites
from vlatrace_jax import tokens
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
class _FixedKnockout(base.Intervention):
  """Removes the same edges in every layer and head.

  Attributes:
    knockout: Those edges in one model, once it is bound.
  """

  once_per_condition = True

  knockout: knockout_lib.Knockout | None = dataclasses.field(
    default=None, compare=False, repr=False
  )

  @classmethod
  def parse(cls, term: str) -> Self | None:
    """See `Intervention`."""
    return cls() if term == cls.kind else None

  def identity(self) -> str:
    """Returns the digest of its edges."""
    assert self.knockout is not None
    return self.knockout.digest()

  def on_forward(self, hooks: sites.Hooks) -> sites.Hooks:
    """See `Intervention`."""
    assert self.knockout is not None
    return hooks.with_knockout(self.knockout)


class LanguageOnly(_FixedKnockout):
  """Blocks all attention to the images, except from image tokens."""

  kind = "language_only"
  syntax = ("language_only",)

  def bind(self, stack: knockout_lib.Stack, resources: base.Resources) -> Self:
    """See `Intervention`."""
    return dataclasses.replace(self, knockout=knockout_lib.blind(stack))


class NoFilm(_FixedKnockout):
  """Keeps the instruction out of FiLM, which then reads the rest of the prompt.

  Setting FiLM to zero would also take away what it has learned to do for every
  prompt, and so would harm a model that makes no use of the words.
  """

  kind = "no_film"
  syntax = ("no_film",)

  def bind(self, stack: knockout_lib.Stack, resources: base.Resources) -> Self:
    """See `Intervention`."""
    if not stack.has_film:
      raise errors.UserError(
        f"{self.kind} is for OpenVLA-OFT with FiLM, and this model has none. "
        "Leave it out."
      )
    knockout = knockout_lib.none(stack)
    knockout.blocked[..., tokens.Role.FILM, tokens.Role.INSTRUCTION] = True
    return dataclasses.replace(self, knockout=knockout)
