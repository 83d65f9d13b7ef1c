"""Attention knockouts as small arrays, and the paper's names for them."""

from collections.abc import Collection, Mapping
import dataclasses
import hashlib
import json
import operator
import re
from typing import Any

import jax
import numpy as np

from vlatrace_jax import errors
from vlatrace_jax import tokens

Role = tokens.Role

_ROLE_NAMES = {
  "main": Role.MAIN_IMAGE,
  "wrist": Role.WRIST_IMAGE,
  **{role.name.lower(): role for role in Role if role != Role.FILM},
}
_GROUP_NAMES = ("image", "text", "structure", "prompt")
# A camera that has one of these names is reached by its role's, as `camera_1`.
_RESERVED = (*_GROUP_NAMES, "action")
_CAMERA_NAME = re.compile(r"[\w.-]+")
# Each name is a list of (queries, keys).
_NAMED: Mapping[str, tuple[tuple[str, str], ...]] = {
  "baseline": (),
  "prefill_no_vl": (("image", "text"), ("text", "image")),
  "prefill_no_image": (("text", "image"),),
  "gen_no_image": (("action", "image"),),
  "gen_no_text": (("action", "text"),),
  "gen_no_instruction": (("action", "instruction"),),
  "gen_no_structure": (("action", "structure"),),
  "gen_structure_only": (("action", "image"), ("action", "instruction")),
  "gen_no_newline": (("action", "newline"),),
  "gen_no_prompt": (("action", "prompt"),),
}
NAMES = ("baseline", "prefill", *list(_NAMED)[1:])


@dataclasses.dataclass(frozen=True)
class Stack:
  """What knockouts must know of a model's transformer.

  Attributes:
    depth: Its layers.
    heads: Its query heads.
    edges: The `(query, key)` roles between which two different tokens attend.
    text: The roles that "text" means.
    prefill: The name that the paper's `prefill` stands for.
    action_queries: The roles that "action" means as a query.
    encoder: A transformer of its own for the prefill, if the model has one.
    cameras: The role of each camera, under every name that it has.
    action_tokens: Without an encoder, the roles of the `action` stack's tokens.
    has_film: Whether the vision tower reads the prompt, as `Role.FILM`.
  """

  depth: int
  heads: int
  edges: frozenset[tuple[Role, Role]]
  text: frozenset[Role] = tokens.TEXT
  prefill: str = "prefill_no_vl"
  action_queries: frozenset[Role] = frozenset({Role.ACTION})
  encoder: "Stack | None" = None
  cameras: Mapping[str, Role] = dataclasses.field(
    default_factory=dict, compare=False
  )
  action_tokens: frozenset[Role] = frozenset({Role.ACTION})
  has_film: bool = False

  def roles_in(self, stack_of_sites: str) -> frozenset[Role]:
    """Returns the roles of the `prefix` stack's tokens, or the `action`'s."""
    transformer = (self.encoder or self) if stack_of_sites == "prefix" else self
    present = frozenset(role for edge in transformer.edges for role in edge)
    if stack_of_sites == "prefix":
      return present - self.action_tokens
    return present if self.encoder else self.action_tokens

  def of(self, name: str) -> "Stack":
    """Returns the transformer that a knockout acts in, the encoder first."""
    check_name(name, self)
    if self.encoder is not None and _edges(name, self.encoder):
      return self.encoder
    return self


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Knockout:
  """Attention edges to remove.

  Attributes:
    blocked: Booleans, `[layers, heads, query_roles, key_roles]`.
    encoder: The same for `Stack.encoder`, if there is one.
  """

  blocked: Any
  encoder: Any = None

  def __or__(self, other: "Knockout") -> "Knockout":
    return jax.tree.map(operator.or_, self, other)

  def expand(self, roles: np.ndarray) -> np.ndarray:
    """Returns a sequence's removed edges, `[layers, heads, queries, keys]`."""
    blocked = np.asarray(self.blocked)[:, :, roles[:, None], roles]
    return blocked & ~np.eye(len(roles), dtype=bool)

  def digest(self) -> str:
    """Hashes the edges by name, so that a new role changes no digest."""
    edges = [
      (int(layer), int(head), Role(query).name, Role(key).name, *stack)
      for stack, blocked in [((), self.blocked), (("encoder",), self.encoder)]
      if blocked is not None
      for layer, head, query, key in np.argwhere(blocked)
    ]
    return hashlib.sha256(json.dumps(sorted(edges)).encode()).hexdigest()[:16]


def none(stack: Stack) -> Knockout:
  """Returns the baseline."""
  shape = (stack.depth, stack.heads, len(Role), len(Role))
  encoder = None if stack.encoder is None else none(stack.encoder).blocked
  return Knockout(np.zeros(shape, bool), encoder)


