"""X-VLA's prompt: the bare instruction in BART's tokens, at a fixed length."""

import pathlib

import numpy as np

from vlatrace_jax import errors
from vlatrace_jax import tokens
from vlatrace_jax.models import pieces
from vlatrace_jax.models import tokenizer_files

Role = tokens.Role

FILE_NAME = "tokenizer.json"


class Tokenizer:
  """BART's tokenizer.

  Attributes:
    digest: A digest of its file.
  """

  def __init__(self, file: pathlib.Path, vocabulary: int, length: int):
    self._tokenizer, self.digest = tokenizer_files.read(
      file, fix=f"Pass BART's {FILE_NAME} as {errors.option('tokenizer')}."
    )
    self._special = list(
      map(self._tokenizer.token_to_id, ("<s>", "</s>", "<pad>"))
    )
    if None in self._special:
      raise errors.UserError(
        f"{file} lacks <s>, </s> or <pad>, so it is not BART's. Pass BART's "
        f"{FILE_NAME} as {errors.option('tokenizer')}."
      )
    self._tokenizer.no_padding()
    self._tokenizer.no_truncation()
    pieces.check_size(file, self._tokenizer.get_vocab_size(), vocabulary)
    self._length = length

  def token_string(self, token_id: int) -> str:
    """Returns a token as a text."""
    return self._tokenizer.decode([token_id], skip_special_tokens=False).strip()

  def decode(self, token_ids: list[int]) -> str:
    """Returns the text that some tokens spell together."""
    return self._tokenizer.decode(token_ids, skip_special_tokens=False)

  def encode(self, instruction: str) -> tuple[np.ndarray, np.ndarray]:
    """Returns a prompt's ids and roles. The model attends to its padding."""
    ids = self._tokenizer.encode(instruction, add_special_tokens=False).ids
    start, end, pad = self._special
    spare = self._length - len(ids) - 2
    if spare < 0:
      raise errors.UserError(
        f"The prompt for {instruction!r} has {len(ids) + 2} tokens, and this "
        f"checkpoint reads {self._length}. Shorten it."
      )
    roles = [Role.BOS, *[Role.INSTRUCTION] * len(ids), Role.NEWLINE]
    return (
      np.array([start, *ids, end, *[pad] * spare], np.int32),
      np.array(roles + [Role.PADDING] * spare, np.int32),
    )
