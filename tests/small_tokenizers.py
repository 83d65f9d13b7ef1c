"""Tokenizers with the released ones' conventions, fitted to LIBERO's tasks."""

import tokenizers

from vlatrace_jax.envs.libero import catalog
from vlatrace_jax.models.openvla import prompt


def llama(folder, size=600):
  file = folder / "tokenizer.model"
  file.write_bytes(prompt.fit_tokenizer(catalog.all_instructions(), size))
  return file


def bart(folder, size=400):
  tokenizer = tokenizers.ByteLevelBPETokenizer()
  tokenizer.train_from_iterator(
    catalog.all_instructions(),
    vocab_size=size,
    special_tokens=["<s>", "<pad>", "</s>", "<unk>"],
    show_progress=False,
  )
  tokenizer.save(str(folder / "tokenizer.json"))
  return folder / "tokenizer.json"
