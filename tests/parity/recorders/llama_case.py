"""What the recorders of OpenVLA and OFT share."""

import json
import pathlib
from unittest import mock

import cases
import numpy as np
from prismatic.extern.hf import modeling_prismatic
from prismatic.extern.hf import processing_prismatic
import tensorflow as tf
import torch
import transformers
import watching

BLANK = 29871  # The original appends this token to the prompt.


def parse(description):
  flags = cases.parser(description)
  flags.add_argument("--unnorm_key", required=True)
  return flags


def load(flags):
  """Returns the model in float32 on the CPU, with its own statistics."""
  model = modeling_prismatic.OpenVLAForActionPrediction.from_pretrained(
    flags.checkpoint, torch_dtype=torch.float32, attn_implementation="sdpa"
  )
  statistics = pathlib.Path(flags.checkpoint, "dataset_statistics.json")
  if statistics.exists():
    model.norm_stats = json.loads(statistics.read_text())
  return model.eval()


class Processor:
  """The original's, but it notes what it is given and stays in float32."""

  def __init__(self, flags):
    self.tokenizer = transformers.AutoTokenizer.from_pretrained(
      flags.checkpoint, trust_remote_code=True
    )
    pictures = processing_prismatic.PrismaticImageProcessor.from_pretrained(
      flags.checkpoint
    )
    self._own = processing_prismatic.PrismaticProcessor(
      pictures, self.tokenizer
    )
    self.images = []

  def __call__(self, prompt, image):
    self.prompt = prompt
    self.images.append(np.asarray(image))
    return mock.Mock(to=lambda *_, **__: self._own(prompt, image))

  def text(self, instruction):
    """Returns the prompt's ids, and where the instruction is among them."""
    before, found, _ = self.prompt.rpartition(f" {instruction.lower()}")
    start, end, ids = (
      self.tokenizer(it).input_ids
      for it in (before, before + found, self.prompt)
    )
    return np.array([*ids, BLANK]), np.arange(len(start), len(end))


def picture_stages(resize, image):
  """Returns the stages of the original's `resize` of one picture."""
  with mock.patch.object(tf.image, "resize", wraps=tf.image.resize) as inner:
    resized = resize(image)
  return {
    "image0_after_jpeg": inner.call_args.args[0].numpy(),
    "image0_after_resize": resized,
  }


def watch(model, act, blocked):
  """Runs `act`, and joins the language model's passes into one sequence."""
  llama = model.language_model.model
  norms = [layer.input_layernorm for layer in llama.layers] + [llama.norm]
  with (
    torch.no_grad(),
    watching.calls(*norms) as states,
    watching.calls(model.vision_backbone) as vision,
    watching.attention(llama.layers, blocked) as seen,
  ):
    results = act()
  rows, depth = len(norms), len(llama.layers)
  size = seen[-1][0].shape[1]

  def joined(layer, part):
    passes = [it[part] for it in seen[layer::depth]]
    return np.concatenate(
      [np.pad(it, [(0, 0), (0, size - it.shape[1])]) for it in passes]
    )

  return results, {
    "hidden": np.stack(
      [np.concatenate([it[0] for it in states[i::rows]]) for i in range(rows)]
    ),
    "final": np.concatenate([it[1] for it in states[depth::rows]]),
    "attention": np.stack([joined(layer, 0) for layer in range(depth)]),
    "allowed": joined(0, 1),
    "vision": vision[0][1],
  }


def record(flags, model, processor, act, *, proprio):
  """Returns the fields of a case. `act` returns those about actions."""
  results, seen = watch(model, act, None)
  ids, instruction = processor.text(flags.prompt)
  depth, size = seen["attention"].shape[:2]
  image = 1 + np.arange(len(seen["vision"]))
  inserted = len(image) + proprio
  text = inserted + np.arange(1, len(ids))
  action = np.arange(text[-1] + 1, size)
  readout = text[-1] + np.arange(results["actions"].size)
  probe = cases.probes(image, text)
  fields = {
    "prompt": flags.prompt,
    "unnorm_key": flags.unnorm_key,
    "images": np.stack(processor.images),
    "token_ids": ids,
    "idx_image": image,
    "idx_text": text,
    "idx_instruction": inserted + instruction,
    "idx_action": action,
    "idx_readout": readout,
    "idx_probe": probe,
    "base_mask": seen["allowed"],
    "vision_features_sub": seen["vision"][::16],
    "hidden_probe": seen["hidden"][:, probe],
    "final_probe": seen["final"][probe],
    "final_readout": seen["final"][readout],
    "attn_action": seen["attention"][:, readout],
    **cases.means(seen["hidden"], image, text),
    **results,
  }
  for name, pair in {
    "slots_no_image_all": (action, image),
    "gen_no_instruction_all": ([text[-1], *action], inserted + instruction),
    "prefill_no_image_all": (text, image),
  }.items():
    blocked = cases.edges(size, pair)
    results, seen = watch(model, act, blocked)
    results |= cases.means(seen["hidden"], image, text)
    fields |= cases.knocked_out(name, depth, blocked, results)
  return fields
