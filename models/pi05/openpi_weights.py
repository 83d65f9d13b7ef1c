"""Maps openpi's arrays onto our network, with sizes taken from their shapes."""

from collections.abc import Iterable, Mapping
import dataclasses
import hashlib
import math
from typing import Any

from flax import nnx
import jax.numpy as jnp

from vlatrace_jax import errors
from vlatrace_jax.models import decoder
from vlatrace_jax.models import named_weights
from vlatrace_jax.models import vit
from vlatrace_jax.models.checkpoints import layout
from vlatrace_jax.models.pi05 import network
from vlatrace_jax.models.pi05 import pi0_network

_IMG, _LLM = "PaliGemma/img", "PaliGemma/llm"
_BLOCK = f"{_IMG}/Transformer/encoderblock"
_ATTENTION = f"{_BLOCK}/MultiHeadDotProductAttention_0"


def _gemma_names(stack: str, suffix: str, *, adaptive: bool) -> dict[str, str]:
  """Returns openpi's names for one stack, whose modules end in `suffix`."""
  matrices = {
    "query": f"attn/q_einsum{suffix}/w",
    "key_value": f"attn/kv_einsum{suffix}/w",
    "out": f"attn/attn_vec_einsum{suffix}/w",
    "gate_up": f"mlp{suffix}/gating_einsum",
    "down": f"mlp{suffix}/linear",
  }
  names = dict(matrices)
  for ours, theirs in matrices.items():
    stem = theirs.removesuffix("w") if theirs.endswith("/w") else f"{theirs}_"
    for factor in ("a", "b"):
      names[f"adapters/{ours}/{factor}"] = f"{stem}lora_{factor}"
  for ours, theirs in [("attention", "attention"), ("mlp", "ffw")]:
    if adaptive:
      names[f"{ours}_norm/modulation"] = f"pre_{theirs}_norm{suffix}/Dense_0"
    else:
      names[f"{ours}_norm"] = f"pre_{theirs}_norm{suffix}"
  return {
    f"{stack}/{ours}": f"{_LLM}/layers/{theirs}"
    for ours, theirs in names.items()
  }


# Our modules and theirs. Below a module, `kernel`, `bias` and `scale` agree.
_NAMES = {
  "vision/patches": f"{_IMG}/embedding",
  "vision/positions": f"{_IMG}/pos_embedding",
  "vision/blocks/attention_norm": f"{_BLOCK}/LayerNorm_0",
  "vision/blocks/query": f"{_ATTENTION}/query",
  "vision/blocks/key": f"{_ATTENTION}/key",
  "vision/blocks/value": f"{_ATTENTION}/value",
  "vision/blocks/out": f"{_ATTENTION}/out",
  "vision/blocks/mlp_norm": f"{_BLOCK}/LayerNorm_1",
  "vision/blocks/up": f"{_BLOCK}/MlpBlock_0/Dense_0",
  "vision/blocks/down": f"{_BLOCK}/MlpBlock_0/Dense_1",
  "vision/norm": f"{_IMG}/Transformer/encoder_norm",
  "projector": f"{_IMG}/head",
  "embedding": f"{_LLM}/embedder/input_embedding",
  **_gemma_names("language", suffix="", adaptive=False),
  "language_norm": f"{_LLM}/final_norm",
  **_gemma_names("expert", suffix="_1", adaptive=True),
  "expert_norm/modulation": f"{_LLM}/final_norm_1/Dense_0",
  "time_in": "time_mlp_in",
  "time_out": "time_mlp_out",
  "action_in": "action_in_proj",
  "action_out": "action_out_proj",
  # π0 has these in place of the adaptive norms and the time's own MLP.
  **_gemma_names("expert", suffix="_1", adaptive=False),
  "expert_norm": f"{_LLM}/final_norm_1",
  "action_time_in": "action_time_mlp_in",
  "action_time_out": "action_time_mlp_out",
  "state_projection": "state_proj",
}

Shapes = Mapping[str, tuple[int, ...]]


def stored_name(path: Iterable[Any]) -> str:
  """Returns openpi's name for the weight at a path of our network."""
  ours = "/".join(map(str, path))
  if ours in _NAMES:
    return _NAMES[ours]
  module, _, leaf = ours.rpartition("/")
  return f"{_NAMES[module]}/{leaf}"


def stored_shapes(config: network.Config) -> Shapes:
  """Returns the arrays that a checkpoint of these sizes holds."""
  blanks = named_weights.of(_skeleton(config))
  return {stored_name([ours]): blank.shape for ours, blank in blanks.items()}


