"""Reads a Hugging Face `tokenizer.json`."""

import hashlib
import pathlib

import tokenizers

from vlatrace_jax import errors


def read(file: pathlib.Path, fix: str) -> tuple[tokenizers.Tokenizer, str]:
  """Returns the tokenizer and its file's digest, or refuses it with a fix."""
  content = file.read_bytes()
  try:
    tokenizer = tokenizers.Tokenizer.from_buffer(content)
  except Exception:  # The library raises no narrower kind.
    raise errors.UserError(
      f"{file} is not a Hugging Face tokenizer. {fix}"
    ) from None
  return tokenizer, hashlib.sha256(content).hexdigest()
