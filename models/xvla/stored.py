"""Maps the tensors of X-VLA and Florence-2, in either layout, onto ours."""

from collections.abc import Mapping
import operator
from typing import Any

from flax import nnx
import numpy as np

from vlatrace_jax import errors
from vlatrace_jax.models import vit
from vlatrace_jax.models.checkpoints import layout as layout_lib
from vlatrace_jax.models.checkpoints import tensors
from vlatrace_jax.models.checkpoints import torch_names
from vlatrace_jax.models.xvla import davit
from vlatrace_jax.models.xvla import florence
from vlatrace_jax.models.xvla import network

# Microsoft's names become those of `transformers`, without their prefixes.
_SPELLINGS = (
  (r"^(model\.)?(vlm\.)?(multi_modal_projector\.)?", ""),
  (r"^language_model\.(model\.)?", ""),
  (r"^image_pos_embed\.", "image_position_embed."),
  (r"(convs\.\d+)\.proj\.", r"\1.conv."),
  (r"\.(window|channel)_attn\.norm\.", ".norm1."),
  (r"\.ffn\.norm\.", ".norm2."),
  (r"\.fn\.(dw\.|net\.)?", "."),
)
_EMBEDDING, _TIED = "encoder.embed_tokens.weight", "shared.weight"
_TEMPORAL = "visual_temporal_embed.pos_idx_to_embed"
_BART_BLOCK = torch_names.SIGLIP_BLOCK | {
  "attention_norm": "self_attn_layer_norm",
  "mlp_norm": "final_layer_norm",
  "up": "fc1",
  "down": "fc2",
}
# Florence-2's own defaults, for what a config leaves out.
_VISION: dict[str, Any] = {
  "patch_size": [7, 3, 3, 3],
  "patch_stride": [4, 2, 2, 2],
  "patch_padding": [3, 1, 1, 1],
  "patch_prenorm": [False, True, True, True],
  "num_heads": [8, 16, 32, 64],
  "num_groups": [8, 16, 32, 64],
  "window_size": 12,
}
_POOLS = ["spatial_avg_pool", "temporal_avg_pool"]


def canonical(stored: tensors.Tensors) -> tensors.Tensors:
  """Gives tensors the names that the functions below take."""
  stored = tensors.renamed(stored, _SPELLINGS)
  if _EMBEDDING not in stored and _TIED in stored:
    stored[_EMBEDDING] = stored.pop(_TIED)
  if old := stored.pop("image_projection", None):
    stored["image_projection.weight"] = tensors.Tensor(
      old.name, old.shape[::-1], lambda: old.read().T
    )
  return stored


def florence_config(
  stored: tensors.Tensors, settings: Mapping[str, Any]
) -> florence.Config:
  """Returns sizes: from shapes, else from Florence-2's config."""
  vision = _VISION | (settings.get("vision_config") or {})
  text = settings.get("text_config") or {}
  if (
    vision.get("image_feature_source", _POOLS) != _POOLS
    or text.get("scale_embedding")
    or text.get("activation_function", "gelu") != "gelu"
  ):
    raise errors.UserError(
      "The checkpoint changes Florence-2's image_feature_source, "
      "scale_embedding or activation_function, which cannot be run."
    )
  stages = tuple(
    davit.Config(
      width=tensors.shape_of(stored, f"vision_tower.convs.{i}.conv.bias", 1)[0],
      depth=tensors.count_layers(stored, f"vision_tower.blocks.{i}."),
      heads=vision["num_heads"][i],
      groups=vision["num_groups"][i],
      window=vision["window_size"],
      patch=patch,
      stride=vision["patch_stride"][i],
      padding=vision["patch_padding"][i],
      norm_first=vision["patch_prenorm"][i],
    )
    for i, patch in enumerate(vision["patch_size"])
  )
  vocabulary, width = tensors.shape_of(stored, _EMBEDDING, 2)
  encoder = vit.BlocksConfig(
    depth=text.get("encoder_layers", 12),
    width=width,
    heads=text.get("encoder_attention_heads", 16),
    mlp_width=tensors.shape_of(stored, "encoder.layers.0.fc1.weight", 2)[0],
    activation="exact_gelu",
    epsilon=davit.EPSILON,
    norm_first=False,
  )
  tables = ("encoder.embed_positions", "image_position_embed.row_embeddings")
  positions, rows = (
    tensors.shape_of(stored, f"{name}.weight", 2)[0] for name in tables
  )
  frames, _ = tensors.shape_of(stored, _TEMPORAL, 2)
  return florence.Config(
    stages=stages,
    encoder=encoder,
    vocabulary=vocabulary,
    positions=positions,
    grid_rows=rows,
    frames=frames,
  )


