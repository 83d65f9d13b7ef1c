"""The prompts of π0.5 and π0, with the role of every token."""

from collections.abc import Iterable
import logging
import pathlib
from typing import Any

import numpy as np

from vlatrace_jax import errors
from vlatrace_jax import tokens
from vlatrace_jax.models import pieces
from vlatrace_jax.models.checkpoints import gcs
from vlatrace_jax.models.pi05 import json_tokenizer
from vlatrace_jax.system import files

Role = tokens.Role

MOST_TOKENS = 200
PI0_MOST_TOKENS = 48

_SAVED_BY_LEROBOT = "tokenizer/tokenizer.json"
_PALIGEMMA_TOKENIZER = "gs://big_vision/paligemma_tokenizer.model"
_PALIGEMMA_SIZES = (257_152, 257_216)  # `transformers` pads the table.

_BIN_EDGES = np.linspace(-1, 1, 257)[:-1]


class Tokenizer:
  """PaliGemma's tokenizer, from a SentencePiece model or from JSON.

  Attributes:
    digest: A digest of its file.
  """

  def __init__(self, file: pathlib.Path, vocabulary: int):
    self._pieces: Any
    if file.suffix == ".json":
      self._pieces = json_tokenizer.Processor(file)
      self.digest = self._pieces.digest
    else:
      self._pieces, self.digest = pieces.read(file, "paligemma_tokenizer.model")
    self._vocabulary = vocabulary
    self._reported_as_cut: set[str] = set()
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
    self,
    instruction: str,
    state: np.ndarray | None = None,
    most_tokens: int = MOST_TOKENS,
  ) -> tuple[np.ndarray, np.ndarray]:
    """Returns a prompt's ids and roles, padded on the right.

    Args:
      instruction: The task's text.
      state: The normalized state, for the style that spells it out.
      most_tokens: A longer prompt is refused, as cutting would lose the state.
    """
    text = _tidy(instruction)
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
    if len(ids) > most_tokens:
      raise errors.UserError(
        f"The prompt for {instruction!r} has {len(ids)} tokens, and π0.5 reads "
        f"{most_tokens}. Shorten it."
      )
    return self._pad(instruction, ids, roles)

  def encode_for_pi0(
    self, instruction: str, *, most_tokens: int, tidies: bool
  ) -> tuple[np.ndarray, np.ndarray]:
    """Returns π0's prompt, which is cut at its end as it was in training.

    Args:
      instruction: The task's text.
      most_tokens: Where it is cut.
      tidies: Whether to treat the text as openpi does. lerobot leaves it as it
        is, and tokenizes it together with its newline.
    """
    if tidies:
      ids = self._pieces.encode(_tidy(instruction)) + self._pieces.encode("\n")
    else:
      ids = self._pieces.encode(instruction.removesuffix("\n") + "\n")
    roles = [Role.BOS, *[Role.INSTRUCTION] * (len(ids) - 1), Role.NEWLINE]
    ids = [self._pieces.bos_id(), *ids]
    if len(ids) > most_tokens and instruction not in self._reported_as_cut:
      self._reported_as_cut.add(instruction)
      logging.getLogger(__name__).warning(
        "The prompt for %r has %d tokens, and π0 reads only the first %d.",
        instruction,
        len(ids),
        most_tokens,
      )
    return self._pad(instruction, ids[:most_tokens], roles[:most_tokens])

  def _pad(
    self, instruction: str, ids: list[int], roles: list[Role]
  ) -> tuple[np.ndarray, np.ndarray]:
    if max(ids) >= self._vocabulary:
      raise errors.UserError(
        f"{instruction!r} holds the special token {self.token_string(max(ids))}"
        ", which the checkpoint has no embedding for. Reword it."
      )
    return pieces.pad(ids, roles)


def _tidy(instruction: str) -> str:
  return instruction.strip().replace("_", " ").replace("\n", " ")


def earlier_default(file: pathlib.Path, vocabulary: int) -> str | None:
  """Returns what the last release took for a checkpoint with this tokenizer."""
  is_changed = file.suffix == ".json" and vocabulary in _PALIGEMMA_SIZES
  return _PALIGEMMA_TOKENIZER if is_changed else None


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
  if folder and (folder / _SAVED_BY_LEROBOT).is_file():
    return folder / _SAVED_BY_LEROBOT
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
