"""When an intervention acts: in part of an episode, or at denoising steps."""

import re
from typing import Any, NamedTuple

import numpy as np

from vlatrace_jax import errors
from vlatrace_jax import policy as policy_lib
from vlatrace_jax import sites
from vlatrace_jax import tokens
from vlatrace_jax.interventions import notation

SYNTAX = "@steps10-19, @steps10-, @before_grasp, @after_grasp or @denoise7-9"

_GRASPED = {"before_grasp": False, "after_grasp": True}
_STEPS = re.compile(r"steps(\d+)-(\d*)", re.ASCII)
_DENOISE = re.compile(f"denoise({notation.NUMBERS})", re.ASCII)


class Timing(NamedTuple):
  """The times that follow `@` in a label. All of them must hold.

  Attributes:
    steps: The first and last step of an episode at which a call of the policy
      is changed. The last is None if there is no end.
    grasped: Whether it acts after the first grasp, or before it.
    denoising_steps: Some steps of each call, or none for all of them.
  """

  steps: tuple[int, int | None] | None = None
  grasped: bool | None = None
  denoising_steps: tuple[int, ...] = ()

  @property
  def follows_episode(self) -> bool:
    """Whether it holds in only part of an episode."""
    return self.steps is not None or self.grasped is not None

  @property
  def suffix(self) -> str:
    """How a label says it."""
    words = [word for word, value in _GRASPED.items() if value is self.grasped]
    if self.steps is not None:
      first, last = self.steps
      words.append(f"steps{first}-{'' if last is None else last}")
    if self.denoising_steps:
      words.append(f"denoise{notation.write_numbers(self.denoising_steps)}")
    return "".join(f"@{word}" for word in words)

  def holds(self, step: int | None, has_grasped: bool | None) -> bool:
    """Returns whether it covers a call of the policy."""
    if self.grasped is not None:
      assert has_grasped is not None, "Only a simulator knows of grasps."
      if has_grasped != self.grasped:
        return False
    if self.steps is None:
      return True
    if step is None:
      raise errors.UserError(
        f"{self.suffix} needs each frame's place in its episode. Give the "
        "frames a `step`."
      )
    first, last = self.steps
    return first <= step and (last is None or step <= last)

  def check(
    self, description: policy_lib.Description, max_steps: int | None
  ) -> None:
    """Refuses times that would never come."""
    if self.denoising_steps:
      if not description.denoising_steps:
        raise errors.UserError(
          f"{description.family} has no denoising steps. Leave them out."
        )
      errors.check_count(
        "denoising step",
        max(self.denoising_steps),
        least=0,
        most=description.denoising_steps - 1,
      )
    if self.steps is None or max_steps is None:
      return
    calls = range(0, max_steps, description.replan_steps)
    if not any(Timing(self.steps).holds(step, None) for step in calls):
      raise errors.UserError(
        f"{Timing(self.steps).suffix} would change nothing: the policy is "
        f"called every {calls.step} steps, from step 0 to step {calls[-1]}. "
        "Include one of those."
      )


ALWAYS = Timing()


def read(word: str, timing: Timing = ALWAYS) -> Timing | None:
  """Adds what follows one `@` to a timing, or returns None if it is no time."""
  change: dict[str, Any]
  if word in _GRASPED:
    change = {"grasped": _GRASPED[word]}
  elif match := _DENOISE.fullmatch(word):
    change = {"denoising_steps": notation.read_numbers(match[1])}
  elif match := _STEPS.fullmatch(word):
    first, last = int(match[1]), int(match[2]) if match[2] else None
    if last is not None and last < first:
      raise errors.UserError(f"@{word} is empty. Write the earlier step first.")
    change = {"steps": (first, last)}
  else:
    return None
  (field,) = change
  if getattr(timing, field) != getattr(ALWAYS, field):
    raise errors.UserError(
      f"@{word} follows {timing.suffix}, which says the same kind of thing. "
      "Keep one of them."
    )
  return timing._replace(**change)


def from_arguments(during: str | range | None, denoising_steps: Any) -> Timing:
  """Reads the arguments of `ablate`, `steer`, `patch` and `hook`."""
  timing = Timing(
    denoising_steps=notation.check_numbers("denoising_steps", denoising_steps)
  )
  if during is None:
    return timing
  if isinstance(during, range) and during and during.step == 1:
    first = errors.check_count("during", during.start, least=0)
    return timing._replace(steps=(first, during[-1]))
  if isinstance(during, str) and (found := read(during, timing)):
    return found
  raise errors.UserError(
    f'during={during!r} is no part of an episode. Use "before_grasp", '
    '"after_grasp", or steps such as range(10, 20).'
  )


def prefix_error(timing: Timing) -> errors.UserError:
  """Returns the error for denoising steps on what acts in the prefix."""
  return errors.UserError(
    "The prefix is computed once, before the denoising steps. Give "
    f"{Timing(denoising_steps=timing.denoising_steps).suffix} to a knockout of "
    "action queries, or to an `action` site."
  )


def add_at_denoising_steps(
  hooks: sites.Hooks,
  added: sites.Hooks,
  timing: Timing,
  description: policy_lib.Description,
) -> sites.Hooks:
  """Returns hooks that do what `added` does as well, at some steps only."""
  chosen = np.isin(range(description.denoising_steps), timing.denoising_steps)
  blocked = added.knockout.blocked
  # Without an encoder of its own, only the action queries run at every step.
  before_denoising = (
    np.delete(blocked, tokens.Role.ACTION, axis=2)
    if description.stack.encoder is None
    else added.knockout.encoder
  )
  if before_denoising.any() or set(added.sites) & set(sites.PREFIX):
    raise prefix_error(timing)
  by_token = (added.blocked_tokens, added.encoder_blocked_tokens)
  if any(mask is not None for mask in by_token):
    raise errors.UserError(
      "A knockout of single tokens cannot be limited to denoising steps. Leave "
      "those out."
    )
  if blocked.any():
    by_step = chosen[:, None, None, None, None] & blocked
    if hooks.blocked_by_step is not None:
      by_step |= hooks.blocked_by_step
    hooks = hooks.replace(blocked_by_step=by_step)
  for edit in added.edits:
    at_steps = chosen.reshape(-1, *[1] * (1 + sites.layer_rank(edit.site)))
    hooks = hooks.with_edit(edit.replace(where=at_steps & edit.where))
  return hooks
