"""openpi's two prompt styles, with the role of every token."""

from collections.abc import Iterable
import logging
import pathlib

import numpy as np

from vlatrace_jax import errors
from vlatrace_jax import tokens
from vlatrace_jax.models import pieces
from vlatrace_jax.models.checkpoints import gcs
from vlatrace_jax.system import files

Role = tokens.Role

MOST_TOKENS = 200

_PALIGEMMA_TOKENIZER = "gs://big_vision/paligemma_tokenizer.model"
_PALIGEMMA_SIZES = (257_152, 257_216)  # `transformers` pads the table.

_BIN_EDGES = np.linspace(-1, 1, 257)[:-1]


class Tokenizer:
  """PaliGemma's SentencePiece model.

  Attributes:
    digest: A digest of its file.
  """

  def __init__(self, file: pathlib.Path, vocabulary: int):
    self._pieces, self.digest = pieces.read(file, "paligemma_tokenizer.model")
    if self._pieces.bos_id() < 0 or len(self._pieces.encode("\n")) != 1:
      raise errors.UserError(
        f"{file} has no start or newline token, so it is not PaliGemma's. Pass "
        f"paligemma_tokenizer.model as {errors.option('tokenizer')}."
      )
    size = self._pieces.get_piece_size()
    pieces.check_size(file, size, vocabulary)
    if vocabulary - size >= 128:  # Tables are often padded to a round size.
      logging.getLogger(__name__).warning(
        "The tokenizer %s has %d pieces and the checkpoint %d. Unless it was "
        "trained with this one, it cannot read its prompts.",
        file,
        size,
        vocabulary,
      )

  def token_string(self, token_id: int) -> str:
    """Returns a token as a text."""
    return pieces.token_string(self._pieces, token_id)

  def decode(self, token_ids: list[int]) -> str:
    """Returns the text that some tokens spell together."""
    return self._pieces.decode(token_ids) if token_ids else ""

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


def find(
  given: files.PathLike | None, folder: pathlib.Path | None, vocabulary: int
) -> pathlib.Path:
  """Returns the given tokenizer, else a folder's own, else PaliGemma's."""
  if given is not None:
    return gcs.local_file("tokenizer", given)
  own = [
    file
    for place in ("", "assets/**/", "tokenizer/")
    for file in (folder.glob(f"{place}*tokenizer.model") if folder else ())
  ]
  if len(own) == 1:
    return own[0]
  if own:
    raise errors.UserError(
      f"The checkpoint has several tokenizers: {', '.join(map(str, own))}. "
      f"Choose one with {errors.option('tokenizer')}."
    )
  if vocabulary not in _PALIGEMMA_SIZES:
    raise errors.UserError(
      f"The checkpoint has a vocabulary of {vocabulary}, which is not "
      "PaliGemma's. Pass its SentencePiece model as "
      f"{errors.option('tokenizer')}."
    )
  try:
    return gcs.local_file("tokenizer", _PALIGEMMA_TOKENIZER)
  except errors.UserError as error:
    raise errors.UserError(
      f"PaliGemma's tokenizer is needed. {error} A copy is passed as "
      f"{errors.option('tokenizer')}."
    ) from None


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
