"""Tells the policy something else, and leaves the task's goal as it is."""

from collections.abc import Mapping, Sequence
import dataclasses
import re
from typing import Self

from vlatrace_jax import errors
from vlatrace_jax import knockout as knockout_lib
from vlatrace_jax.interventions import base
from vlatrace_jax.interventions import perturbations

NEXT = "next_instruction"


@dataclasses.dataclass(frozen=True)
class OtherInstruction(base.Intervention):
  """Replaces the instruction by a text, or by that of the suite's next task.

  Attributes:
    text: That text, or None for the next task's.
    replacements: The next task's, by each task's own, once it is bound.
  """

  kind = "instruction"
  syntax = ("instruction=SOME_WORDS", NEXT)
  once_per_condition = True

  text: str | None
  replacements: Mapping[str, str] = dataclasses.field(
    default_factory=dict, compare=False, repr=False
  )

  @classmethod
  def parse(cls, term: str) -> Self | None:
    """See `Intervention`."""
    if term == NEXT:
      return cls(None)
    word, is_set, text = term.partition("=")
    if word != cls.kind or not is_set:
      return None
    if not re.fullmatch(r"\S+", text):
      raise errors.UserError(
        f"In {term!r}, join the words with underscores, as in "
        "instruction=open_the_drawer."
      )
    return cls(text.replace("_", " "))

  def check_beside(self, others: Sequence[base.Intervention]) -> None:
    """See `Intervention`."""
    for other in others:
      also_tells = other is not self and other.overrides("on_instruction")
      may_edit = other.overrides("on_task") and not isinstance(
        other, perturbations.Perturbation
      )
      if also_tells or (self.text is None and may_edit):
        raise errors.UserError(
          f"{other.kind} may change the instruction too. Leave one of them out."
        )

  def bind(self, stack: knockout_lib.Stack, resources: base.Resources) -> Self:
    """Finds each task's next one, whichever of the tasks are run."""
    if self.text is not None:
      return self
    if not resources.tasks:
      raise errors.UserError(
        f"{NEXT} needs a suite of tasks. Write the words instead, as in "
        "instruction=open_the_drawer."
      )
    replacements: dict[str, str] = {}
    for suite, _ in resources.tasks:
      texts = [task.instruction for task in suite.tasks]
      learned = resources.description.tasks.get(suite.name, range(len(texts)))
      for text in filter(None, dict.fromkeys(texts)):
        own = texts.index(text)
        in_turn = sorted(learned, key=lambda task: (task - own) % len(texts))
        others = [texts[task] for task in in_turn]
        following = next((one for one in others if one not in ("", text)), None)
        if following is None:
          raise errors.UserError(
            f"{suite.name} has only one instruction, so {NEXT} would change "
            "nothing. Write another, as in instruction=open_the_drawer."
          )
        if replacements.setdefault(text, following) != following:
          raise errors.UserError(
            f"Two suites have the task {text!r}, so its {NEXT} is unclear. Run "
            "one suite at a time."
          )
    return dataclasses.replace(self, replacements=replacements)

  def identity(self) -> str | None:
    """See `Intervention`. A folder checks that its suites' tasks stay alike."""
    return self.text

  def on_instruction(self, instruction: str | None) -> str:
    """See `Intervention`."""
    return self.text or self.replacements[instruction or ""]
