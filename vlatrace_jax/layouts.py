"""Which token is where in a built-in policy's sequences, for one input."""

import collections
from collections.abc import Sequence
import re
from typing import Any, NamedTuple

import numpy as np

from vlatrace_jax import policy as policy_lib
from vlatrace_jax import tokens

Role = tokens.Role

_WORD = re.compile(r"[^\W_]+")


class Layout(NamedTuple):
  """The role of each token and key in both stacks of sites.

  Attributes:
    roles: Those of the `prefix` stack's tokens.
    action_roles: Those of the `action` stack's.
    key_roles: Those of the keys of `action.attention`.
    prefix_key_roles: Those of the keys of `prefix.attention`.
  """

  roles: np.ndarray
  action_roles: np.ndarray
  key_roles: np.ndarray
  prefix_key_roles: np.ndarray

  def tokens_at(self, site: str) -> np.ndarray:
    """Returns the roles along a site's axis of tokens."""
    return self.roles if site.startswith("prefix.") else self.action_roles

  def keys_at(self, site: str) -> np.ndarray:
    """Returns the roles along an attention site's axis of keys."""
    is_prefix = site.startswith("prefix.")
    return self.prefix_key_roles if is_prefix else self.key_roles


class Words(NamedTuple):
  """The words of one instruction.

  Attributes:
    texts: Each in lower case, without punctuation.
    tokens: Which of the instruction's tokens spell each, `[words, tokens]`.
  """

  texts: list[str]
  tokens: np.ndarray


class Layouts:
  """Finds one policy's layouts, and keeps them, since there are few."""

  def __init__(self, policy: Any):
    self._policy = policy
    self._known: dict[tuple[Any, ...], Layout] = {}
    self._words: dict[tuple[int, ...], Words] = {}

  def __call__(self, inputs: policy_lib.Inputs) -> Layout:
    """Returns the layout of inputs, whose images may be on the device."""
    description = self._policy.description
    side = description.direct_image_size
    shape = (len(description.cameras), side, side, 3)
    if inputs.images is not None:
      shape = inputs.images.shape
    key = (shape, np.asarray(inputs.text_roles).tobytes())
    if key not in self._known:
      blank = inputs._replace(images=np.zeros(shape, np.uint8))
      self._known[key] = self._find(blank)
    return self._known[key]

  def words(self, inputs: policy_lib.Inputs) -> Words:
    """Returns the words of the instruction, as the policy was given it."""
    in_instruction = np.asarray(inputs.text_roles) == Role.INSTRUCTION
    ids = tuple(np.asarray(inputs.token_ids)[in_instruction].tolist())
    if ids not in self._words:
      self._words[ids] = self._find_words(ids)
    return self._words[ids]

  def _find_words(self, ids: Sequence[int]) -> Words:
    text = self._policy.text_of(ids)
    # A token may hold only part of a character, and then adds nothing yet.
    ends = [
      len(self._policy.text_of(ids[:count]).rstrip("\N{REPLACEMENT CHARACTER}"))
      for count in range(len(ids) + 1)
    ]
    begins = np.array(ends[:-1], int)
    stops = np.maximum(np.array(ends[1:], int), begins + 1)
    matches = list(_WORD.finditer(text))
    spelled = [
      (begins < match.end()) & (stops > match.start()) for match in matches
    ]
    return Words(
      texts=[match[0].lower() for match in matches],
      tokens=np.array(spelled, bool).reshape(len(matches), len(ids)),
    )

  def _find(self, inputs: policy_lib.Inputs) -> Layout:
    description = self._policy.description
    roles = np.asarray(self._policy.encoder_roles(inputs))
    roles = roles[roles != Role.ACTION]
    key_roles = np.asarray(self._policy.roles(inputs))
    # An action transformer that is apart from the encoder runs all its keys.
    has_encoder = description.stack.encoder is not None
    return Layout(
      roles=roles,
      action_roles=key_roles if has_encoder else key_roles[len(roles) :],
      key_roles=key_roles,
      prefix_key_roles=roles if description.actions_after_prefix else key_roles,
    )


def words_in(text: str) -> list[str]:
  """Splits a text as `Words.texts` are. An underscore parts words too."""
  return _WORD.findall(text.lower())


def find_phrase(phrase: str, words: Sequence[str]) -> list[int]:
  """Returns the places of a phrase's words, wherever the whole of it occurs."""
  wanted = words_in(phrase)
  return [
    first + offset
    for first in range(len(words))
    if list(words[first : first + len(wanted)]) == wanted
    for offset in range(len(wanted))
  ]


def token_names(
  policy: Any, inputs: policy_lib.Inputs, roles: np.ndarray
) -> np.ndarray:
  """Returns each prefix token's text, or a name such as `<main_image 12>`."""
  names, counts = [], collections.Counter[int]()
  for role in roles.tolist():
    names.append(f"<{Role(role).name.lower()} {counts[role]}>")
    counts[role] += 1
  # The prompt ends the prefix, but OpenVLA puts its first token before images,
  # and SmolVLA puts the state after it.
  around_images = [*tokens.IMAGE, Role.SOFT_PROMPT]
  first = np.flatnonzero(~np.isin(roles, around_images))[0]
  end = len(roles) - int(roles[-1] == Role.PROPRIO)
  rest = range(end - len(inputs.token_ids) + 1, end)
  texts = policy.token_strings(inputs.token_ids)
  for place, text in zip([first, *rest], texts, strict=True):
    names[place] = "" if roles[place] == Role.PADDING else text
  return np.array(names)
