"""The shared ViT and the C0 readers against outputs of `transformers`."""

import dataclasses
import pathlib

from flax import nnx
import jax
import numpy as np
import pytest

from tests import small_tokenizers
from vlatrace_jax import errors
from vlatrace_jax import knockout
from vlatrace_jax import models
from vlatrace_jax import policy as policy_lib
from vlatrace_jax import tokens
from vlatrace_jax.models import vit
from vlatrace_jax.models.checkpoints import layout as layout_lib
from vlatrace_jax.models.checkpoints import tensors
from vlatrace_jax.models.checkpoints import torch_names
from vlatrace_jax.models.openvla import prismatic_loading
from vlatrace_jax.system import hub

FIXTURES = pathlib.Path(__file__).parent / "fixtures/transformers"
OUTPUTS = np.load(FIXTURES / "outputs.npz")


def final_states(policy, image):
  roles = np.full(len(OUTPUTS["ids"]), tokens.Role.INSTRUCTION)
  inputs = policy_lib.Inputs(image[None], OUTPUTS["ids"], roles)
  return jax.jit(policy.encode, static_argnames="taps")(
    *(policy.weights, inputs, knockout.none(policy.description.stack)),
    taps=policy_lib.Taps(hidden=True),
  )[1]["final"]


def test_paligemma(checkpoint):
  tokenizer = checkpoint / "tokenizer.model"
  policy = models.load(FIXTURES / "paligemma", tokenizer=tokenizer)
  assert not policy.description.acts
  ours = final_states(policy, (OUTPUTS["pixels_16"] + 1) * 127.5)
  np.testing.assert_allclose(ours, OUTPUTS["paligemma"], rtol=0, atol=1e-4)


def test_florence(tmp_path):
  tokenizer = small_tokenizers.bart(tmp_path)
  policy = models.load(FIXTURES / "florence2", tokenizer=tokenizer)
  assert not policy.description.acts
  ours = final_states(policy, OUTPUTS["pixels_32"])
  np.testing.assert_allclose(ours, OUTPUTS["florence2"], rtol=0, atol=1e-4)


def test_positions_are_resampled_as_by_torch():
  ours = prismatic_loading.resample_positions(
    OUTPUTS["pixels_40"].reshape(1, -1, 3), 16
  )
  np.testing.assert_allclose(
    ours.reshape(16, 16, 3), OUTPUTS["resampled"], atol=1e-5
  )


def pretrained(name):
  try:
    return tensors.in_shards(hub.download(name, tensors.SINGLE))
  except errors.UserError as error:
    pytest.skip(str(error))


def layout_of(config):
  return layout_lib.Layout(
    nnx.eval_shape(lambda: nnx.Dict(tower=vit.Vit(config, rngs=nnx.Rngs(0))))
  )


def features(layout, stored):
  """Returns them for the picture that `record.py` draws."""
  assert not layout.unfilled()
  rng = np.random.RandomState(0)
  coarse = rng.uniform(-1, 1, (28, 28, 3)).repeat(8, 0).repeat(8, 1)
  pixels = np.float32(0.8 * coarse + rng.uniform(-0.2, 0.2, coarse.shape))
  network, _ = layout.read(stored, "float32")
  return jax.jit(lambda it: it["tower"](pixels))(network)


@pytest.mark.slow
def test_pretrained_siglip():
  stored = pretrained("google/siglip-base-patch16-224")
  config = torch_names.siglip_config(stored, "vision_model", heads=12)
  layout = layout_of(config)
  torch_names.siglip(layout, "tower", "vision_model", config)
  ours = features(layout, stored)[::39]
  np.testing.assert_allclose(ours, OUTPUTS["siglip"], rtol=0, atol=1e-3)


@pytest.mark.slow
def test_pretrained_dinov2():
  stored = pretrained("facebook/dinov2-small")
  config = vit.Config(12, 384, 6, 1536, 14, 16, "exact_gelu")
  layout = layout_of(
    dataclasses.replace(config, extra_tokens=1, layer_scale=True)
  )
  layout.convolution("tower/patches", "embeddings.patch_embeddings.projection")
  layout.norm("tower/norm", "layernorm")
  parts = {"attention_norm": "norm1", "mlp_norm": "norm2", "up": "mlp.fc1"}
  parts |= {it: f"attention.attention.{it}" for it in ("query", "key", "value")}
  parts |= {"out": "attention.output.dense", "down": "mlp.fc2"}
  for layer in range(config.depth):
    name = f"encoder.layer.{layer}"
    torch_names.block(layout, "tower/blocks", name, layer, parts)
    for branch in range(2):
      gain = f"{name}.layer_scale{branch + 1}.lambda1"
      layout.add("tower/blocks/gain", gain, index=(layer, branch))
  # This model's class token has a position, and its table is for 518 pixels.
  table = "embeddings.position_embeddings"
  first = stored[table].read()[0, :1]
  layout.add(
    "tower/extra_tokens", "embeddings.cls_token", convert=first.__add__
  )
  layout.add(
    "tower/positions", table, convert=lambda it: bicubic(it[0, 1:], 37, 16)
  )
  ours = features(layout, stored)[::51]
  np.testing.assert_allclose(ours, OUTPUTS["dinov2"], rtol=0, atol=1e-3)


def bicubic(table, old, new):
  """Resamples as PyTorch does without antialiasing: Keys' kernel at -0.75."""
  places = (np.arange(new) + 0.5) * old / new - 0.5
  taps = np.floor(places)[:, None] + np.arange(-1, 3)
  x = np.abs(places[:, None] - taps)
  weights = np.where(
    x < 1, (1.25 * x - 2.25) * x**2 + 1, -0.75 * (((x - 5) * x + 8) * x - 4)
  )
  matrix = np.einsum(
    "nt,nto->no", weights, np.eye(old)[taps.astype(int).clip(0, old - 1)]
  )
  return np.einsum(
    "ay,bx,yxw->abw", matrix, matrix, table.reshape(old, old, -1), optimize=True
  )
