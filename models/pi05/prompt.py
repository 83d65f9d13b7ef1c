"""openpi's two prompt styles, with the role of every token."""

import hashlib
import pathlib

import numpy as np
import sentencepiece

from vlatrace_jax import errors
from vlatrace_jax import tokens

Role = tokens.Role

MOST_TOKENS = 200

# Few lengths, so few programs; the shortest holds LIBERO's instructions.
_SHORTEST, _LENGTH_STEP = 32, 16
_BIN_EDGES = np.linspace(-1, 1, 257)[:-1]


class Tokenizer:
  """PaliGemma's SentencePiece model.

  Attributes:
    size: Its number of pieces.
    digest: A digest of its file.
  """

  def __init__(self, file: pathlib.Path):
    content = file.read_bytes()
    try:
      self._pieces = sentencepiece.SentencePieceProcessor()
      self._pieces.load_from_serialized_proto(content)
    except (RuntimeError, ValueError):
      raise errors.UserError(
        f"{file} is not a SentencePiece model. Pass paligemma_tokenizer.model "
        "as --tokenizer."
      ) from None
    if self._pieces.bos_id() < 0 or len(self._pieces.encode("\n")) != 1:
      raise errors.UserError(
        f"{file} has no start or newline token, so it is not PaliGemma's. Pass "
        "paligemma_tokenizer.model as --tokenizer."
      )
    self.size = self._pieces.get_piece_size()
    self.digest = hashlib.sha256(content).hexdigest()

  def encode(
    self, instruction: str, state: np.ndarray | None = None
  ) -> tuple[np.ndarray, np.ndarray]:
    """Returns a prompt's ids and roles, padded on the right.

    Args:
      instruction: The task's text.
      state: The normalized state, for the style that spells it out.
    """
    text = instruction.strip().replace("_", " ").replace("\n", " ")
    if state is None:
      ids = self._pieces.encode(text) + self._pieces.encode("\n")
      roles = [Role.INSTRUCTION] * len(ids)
    else:
      # A value below -1 falls in bin -1, as it does in training.
      bins = " ".join(map(str, np.digitize(state, _BIN_EDGES) - 1))
      ids, roles = self._encode_parts(
        ("Task: ", Role.TEMPLATE),
        (text, Role.INSTRUCTION),
        (", State: ", Role.TEMPLATE),
        (bins, Role.PROPRIO),
        (";\nAction: ", Role.TEMPLATE),
      )
    ids = [self._pieces.bos_id(), *ids]
    roles = [Role.BOS, *roles[:-1], Role.NEWLINE]
    if len(ids) > MOST_TOKENS:
      raise errors.UserError(
        f"The prompt for {instruction!r} has {len(ids)} tokens, and π0.5 reads "
        f"{MOST_TOKENS}. Shorten it."
      )
    length = max(_SHORTEST, -(-len(ids) // _LENGTH_STEP) * _LENGTH_STEP)
    padding = length - len(ids)
    return (
      np.array(ids + [0] * padding, np.int32),
      np.array(roles + [Role.PADDING] * padding, np.int32),
    )

  def _encode_parts(
    self, *parts: tuple[str, Role]
  ) -> tuple[list[int], list[Role]]:
    """Tokenizes parts as one text. A token across two is not template."""
    by_character = [role for text, role in parts for _ in text]
    encoded = self._pieces.encode(
      "".join(text for text, _ in parts), return_type="offset_mapping"
    )
    roles = []
    for begin, end in encoded["offsets"]:
      # A character's leading bytes have empty spans.
      covered = set(by_character[begin : max(end, begin + 1)]) - {Role.TEMPLATE}
      roles.append(min(covered, default=Role.TEMPLATE))
    return encoded["ids"], roles