class Checkpoint:
  """A `params` folder or PaliGemma's file, checked but not yet read.

  Attributes:
    config: The sizes that its shapes imply.
  """

  def __init__(self, store: Any, *, acts: bool = True):
    """Takes an `orbax_store.Store`, or for PaliGemma an `npz_store.Store`."""
    self._store, root = store, "" if acts else "PaliGemma/"
    self._keys = {
      root + key.removeprefix("params/").removesuffix("/value"): key
      for key in store.shapes
    }
    shapes = {name: self._store.shapes[key] for name, key in self._keys.items()}
    try:
      _check_names(shapes, acts)
      self.config = _infer_config(shapes, acts)
      for name, shape in stored_shapes(self.config).items():
        if shapes[name] != shape:
          raise ValueError(f"{name} is {shapes[name]}; the rest imply {shape}")
    except (ValueError, ZeroDivisionError) as error:
      found = f"is not a {'π0.5' if acts else 'PaliGemma'} checkpoint that can"
      if _kind(shapes) is pi0_network.Config:
        found = "is a π0, since it has a state projection, but cannot"
      raise errors.UserError(
        f"{store.place} {found} be run: {error}."
      ) from None

  def read(self, dtype: str) -> tuple[network.Network, str]:
    """Returns the network in a precision, and the stored weights' digest."""
    skeleton = _skeleton(self.config)
    blanks, weights, digests = named_weights.of(skeleton), {}, {}
    shards = named_weights.shards(skeleton, dtype)
    # Largest first, while there is room for its float32 chunks.
    for ours in sorted(blanks, key=lambda name: -math.prod(blanks[name].shape)):
      name = stored_name([ours])
      array, digests[name] = self._store.read(
        self._keys[name], jnp.dtype(named_weights.dtype_of(ours, dtype))
      )
      weights[ours] = named_weights.hold(ours, array, shards)
    digest = hashlib.sha256(b"".join(digests[name] for name in sorted(digests)))
    return named_weights.fill(skeleton, weights), digest.hexdigest()


def _skeleton(config: network.Config) -> network.Network:
  return nnx.eval_shape(lambda: config.build(nnx.Rngs(0)))


def _rank(shapes: Shapes, stack: str, weight: str) -> int:
  """Returns the rank of one weight's LoRA adapter, or 0."""
  return (0, *shapes.get(_NAMES[f"{stack}/adapters/{weight}/a"], ()))[-1]


def _kind(shapes: Shapes) -> type[network.Config]:
  return pi0_network.Config if "state_proj/kernel" in shapes else network.Config


def _check_names(shapes: Shapes, acts: bool) -> None:
  if acts and all(name.startswith((_IMG, _LLM)) for name in shapes):
    raise ValueError("it has no action expert, so it is π0-FAST or PaliGemma")
  full = _kind(shapes)(**vars(network.FULL_SIZE))
  language, expert = (
    (_rank(shapes, stack, "query"), _rank(shapes, stack, "down"))
    for stack in ("language", "expert")
  )
  # Names depend only on which parts there are, and not on their sizes.
  same_parts = dataclasses.replace(
    full,
    language=dataclasses.replace(
      full.language, attention_rank=language[0], mlp_rank=language[1]
    ),
    expert_width=full.expert_width * acts,
    expert_ranks=expert,
  )
  expected = stored_shapes(same_parts).keys()
  if missing := expected - shapes.keys():
    raise ValueError(f"it lacks {layout.some(missing)}")
  if surplus := shapes.keys() - expected:
    raise ValueError(
      f"it also holds {layout.some(surplus)}, which we would ignore"
    )


def _infer_config(shapes: Shapes, acts: bool) -> network.Config:
  def shape(ours: str, rank: int) -> tuple[int, ...]:
    name = stored_name([ours])
    if len(shapes[name]) != rank:
      raise ValueError(f"{name} is {shapes[name]}, and should have {rank} axes")
    return shapes[name]

  depth, heads, width, head_width = shape("language/query", 4)
  key_heads = shape("language/key_value", 5)[2]
  if heads % key_heads:
    raise ValueError(f"{heads} heads cannot share {key_heads} key heads")
  vision = shape("vision/blocks/query/kernel", 4)
  _, expert_mlp_width, expert_width = (
    shape("expert/down", 3) if acts else [0] * 3
  )
  return _kind(shapes)(
    vision=vit.Config(
      depth=vision[0],
      width=vision[1],
      heads=vision[2],
      mlp_width=shape("vision/blocks/up/kernel", 3)[2],
      patch=shape("vision/patches/kernel", 4)[0],
      grid=math.isqrt(shape("vision/positions", 3)[1]),
    ),
    language=decoder.Config(
      depth=depth,
      width=width,
      heads=heads,
      key_heads=key_heads,
      head_width=head_width,
      mlp_width=shape("language/down", 3)[1],
      attention_rank=_rank(shapes, "language", "query"),
      mlp_rank=_rank(shapes, "language", "down"),
    ),
    expert_width=expert_width,
    expert_mlp_width=expert_mlp_width,
    vocabulary=shape("embedding", 2)[0],
    action_width=shape("action_in/kernel", 2)[0] if acts else 0,
    expert_ranks=(
      _rank(shapes, "expert", "query"),
      _rank(shapes, "expert", "down"),
    ),
  )
