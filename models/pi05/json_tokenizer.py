"""PaliGemma's tokenizer as lerobot saves it, in Hugging Face's JSON."""

import pathlib
from typing import Any

from vlatrace_jax import errors
from vlatrace_jax.models import tokenizer_files


class Processor:
  """Has those methods of `pieces.Processor` that the prompt uses.

  Attributes:
    digest: A digest of its file.
  """

  def __init__(self, file: pathlib.Path):
    self._tokenizer, self.digest = tokenizer_files.read(
      file, fix=f"Pass PaliGemma's as {errors.option('tokenizer')}."
    )
    self._tokenizer.no_padding()
    self._tokenizer.no_truncation()

  def bos_id(self) -> int:
    """Returns the one token that it adds to a text, or else -1."""
    added = self._tokenizer.encode("").ids
    return added[0] if len(added) == 1 else -1

  def get_piece_size(self) -> int:
    """Returns its size without `<image>`, for which π0.5 has no embedding."""
    return self._tokenizer.get_vocab_size(with_added_tokens=False)

  def id_to_piece(self, token_id: int) -> str:
    """Returns a token as its file spells it."""
    return self._tokenizer.id_to_token(token_id) or ""

  def encode(self, text: str, return_type: str | None = None) -> Any:
    """Returns the ids, and for `offset_mapping` each one's span too."""
    encoded = self._tokenizer.encode(text, add_special_tokens=False)
    if return_type is None:
      return encoded.ids
    return {"ids": encoded.ids, "offsets": encoded.offsets}
