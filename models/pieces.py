"""SentencePiece models: reading and fitting them, and their tokens' roles."""

from collections.abc import Iterable, Sequence
import hashlib
import io
import pathlib
from typing import Any

import numpy as np
import sentencepiece

from vlatrace_jax import errors
from vlatrace_jax import tokens

Role = tokens.Role
Processor = sentencepiece.SentencePieceProcessor

# Few lengths, so few programs; the shortest holds LIBERO's instructions.
_SHORTEST, _LENGTH_STEP = 32, 16


def read(file: pathlib.Path, usual_name: str) -> tuple[Processor, str]:
  """Returns a tokenizer and a digest of its file."""
  content = file.read_bytes()
  try:
    processor = Processor()
    processor.load_from_serialized_proto(content)
  except (RuntimeError, ValueError):
    raise errors.UserError(
      f"{file} is not a SentencePiece model. Pass {usual_name} as "
      f"{errors.option('tokenizer')}."
    ) from None
  return processor, hashlib.sha256(content).hexdigest()


def fit(sentences: Iterable[str], size: int, **options: Any) -> bytes:
  """Returns a model of at most `size` pieces, which can spell any text."""
  model = io.BytesIO()
  sentencepiece.SentencePieceTrainer.train(
    sentence_iterator=iter(sentences),
    model_writer=model,
    model_type="bpe",
    vocab_size=size,
    hard_vocab_limit=False,
    byte_fallback=True,
    character_coverage=1.0,
    normalization_rule_name="identity",
    remove_extra_whitespaces=False,
    minloglevel=2,
    **options,
  )
  return model.getvalue()


def encode_parts(
  processor: Processor, *parts: tuple[str, Role]
) -> tuple[list[int], list[Role]]:
  """Tokenizes parts as one text. A token across two is not template."""
  by_character = [role for text, role in parts for _ in text]
  encoded = processor.encode(
    "".join(text for text, _ in parts), return_type="offset_mapping"
  )
  roles = []
  for begin, end in encoded["offsets"]:
    # A character's leading bytes have empty spans.
    covered = set(by_character[begin : max(end, begin + 1)]) - {Role.TEMPLATE}
    roles.append(min(covered, default=Role.TEMPLATE))
  return encoded["ids"], roles


def token_string(processor: Processor, token_id: int) -> str:
  """Returns a piece as people can read it."""
  piece = processor.id_to_piece(token_id).replace("▁", " ").strip(" ")
  return {"\n": "\\n", "<0x0A>": "\\n", "": "(blank)"}.get(piece, piece)


def pad(
  ids: Sequence[int], roles: Sequence[Role]
) -> tuple[np.ndarray, np.ndarray]:
  """Pads a prompt on the right, to one of a few lengths."""
  length = max(_SHORTEST, -(-len(ids) // _LENGTH_STEP) * _LENGTH_STEP)
  padding = length - len(ids)
  return (
    np.array([*ids, *[0] * padding], np.int32),
    np.array([*roles, *[Role.PADDING] * padding], np.int32),
  )


def check_size(file: pathlib.Path, size: int, vocabulary: int) -> None:
  """Refuses a tokenizer whose ids could lie outside the embedding."""
  if size > vocabulary:
    raise errors.UserError(
      f"The tokenizer {file} has {size} pieces and the checkpoint "
      f"{vocabulary}. Pass the right one as {errors.option('tokenizer')}."
    )
