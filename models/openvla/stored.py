"""Maps the tensors of OpenVLA, OFT and Prismatic onto our networks."""

from collections.abc import Mapping
from typing import Any

from flax import nnx

from vlatrace_jax import errors
from vlatrace_jax.models import decoder
from vlatrace_jax.models.checkpoints import layout as layout_lib
from vlatrace_jax.models.checkpoints import tensors
from vlatrace_jax.models.checkpoints import torch_names
from vlatrace_jax.models.openvla import backbone
from vlatrace_jax.models.openvla import film
from vlatrace_jax.models.openvla import network
from vlatrace_jax.models.openvla import oft

DINO = "vision_backbone.featurizer"
SIGLIP = "vision_backbone.fused_featurizer"
_LLAMA = "language_model.model"
_TOWER_HEADS = 16  # Stored nowhere.
# Tensor names of Prismatic and of OFT's side files become Hugging Face's.
_SPELLINGS = (
  (r"^model\.", ""),
  (r"\.module\.", "."),
  (r"^llm_backbone\.llm\.", "language_model."),
  (r"\.dino_featurizer\.", ".featurizer."),
  (r"\.siglip_featurizer\.", ".fused_featurizer."),
  (r"^projector\.projector\.0", "projector.fc1"),
  (r"^projector\.projector\.2", "projector.fc2"),
  (r"^projector\.projector\.4", "projector.fc3"),
  (r"\.scale_factor$", ".gamma"),
)


def canonical(stored: tensors.Tensors) -> tensors.Tensors:
  """Gives tensors the names that the functions below take."""
  return tensors.renamed(stored, _SPELLINGS)


def backbone_config(
  stored: tensors.Tensors, text_config: Mapping[str, Any]
) -> backbone.Config:
  """Returns sizes: from shapes, else from a config that omits its defaults."""
  if (
    text_config.get("rope_scaling") or text_config.get("rope_theta", 1e4) != 1e4
  ):
    raise errors.UserError(
      "The checkpoint's text_config changes RoPE, so it is not Llama 2."
    )
  vocabulary, width = tensors.shape_of(
    stored, f"{_LLAMA}.embed_tokens.weight", 2
  )
  first = f"{_LLAMA}.layers.0"
  heads = errors.check_count(
    "num_attention_heads",
    text_config.get("num_attention_heads", 32),
    most=width,
  )
  keys, _ = tensors.shape_of(stored, f"{first}.self_attn.k_proj.weight", 2)
  language = decoder.Config(
    depth=text_config.get("num_hidden_layers", 32),
    width=width,
    heads=heads,
    key_heads=max(1, keys * heads // width),
    head_width=width // heads,
    mlp_width=tensors.shape_of(stored, f"{first}.mlp.up_proj.weight", 2)[0],
    activation="silu",
    epsilon=text_config.get("rms_norm_eps", 1e-6),
  )
  dino, siglip = (
    torch_names.timm_vit_config(stored, name, _TOWER_HEADS)
    for name in (DINO, SIGLIP)
  )
  return backbone.Config(dino, siglip, language, vocabulary)


def oft_config(
  stored: tensors.Tensors, vlm: backbone.Config, horizon: int
) -> oft.Config:
  """Returns OFT's sizes, given its horizon, which no file stores."""
  state, state_width = "proprio_projector.fc1.weight", 0
  if state in stored:
    state_width = tensors.shape_of(stored, state, 2)[1]
  actions, _ = tensors.shape_of(stored, "action_head.model.fc2.weight", 2)
  has_film = f"{DINO}.blocks.0.scale.weight" in stored
  return oft.Config(vlm, horizon, actions, state_width, has_film)


def layout_of(config: network.Config | oft.Config) -> layout_lib.Layout:
  """Returns the tensors that a checkpoint of these sizes holds."""
  kind: Any = oft.Network if isinstance(config, oft.Config) else network.Network
  layout = layout_lib.Layout(
    nnx.eval_shape(lambda: kind(config, rngs=nnx.Rngs(0)))
  )
  vlm = config.backbone
  torch_names.timm_vit(layout, "backbone/dino", DINO, vlm.dino)
  torch_names.timm_vit(layout, "backbone/siglip", SIGLIP, vlm.siglip)
  for number, part in enumerate(("in", "middle", "out"), start=1):
    layout.dense(f"backbone/projector_{part}", f"projector.fc{number}")
  layout.add("backbone/embedding", f"{_LLAMA}.embed_tokens.weight")
  torch_names.decoder_stack(
    layout, "backbone/language", _LLAMA, vlm.language, "llama"
  )
  if isinstance(config, network.Config):
    layout.add("head", "language_model.lm_head.weight")
    return layout

  layout.unused.append(r"language_model\.lm_head\.weight")
  if config.has_film:
    film.add_to_layout(layout, "dino_film", DINO, vlm.dino.depth)
    film.add_to_layout(layout, "siglip_film", SIGLIP, vlm.siglip.depth)
  if config.state_width:
    layout.dense("state_in", "proprio_projector.fc1")
    layout.dense("state_out", "proprio_projector.fc2")
  head = "action_head.model"
  for number, ours in enumerate(("head_in", "action_out"), start=1):
    layout.norm(f"{ours}/norm", f"{head}.layer_norm{number}")
    layout.dense(f"{ours}/dense", f"{head}.fc{number}")
  for block in range(layout.shape("head_blocks/norm/bias")[0]):
    theirs = f"{head}.mlp_resnet_blocks.{block}.ffn"
    layout.norm("head_blocks/norm", f"{theirs}.0", block)
    layout.dense("head_blocks/dense", f"{theirs}.1", block)
  return layout
