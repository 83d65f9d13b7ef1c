"""Turns an episode's attention into localization sums, and into views."""

from collections.abc import Sequence
import dataclasses
import functools
from typing import Any, NamedTuple, cast

import jax
import jax.numpy as jnp
import numpy as np

from vlatrace_jax import env
from vlatrace_jax import errors
from vlatrace_jax import localization
from vlatrace_jax import patches
from vlatrace_jax import policy as policy_lib
from vlatrace_jax import tokens
from vlatrace_jax.runtime import acting
from vlatrace_jax.runtime import querying
from vlatrace_jax.runtime import subsample

# The axes of `sums`, between which lie the layers, cameras and `patches.RULES`.
PHASES = ("phase 1", "phase 2", "full")
REGIONS = ("gripper", "arm", "object", "robot+object", "subgoal 1", "subgoal 2")
METRICS = ("mass", "iou", "hit")
MOMENTS = ("count", "sum", "squares", "chance")

_BLOCK = 8  # Replans in one call, so that one length is compiled.
_MOST_FRAMES = 100
_CAMERA_ROLES = list(tokens.CAMERAS)


@dataclasses.dataclass(frozen=True)
class Attention:
  """Asks a sweep to record attention. An empty sequence stands for all.

  Attributes:
    layers: Those whose mean is the heatmap. Each layer is also scored alone.
    heads: Those to average over.
    denoising_steps: Likewise.
    camera: The one that the report shows. All are scored.
    patch_rule: `area` or `pixel`: the one that it shows. Both are scored.
    views: How many episodes to keep for overlays.
  """

  layers: Sequence[int] = ()
  heads: Sequence[int] = ()
  denoising_steps: Sequence[int] = ()
  camera: str = "main"
  patch_rule: str = "area"
  views: int = 1

  def resolve(self, described: policy_lib.Description) -> dict[str, Any]:
    """Checks the request against a model, and lists every choice in full."""
    if described.patches is None:
      raise errors.UserError(
        "This policy does not say where its image tokens lie, so its attention "
        "cannot be localized. See `policy.RecordsAttention`."
      )
    if self.camera not in described.cameras:
      raise errors.unknown("--camera", self.camera, described.cameras)
    if self.patch_rule not in patches.RULES:
      raise errors.unknown("--patch_rule", self.patch_rule, patches.RULES)
    if len(self.denoising_steps) and not described.denoising_steps:
      raise errors.UserError(
        f"{described.family} does not denoise. Leave out --denoising_steps."
      )
    sizes = {
      "layers": described.stack.depth,
      "heads": described.stack.heads,
      "denoising_steps": described.denoising_steps,
    }
    return {
      name: sorted(
        {
          errors.check_count(f"In {name}, value", value, least=0, most=size - 1)
          for value in getattr(self, name)
        }
        or range(size)
      )
      for name, size in sizes.items()
    } | {
      "camera": self.camera,
      "patch_rule": self.patch_rule,
      "views": errors.check_count("views", self.views, least=0),
      "cameras": list(described.cameras),
    }


class _Replan(NamedTuple):
  step: int
  heatmaps: np.ndarray  # [layers, cameras, patches]
  regions: np.ndarray  # [phases, cameras, rules, regions, patches]
  by_role: np.ndarray  # [layers, roles]
  on_words: np.ndarray  # [layers, words]