def blind(stack: Stack) -> Knockout:
  """Returns the knockout after which only image tokens attend to images."""
  knockout = none(stack)
  transformers = [(stack, knockout.blocked), (stack.encoder, knockout.encoder)]
  for transformer, blocked in transformers:
    for query, key in transformer.edges if transformer else ():
      blocked[..., query, key] = (
        key in tokens.IMAGE and query not in tokens.IMAGE
      )
  return knockout


def window(center: int, width: int, depth: int) -> range:
  """Returns the layers around `center`, clipped at the ends, never shifted."""
  errors.check_count("layer", center, least=0, most=depth - 1)
  check_width(width)
  return range(max(0, center - width // 2), min(depth, center + width // 2 + 1))


def check_width(width: int) -> None:
  """Refuses a window that has no middle layer."""
  if width < 1 or width % 2 == 0:
    raise errors.UserError(
      f"A window of {width} layers has no middle one; use 1, 3, 5, ..."
    )


def check_name(name: str, stack: Stack | None = None) -> None:
  """Refuses what is neither one of `NAMES` nor `QUERY:KEY`."""
  if ":" in name:
    for part in name.split(":", 1):
      _check_role_name(part, stack.cameras if stack else ())
  elif name not in NAMES:
    raise errors.unknown("condition", name, [*NAMES, "QUERY:KEY"])


def roles_named(name: str, stack: Stack) -> frozenset[Role]:
  """Returns the roles that a name such as `wrist` or `text` stands for."""
  _check_role_name(name, stack.cameras)
  return _roles(name, stack)


def named(
  name: str,
  stack: Stack,
  *,
  layers: Collection[int] | None = None,
  heads: Collection[int] | None = None,
) -> Knockout:
  """Builds one knockout.

  Args:
    name: One of `NAMES`, or `QUERY:KEY` such as `action:wrist`.
    stack: The model's transformer.
    layers: Where it acts; by default everywhere.
    heads: In which heads; by default all.

  Returns:
    A knockout of only such edges as the model has, so that two names with the
    same effect give the same array.
  """
  check_name(name, stack)
  transformer = stack.of(name)
  edges = _edges(name, transformer)
  if name != "baseline" and not edges:
    present = sorted({role_name(role, stack) for _, role in stack.edges})
    raise errors.UserError(
      f"{name} would block nothing, and pass the baseline off as a knockout: "
      "this model has no such attention. The query comes first, only actions "
      f"read actions, and its roles are: {', '.join(present)}."
    )
  where = np.ix_(
    _indices("layer", layers, transformer.depth),
    _indices("head", heads, transformer.heads),
  )
  knockout = none(stack)
  blocked = knockout.blocked if transformer is stack else knockout.encoder
  for query, key in edges:
    blocked[(*where, query, key)] = True
  return knockout


def role_name(role: Role, stack: Stack) -> str:
  """Returns what labels call a role: for a camera, its name if they can."""
  for camera, its_role in stack.cameras.items():
    is_usable = camera not in _RESERVED and _CAMERA_NAME.fullmatch(camera)
    if its_role == role and is_usable:
      return camera
  return role.name.lower()


def _check_role_name(name: str, cameras: Collection[str]) -> None:
  known = dict.fromkeys([*_GROUP_NAMES, *cameras, *_ROLE_NAMES])
  if name not in known:
    raise errors.unknown("role", name, known)


def _edges(name: str, stack: Stack) -> frozenset[tuple[Role, Role]]:
  if ":" in name:
    query_name, key_name = name.split(":", 1)
    pairs: tuple[tuple[str, str], ...] = ((query_name, key_name),)
  else:
    pairs = _NAMED[stack.prefill if name == "prefill" else name]
  return stack.edges & {
    (query, key)
    for queries, keys in pairs
    for query in (
      stack.action_queries if queries == "action" else _roles(queries, stack)
    )
    for key in _roles(keys, stack)
  }


def _indices(kind: str, chosen: Collection[int] | None, size: int) -> list[int]:
  if chosen is None:
    return list(range(size))
  errors.check_count(f"The number of {kind}s", len(chosen))
  return [
    errors.check_count(kind, index, least=0, most=size - 1) for index in chosen
  ]


def _roles(name: str, stack: Stack) -> frozenset[Role]:
  if name in stack.cameras and name not in _RESERVED:
    return frozenset({stack.cameras[name]})
  if name in _ROLE_NAMES:
    return frozenset({_ROLE_NAMES[name]})
  return {
    "image": tokens.IMAGE,
    "text": stack.text,
    "structure": tokens.STRUCTURE,
    "prompt": stack.text - {Role.BOS, Role.NEWLINE},
  }[name]
