"""OpenVLA's prompt, with the role of every token."""

from collections.abc import Iterable
import pathlib

import numpy as np

from vlatrace_jax import errors
from vlatrace_jax import tokens
from vlatrace_jax.models import pieces

Role = tokens.Role

_BEFORE, _AFTER = "In: What action should the robot take to ", "?\nOut:"
_BLANK = "▁"


class Tokenizer:
  """Llama 2's SentencePiece model.

  Attributes:
    digest: A digest of its file.
  """

  def __init__(self, file: pathlib.Path, vocabulary: int):
    self._pieces, self.digest = pieces.read(file, "Llama 2's tokenizer.model")
    self._blank = self._pieces.piece_to_id(_BLANK)
    if self._pieces.bos_id() < 0 or self._pieces.is_unknown(self._blank):
      raise errors.UserError(
        f"{file} has no start or blank token, so it is not Llama 2's. Pass the "
        f"checkpoint's tokenizer.model as {errors.option('tokenizer')}."
      )
    pieces.check_size(file, self._pieces.get_piece_size(), vocabulary)

  def token_string(self, token_id: int) -> str:
    """Returns a token as a text."""
    return pieces.token_string(self._pieces, token_id)

  def decode(self, token_ids: list[int]) -> str:
    """Returns the text that some tokens spell together."""
    return self._pieces.decode(token_ids) if token_ids else ""

  def encode(self, instruction: str) -> tuple[np.ndarray, np.ndarray]:
    """Returns a prompt's ids and roles, padded on the right."""
    ids, roles = pieces.encode_parts(
      self._pieces,
      (_BEFORE, Role.TEMPLATE),
      (instruction.lower(), Role.INSTRUCTION),
      (_AFTER, Role.TEMPLATE),
    )
    # Training saw a blank between the colon and the first action token.
    return pieces.pad(
      [self._pieces.bos_id(), *ids, self._blank],
      [Role.BOS, *roles, Role.NEWLINE],
    )

  def encode_neutral(self, text: str) -> tuple[np.ndarray, np.ndarray]:
    """Returns the ids and roles of a text that asks for no action."""
    ids, roles = pieces.encode_parts(
      self._pieces,
      ("In: ", Role.TEMPLATE),
      (text, Role.INSTRUCTION),
      ("\nOut:", Role.TEMPLATE),
    )
    return pieces.pad([self._pieces.bos_id(), *ids], [Role.BOS, *roles])

  def encode_plain(self, text: str) -> tuple[np.ndarray, np.ndarray]:
    """Returns the ids and roles of a text without the template."""
    ids = self._pieces.encode(text)
    return pieces.pad(
      [self._pieces.bos_id(), *ids], [Role.BOS, *[Role.INSTRUCTION] * len(ids)]
    )


def fit_tokenizer(sentences: Iterable[str], size: int) -> bytes:
  """Returns a small SentencePiece model with Llama 2's conventions."""
  template = [_BEFORE + _AFTER.partition("\n")[0], "a.Out:"] * 100
  return pieces.fit([*sentences, *template], size)
