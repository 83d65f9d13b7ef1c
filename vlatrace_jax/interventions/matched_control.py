"""`control`, the term that turns a condition into its matched control."""

from collections.abc import Sequence
import dataclasses
from typing import Self

from vlatrace_jax import errors
from vlatrace_jax.interventions import base

TERM = "control"
# The label of a condition's control is this, and then the condition's own.
PREFIX = f"{TERM}+"


@dataclasses.dataclass(frozen=True)
class MatchedControl(base.Intervention):
  """Has the interventions beside it replaced by their controls."""

  kind = TERM
  syntax = (f"{PREFIX}CONDITION",)
  once_per_condition = True

  @classmethod
  def parse(cls, term: str) -> Self | None:
    """See `Intervention`."""
    return cls() if term == TERM else None

  def identity(self) -> bool:
    """Returns True, since it has no settings."""
    return True

  def check_beside(self, others: Sequence[base.Intervention]) -> None:
    """See `Intervention`."""
    if not any(other.control() for other in others):
      raise errors.UserError(
        f"nothing has a matched control. Join `{TERM}` to a mask other than "
        "the background's, a knockout of an object or a word, or a steering."
      )


def can_be_added(interventions: Sequence[base.Intervention]) -> bool:
  """Returns whether a condition has a control, and is not one itself."""
  has_control = any(intervention.control() for intervention in interventions)
  return has_control and MatchedControl() not in interventions


def resolve(
  interventions: tuple[base.Intervention, ...],
) -> tuple[base.Intervention, ...]:
  """Returns what a condition runs: the controls, if it asks for them."""
  if MatchedControl() not in interventions:
    return interventions
  return tuple(one.control() or one for one in interventions)
