"""Tokenizers with the released ones' conventions, fitted to LIBERO's tasks."""

import itertools

from vlatrace_jax.envs.libero import catalog
from vlatrace_jax.models.openvla import prompt
from vlatrace_jax.models.xvla import synthetic

# With made-up words too, so that there are enough pieces for any size.
_SENTENCES = [
  *catalog.all_instructions(),
  *map("".join, itertools.product("bdgkz", "aeiou", "bdgkz", "aeiou")),
]


def llama(folder, size=500):
  file = folder / "tokenizer.model"
  file.write_bytes(prompt.fit_tokenizer(_SENTENCES, size))
  return file


def bart(folder, size=400):
  file = folder / "tokenizer.json"
  file.write_text(synthetic.fit_tokenizer(_SENTENCES * 2, size))
  return file
