"""SmolVLA's prompt: the task and a newline, with no template and no BOS."""

import logging
import pathlib

import numpy as np

from vlatrace_jax import errors
from vlatrace_jax import tokens
from vlatrace_jax.models import pieces
from vlatrace_jax.models import tokenizer_files
from vlatrace_jax.models.checkpoints import tensors

Role = tokens.Role

FILE_NAME, SETTINGS_NAME = "tokenizer.json", "tokenizer_config.json"
AROUND_IMAGE, GLOBAL_IMAGE = "<fake_token_around_image>", "<global-img>"


class Tokenizer:
  """SmolVLM2's tokenizer.

  Attributes:
    file: Where it was read from.
    digest: A digest of that file.
  """

  def __init__(self, file: pathlib.Path, vocabulary: int):
    self.file = file
    self._fix = f"Pass SmolVLM2's {FILE_NAME} as {errors.option('tokenizer')}."
    self._tokenizer, self.digest = tokenizer_files.read(file, fix=self._fix)
    self._tokenizer.no_padding()
    self._tokenizer.no_truncation()
    if self._tokenizer.num_special_tokens_to_add(False):
      raise errors.UserError(
        f"{file} adds tokens to a text, and SmolVLM2's adds none. {self._fix}"
      )
    pieces.check_size(file, self._tokenizer.get_vocab_size(), vocabulary)
    self._keeps_end = _keeps_end(file.with_name(SETTINGS_NAME))
    self._already_cut: set[str] = set()

  def special_id(self, token: str) -> int:
    """Returns the id of a token such as `AROUND_IMAGE`."""
    token_id = self._tokenizer.token_to_id(token)
    if token_id is None:
      raise errors.UserError(f"{self.file} lacks {token}. {self._fix}")
    return token_id

  def token_string(self, token_id: int) -> str:
    """Returns a token as people can read it."""
    return self.decode([token_id]).strip(" ").replace("\n", "\\n") or "(blank)"

  def decode(self, token_ids: list[int]) -> str:
    """Returns the text that some tokens spell together."""
    return self._tokenizer.decode(token_ids, skip_special_tokens=False)

  def encode(
    self, instruction: str, slots: int
  ) -> tuple[np.ndarray, np.ndarray]:
    """Returns a prompt's ids and roles, cut as lerobot does it, or padded."""
    ids = self._ids(instruction)
    if len(ids) > slots:
      self._warn_of_cut(instruction, len(ids), slots)
      ids = ids[-slots:] if self._keeps_end else ids[:slots]
    padding = slots - len(ids)
    return (
      np.array([*ids, *[0] * padding], np.int32),
      np.array([*_roles(len(ids)), *[Role.PADDING] * padding], np.int32),
    )

  def encode_whole(self, text: str) -> tuple[np.ndarray, np.ndarray]:
    """Returns the ids and roles of a prompt of any length."""
    ids = self._ids(text)
    return pieces.pad(ids, _roles(len(ids)))

  def _ids(self, text: str) -> list[int]:
    return self._tokenizer.encode(text.removesuffix("\n") + "\n").ids

  def _warn_of_cut(self, instruction: str, length: int, slots: int) -> None:
    if instruction not in self._already_cut:
      self._already_cut.add(instruction)
      logging.getLogger(__name__).warning(
        "The prompt for %r has %d tokens. As in lerobot, the policy reads only "
        "the %s %d.",
        instruction,
        length,
        "last" if self._keeps_end else "first",
        slots,
      )


def _roles(length: int) -> list[Role]:
  return [*[Role.INSTRUCTION] * (length - 1), Role.NEWLINE]


def _keeps_end(settings_file: pathlib.Path) -> bool:
  """Returns whether a long prompt loses its start, as with SmolVLM2's own."""
  if not settings_file.exists():
    return True
  return tensors.read_json(settings_file).get("truncation_side") == "left"