class Recorder:
  """Records the attention of one episode."""

  def __init__(
    self,
    actor: acting.Actor,
    layers: Sequence[int],
    instances: Sequence[str],
    subgoals: Sequence[Sequence[str]],
  ):
    """Takes the instances of the first subgoal and of the second."""
    assert actor.description.patches is not None
    self._actor, self._layers = actor, np.array(layers)
    self._geometry = actor.description.patches
    self._cameras = actor.description.cameras
    self._replans: list[_Replan] = []
    self._queries: dict[int, querying.Query] = {}
    self.set_objects(instances, subgoals)

  def set_objects(
    self, instances: Sequence[str], subgoals: Sequence[Sequence[str]]
  ) -> None:
    """Names the objects from now on, as when a chain's next subtask begins."""
    gripper, arm, robot = (
      np.isin(instances, env.INSTANCES_OF_REGION[region])
      for region in ("gripper", "arm", "robot")
    )
    first, second = (np.isin(instances, subgoal) for subgoal in subgoals)
    self._members = np.array(
      [
        [gripper, arm, objects, robot | objects, first, second]
        for objects in (first, second, first | second)
      ],
      np.float32,
    )

  def listen(
    self,
    step: int,
    masks: np.ndarray,
    inputs: policy_lib.Inputs,
    attention: np.ndarray,
  ) -> None:
    """Implements `rollout.Listener`."""
    roles, count = roles_of(self._actor, inputs), self._members.shape[-1]
    assigned = np.stack(
      [
        self._geometry.assign(mask, count, camera)
        for mask, camera in zip(masks, self._cameras, strict=True)
      ]
    )
    self._replans.append(
      _Replan(
        step,
        heatmaps(self._actor.description, attention, roles),
        self._members[:, None, None] @ assigned > 0,
        attention @ np.eye(len(tokens.Role), dtype=np.float32)[roles],
        attention[:, np.isin(roles, list(tokens.TEXT))],
      )
    )

  def observe(self, step: int, query: querying.Query) -> None:
    """Implements `rollout.Observer`, for an episode that will be viewed."""
    subsample.keep(self._queries, step, query, _MOST_FRAMES)

  def sums(self, steps: int) -> dict[str, np.ndarray]:
    """Returns `sums` and `by_role`, given how many steps were executed."""
    at_steps, maps, regions, by_role, _ = self._stacked(self._replans)
    early = at_steps < steps / 2
    counted = np.stack([early, ~early, early | ~early], axis=1)
    mean = maps[:, self._layers].mean(axis=1, keepdims=True)
    padded = [
      np.pad(
        array, [(0, -len(at_steps) % _BLOCK)] + [(0, 0)] * (array.ndim - 1)
      )
      for array in (np.concatenate([maps, mean], axis=1), regions, counted)
    ]
    blocks = [
      _sums(*(array[first : first + _BLOCK] for array in padded))
      for first in range(0, len(at_steps), _BLOCK)
    ]
    return {
      "sums": np.sum(jax.device_get(blocks), axis=0),
      "by_role": by_role.sum(axis=0),
      "replans": np.array(len(at_steps)),
    }

  def view(self) -> dict[str, np.ndarray]:
    """Returns what the overlays need, for the frames that were observed."""
    queries = list(self._queries.values())
    at_steps, maps, regions, _, on_words = self._stacked(
      [replan for replan in self._replans if replan.step in self._queries]
    )
    policy = cast(policy_lib.RecordsAttention, self._actor.policy)
    inputs = self._actor.inputs(queries[0].shown)
    is_word = np.isin(inputs.text_roles, list(tokens.TEXT))
    by_word = np.asarray(self._actor.attend_from_words(queries[0]))
    # X-VLA's prompt is read in a stack with other layers.
    if self._actor.description.stack.encoder is None:
      by_word = by_word[self._layers]
    keys = policy.encoder_roles(inputs)[: by_word.shape[-1]]
    images = np.stack([query.shown.stacked(self._cameras) for query in queries])
    shape = images.shape[2:4]
    return {
      "steps": at_steps,
      "images": images,
      "edges": np.array(
        [self._geometry.edges(shape, camera) for camera in self._cameras]
      ),
      "heatmaps": maps[:, self._layers].mean(axis=1),
      "regions": regions[:, -1],
      "words": np.array(
        policy.token_strings(inputs.token_ids[is_word].tolist()), str
      ),
      "word_roles": inputs.text_roles[is_word],
      "on_words": on_words[:, self._layers].mean(axis=1),
      "from_words": heatmaps(
        self._actor.description, by_word.mean(axis=0)[is_word], keys
      ),
    }

  @staticmethod
  def _stacked(replans: Sequence[_Replan]) -> list[np.ndarray]:
    return [np.stack(field) for field in zip(*replans, strict=True)]


def heatmaps(
  description: policy_lib.Description, weights: np.ndarray, roles: np.ndarray
) -> np.ndarray:
  """Maps `[rows, keys]` to `[rows, cameras, patches]`."""
  geometry, seen = description.patches, np.isin(roles, _CAMERA_ROLES)
  assert geometry is not None
  each = geometry.leading + geometry.grid**2
  by_camera = weights[:, seen].reshape(len(weights), seen.sum() // each, each)
  return np.stack(
    [
      geometry.heatmap(by_camera[:, index], description.cameras[index])
      for index in range(by_camera.shape[1])
    ],
    axis=1,
  )


def roles_of(actor: acting.Actor, inputs: policy_lib.Inputs) -> np.ndarray:
  """Returns the role of each key of the action queries."""
  size = actor.description.direct_image_size
  shape = (len(actor.description.cameras), size, size, 3)
  if inputs.images is not None:
    shape = inputs.images.shape
  return _cached_roles(
    cast(Any, actor.policy), shape, tuple(inputs.text_roles.tolist())
  )


@functools.lru_cache(maxsize=256)
def _cached_roles(
  policy: policy_lib.RecordsAttention,
  shape: tuple[int, ...],
  text: tuple[int, ...],
) -> np.ndarray:
  roles = np.array(text, np.int32)
  blank = policy_lib.Inputs(np.zeros(shape, np.uint8), 0 * roles, roles)
  return np.asarray(policy.roles(blank))


@jax.jit
def _sums(heatmaps: jax.Array, regions: jax.Array, counted: Any) -> jax.Array:
  """Sums over replans, `[phases, layers, cameras, rules, regions, 3, 4]`."""

  def of_replan(heatmap: jax.Array, masks: jax.Array, counts: Any) -> jax.Array:
    pair = (heatmap[:, :, None, None], masks[:, None])
    kernels = (localization.mass, localization.iou, localization.hit)
    values = jnp.stack([kernel(*pair) for kernel in kernels], axis=-1)
    # Ties, the only way in which layers differ by chance, are rare.
    pooled = pair[0].sum(axis=0, keepdims=True)
    chance = jnp.stack(localization.chance(pooled, pair[1]), axis=-1)
    chance = jnp.broadcast_to(chance, values.shape)
    moments = jnp.stack([values * 0 + 1, values, values**2, chance], axis=-1)
    sound = ~jnp.isnan(moments).any(axis=-1, keepdims=True)
    return jnp.where(sound & counts.reshape(-1, *[1] * 6), moments, 0)

  return jax.vmap(of_replan)(heatmaps, regions, counted).sum(axis=0)
