"""`paraphrase=0.5`: the same request in other words.

The wordings are model-written, for the English of LIBERO and the tabletop.
"""

from collections.abc import Callable, Sequence
import dataclasses
import math
import re
from typing import Self

import numpy as np

from vlatrace_jax import errors
from vlatrace_jax.interventions import base
from vlatrace_jax.interventions import perturbations

_FRAMES = ("please {}", "could you {}", "{} for me", "now {}")
_OBJECT = r"(?= (?:the|it|them|both|an?)\b)"  # So that it is a verb.
_SIDE = r"(?! the (?:left|right|middle|front|back|centre|center)\b)"
# Phrases, and what may stand for each. The first that matches is taken.
_SYNONYMS = {
  "pick up": ("grab", "lift", "take"),
  f"put{_OBJECT}": ("place", "set"),
  f"place{_OBJECT}": ("put", "set"),
  f"push{_OBJECT}": ("slide", "nudge"),
  f"close{_OBJECT}": ("shut",),
  r"open(?= the (?:\w+ )?drawer)": ("pull open", "pull out"),
  "turn on": ("switch on",),
  "turn off": ("switch off",),
  "next to": ("beside", "adjacent to"),
  "on top of": ("atop",),
  f"on(?= the ){_SIDE}": ("upon",),
  f"in(?= the ){_SIDE}": ("inside",),
  "cube": ("block",),
  "ball": ("sphere",),
  "capsule": ("pill",),
  "plate": ("dish",),
  "mat": ("pad",),
  "mug": ("cup",),
  "stove": ("cooktop", "hob"),
  "basket": ("hamper", "bin"),
  "cabinet": ("cupboard",),
}
_PHRASE = re.compile(
  "|".join(rf"\b({phrase})\b" for phrase in _SYNONYMS), re.IGNORECASE
)


@dataclasses.dataclass(frozen=True)
class Paraphrase(perturbations.Perturbation):
  """Rewords a share of the instruction's phrases.

  Attributes:
    episode: The seed of one episode, from `for_episode`.
  """

  kind = "paraphrase"

  episode: tuple[int, ...] = dataclasses.field(default=(), repr=False)

  def prepared(self, resources: base.Resources) -> Self:
    """Refuses an instruction whose paraphrase may be too long for a policy."""
    for suite, tasks in resources.tasks:
      policy = resources.policies.get(suite.name)
      check = getattr(policy, "check_instruction", None)
      for task in tasks if check else ():
        longest = _reword(
          suite.tasks[task].instruction,
          is_changed=lambda count: np.ones(count, bool),
          choose=lambda texts: max(texts, key=len),
        )
        try:
          check(longest)  # type: ignore[misc]
        except errors.UserError as error:
          raise errors.UserError(
            f"paraphrase cannot run on {suite.name} task {task}. {error}"
          ) from None
    return self

  def for_episode(self, scene: base.Scene) -> Self:
    """See `Intervention`."""
    return dataclasses.replace(self, episode=tuple(map(int, scene.seed[:-1])))

  def on_instruction(self, instruction: str | None) -> str | None:
    """See `Intervention`."""
    if not instruction:
      return instruction
    rng = self.rng(self.episode)
    return _reword(
      instruction,
      is_changed=lambda count: (
        rng.permutation(count) < math.ceil(self.severity * count)
      ),
      choose=lambda texts: texts[int(rng.integers(len(texts)))],
    )


def _reword(
  text: str,
  *,
  is_changed: Callable[[int], np.ndarray],
  choose: Callable[[Sequence[str]], str],
) -> str:
  """Replaces some phrases, and may put a frame such as `please` around all.

  Args:
    text: An instruction.
    is_changed: Says which of so many places change. The frame is the first.
    choose: Picks a wording. It is called for every place, changed or not, so
      that a higher severity only adds to a lower one's changes.

  Returns:
    The new instruction.
  """
  is_framed, *changes = is_changed(1 + len(_PHRASE.findall(text)))
  frame, synonyms = choose(_FRAMES), list(_SYNONYMS.values())

  def replace(match: re.Match[str]) -> str:
    assert match.lastindex is not None
    wording = choose(synonyms[match.lastindex - 1])
    return wording if changes.pop(0) else match[0]

  reworded = _PHRASE.sub(replace, text)
  if is_framed:
    body = reworded.rstrip(" .!")
    ending = reworded[len(body) :]
    reworded = frame.format(body[:1].lower() + body[1:]) + ending
  return reworded[:1].upper() + reworded[1:] if text[0].isupper() else reworded
