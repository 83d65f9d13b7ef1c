"""openpi's two prompt styles, with the role of every token."""

from collections.abc import Iterable
import pathlib

import numpy as np

from vlatrace_jax import errors
from vlatrace_jax import tokens
from vlatrace_jax.models import pieces

Role = tokens.Role

MOST_TOKENS = 200

_BIN_EDGES = np.linspace(-1, 1, 257)[:-1]


class Tokenizer:
  """PaliGemma's SentencePiece model.

  Attributes:
    size: Its number of pieces.
    digest: A digest of its file.
  """

  def __init__(self, file: pathlib.Path):
    self._pieces, self.digest = pieces.read(file, "paligemma_tokenizer.model")
    if self._pieces.bos_id() < 0 or len(self._pieces.encode("\n")) != 1:
      raise errors.UserError(
        f"{file} has no start or newline token, so it is not PaliGemma's. Pass "
        "paligemma_tokenizer.model as --tokenizer."
      )
    self.size = self._pieces.get_piece_size()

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
      ids, roles = pieces.encode_parts(
        self._pieces,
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
    return pieces.pad(ids, roles)


def fit_tokenizer(sentences: Iterable[str], size: int) -> bytes:
  """Returns a small SentencePiece model with PaliGemma's conventions."""
  return pieces.fit(
    [*sentences, "Task: State: 0123456789 -;, Action:"],
    size,
    user_defined_symbols=["\n"],
    add_dummy_prefix=False,
    pad_id=0,
    eos_id=1,
    bos_id=2,
    unk_id=3,
  )