def xvla_config(
  stored: tensors.Tensors, settings: Mapping[str, Any], views: int
) -> network.Config:
  """Returns X-VLA's sizes, given lerobot's config."""
  _, positions, width = tensors.shape_of(stored, "transformer.pos_emb", 3)
  mlp, _ = tensors.shape_of(stored, "transformer.blocks.0.mlp.fc1.weight", 2)
  return network.Config(
    florence=florence_config(stored, settings["florence_config"]),
    actor=vit.BlocksConfig(
      depth=settings["depth"],
      width=width,
      heads=settings["num_heads"],
      mlp_width=mlp,
      epsilon=davit.EPSILON,
    ),
    positions=positions,
    soft_prompts=settings["len_soft_prompts"],
    time_width=settings["dim_time"],
    state_width=settings["max_state_dim"] if settings["use_proprio"] else 0,
    views=views,
    steps=settings["num_denoising_steps"],
    has_grippers=settings.get("action_mode") != "auto",
  )


def florence_layout(config: florence.Config) -> layout_lib.Layout:
  """Returns the tensors of Florence-2, whose decoder is never run."""
  layout = layout_lib.Layout(
    nnx.eval_shape(lambda: florence.Florence(config, rngs=nnx.Rngs(0)))
  )
  _add_florence(layout, "", config)
  layout.unused += [r"decoder\..*", r"lm_head\.weight"]
  return layout


def xvla_layout(
  config: network.Config, domain: int, domains: int
) -> layout_lib.Layout:
  """Returns the tensors of X-VLA, of which one domain's rows are read."""
  layout = layout_lib.Layout(
    nnx.eval_shape(lambda: network.Network(config, rngs=nnx.Rngs(0)))
  )
  _add_florence(layout, "florence/", config.florence)
  layout.dense("encoded_in", "transformer.vlm_proj")
  layout.dense("views_in", "transformer.aux_visual_proj")
  layout.add("positions", "transformer.pos_emb")
  layout.norm("actor_norm", "transformer.norm")
  for layer in range(config.actor.depth):
    torch_names.timm_block(
      layout, "actor", f"transformer.blocks.{layer}", layer
    )
  for ours, theirs in {
    "action_in/kernel": "action_encoder.fc",
    "action_in/bias": "action_encoder.bias",
    "action_out/kernel": "action_decoder.fc",
    "action_out/bias": "action_decoder.bias",
    "soft_prompts": "soft_prompt_hub",
  }.items():
    if size := int(np.prod(layout.shape(ours))):
      name = f"transformer.{theirs}.weight"
      layout.add(ours, name, (domains, size), operator.itemgetter(domain))
  return layout


def _add_florence(
  layout: layout_lib.Layout,
  root: str,
  config: florence.Config,
) -> None:
  for number, stage in enumerate(config.stages):
    ours, convs = f"{root}stages/{number}", f"vision_tower.convs.{number}"
    layout.convolution(f"{ours}/patches", f"{convs}.conv")
    layout.norm(f"{ours}/norm", f"{convs}.norm")
    for layer in range(stage.depth):
      for half, kind in [("spatial", "window"), ("channel", "channel")]:
        theirs = f"vision_tower.blocks.{number}.{layer}.{half}_block"
        for add, module, parts in [
          (layout.convolution, "", ("conv1", "conv2")),
          (layout.norm, "", ("norm1", "norm2")),
          (layout.dense, f"{kind}_attn.", ("qkv", "proj")),
          (layout.dense, "ffn.", ("fc1", "fc2")),
        ]:
          for part in parts:
            add(f"{ours}/{half}/{part}", f"{theirs}.{module}{part}", layer)
  for axis in ("column", "row"):
    layout.add(
      f"{root}{axis}s", f"image_position_embed.{axis}_embeddings.weight"
    )
  # An image counts as a video's first frame.
  frames, seen = config.frames, config.stages[-1].width
  first = operator.itemgetter(0)
  layout.add(f"{root}first_frame", _TEMPORAL, (frames, seen), first)
  shape = (config.encoder.width, seen)
  layout.add(
    f"{root}projection", "image_projection.weight", shape, np.transpose
  )
  layout.norm(f"{root}projection_norm", "image_proj_norm")
  layout.add(f"{root}embedding", _EMBEDDING)
  layout.add(f"{root}positions", "encoder.embed_positions.weight")
  layout.norm(f"{root}embedding_norm", "encoder.layernorm_embedding")
  for layer in range(config.encoder.depth):
    theirs = f"encoder.layers.{layer}"
    torch_names.block(layout, f"{root}encoder", theirs, layer, _BART_BLOCK)
  layout.unused += ["final_logits_bias", _TIED]
