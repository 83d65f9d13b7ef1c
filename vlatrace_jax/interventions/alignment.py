"""Pairs the tokens of two frames by their roles, never by raw position."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from vlatrace_jax import layouts
from vlatrace_jax import tokens

UNMATCHED = -1


class Tokens(NamedTuple):
  """The tokens of one frame.

  Attributes:
    layout: Their roles.
    words: Returns the texts of a role's tokens, in order.
  """

  layout: layouts.Layout
  words: Callable[[int], Sequence[str]]


def align(
  own: Tokens,
  donor: Tokens,
  along: Callable[[layouts.Layout], np.ndarray],
  *,
  stretch: bool = False,
) -> np.ndarray:
  """Returns the place of the donor's token for each own one, or `UNMATCHED`.

  A role's tokens are paired in order. If the two frames have different numbers
  of them, only those that read the same at the start and at the end are.

  Args:
    own: The frame that is edited.
    donor: The frame that values come from.
    along: Gives a frame's roles along the axis in question.
    stretch: Whether such a role's tokens all take the donor's token at the
      same relative place instead.
  """
  roles, donor_roles = along(own.layout), along(donor.layout)
  places = np.full(len(roles), UNMATCHED, np.int32)
  for role in np.unique(roles).tolist():
    (wanted,) = np.nonzero(roles == role)
    (given,) = np.nonzero(donor_roles == role)
    if len(wanted) == len(given):
      places[wanted] = given
    elif not len(given):
      continue
    elif stretch:
      places[wanted] = given[np.arange(len(wanted)) * len(given) // len(wanted)]
    elif role == tokens.Role.PADDING:  # Both frames' padding ends together.
      shared = min(len(wanted), len(given))
      places[wanted[-shared:]] = given[-shared:]
    else:
      words, donor_words = list(own.words(role)), list(donor.words(role))
      start = _common_start(words, donor_words)
      end = _common_start(words[start:][::-1], donor_words[start:][::-1])
      places[wanted[:start]] = given[:start]
      places[wanted[len(wanted) - end :]] = given[len(given) - end :]
  return places


def _common_start(first: Sequence[str], second: Sequence[str]) -> int:
  count = 0
  while count < min(len(first), len(second)) and first[count] == second[count]:
    count += 1
  return count
