"""Knockouts of one object's patches or one word, or without renormalizing."""

import dataclasses
import re
from typing import Any, Self

import numpy as np

from vlatrace_jax import errors
from vlatrace_jax import knockout as knockout_lib
from vlatrace_jax import layouts
from vlatrace_jax import sites
from vlatrace_jax import tokens
from vlatrace_jax.interventions import base
from vlatrace_jax.interventions import knockouts
from vlatrace_jax.interventions import regions

Role = tokens.Role

_TERM = re.compile(
  r"(?P<name>[^=]+?)(?::(?P<kind>object|word)=(?P<key>[\w.-]+))?"
  r"(?P<keeps_weights>:renormalize=no)?"
)
# The tokens among which an object's or a word's are chosen.
_KEYS_OF_KIND = {"object": "image", "word": "instruction"}


@dataclasses.dataclass(frozen=True)
class TokenKnockout(base.Intervention):
  """Removes some of the edges that a knockout by roles would.

  Attributes:
    by_roles: That knockout.
    thing: The object whose patches are the keys, if only one's are.
    word: The word or phrase whose tokens are the keys, if only one's are.
    renormalize: Whether the other weights grow to sum to 1 again.
    is_control: Whether as many other tokens are drawn in place of those.
    sites_of_queries: The attention sites that it acts at, once it is bound.
  """

  kind = "token_knockout"
  syntax = ("QUERY:object=NAME", "QUERY:word=WORD", "KNOCKOUT:renormalize=no")
  has_layers = True

  by_roles: knockouts.AttentionKnockout
  thing: str = ""
  word: str = ""
  renormalize: bool = True
  is_control: bool = False
  sites_of_queries: tuple[str, ...] = ()

  @classmethod
  def parse(cls, term: str) -> Self | None:
    """See `Intervention`."""
    match = _TERM.fullmatch(term)
    if not match or not (match["kind"] or match["keeps_weights"]):
      return None
    name, kind = match["name"], match["kind"]
    if kind:
      name += f":{_KEYS_OF_KIND[kind]}"
    by_roles = knockouts.AttentionKnockout.parse(name)
    if by_roles is None or name == knockouts.BASELINE:
      return None
    return cls(
      by_roles,
      thing=match["key"] if kind == "object" else "",
      word=match["key"].lower() if kind == "word" else "",
      renormalize=not match["keeps_weights"],
    )

  @property
  def needs(self) -> frozenset[base.Need]:
    """See `Intervention`."""
    return frozenset({base.Need.INSTANCE_MASKS} if self.thing else ())

  @property
  def edited_sites(self) -> tuple[str, ...]:
    """See `Intervention`."""
    return self.sites_of_queries

  def at(self, place: base.Place) -> Self:
    """See `Intervention`."""
    return dataclasses.replace(self, by_roles=self.by_roles.at(place))

  def transformer(self, stack: knockout_lib.Stack) -> knockout_lib.Stack:
    """See `Intervention`."""
    return self.by_roles.transformer(stack)

  def control(self) -> Self | None:
    """See `Intervention`."""
    if not (self.thing or self.word):
      return None
    return dataclasses.replace(self, is_control=True)

  def bind(self, stack: knockout_lib.Stack, resources: base.Resources) -> Self:
    """Refuses an object or a word that a task lacks."""
    bound = dataclasses.replace(
      self, by_roles=self.by_roles.bind(stack, resources)
    )
    if self.transformer(stack) is stack.encoder:
      stacks = ["prefix"]
    elif stack.encoder or not np.delete(bound._blocked, Role.ACTION, 2).any():
      stacks = ["action"]
    else:
      stacks = ["prefix", "action"]
    names = tuple(f"{name}.attention" for name in stacks)
    sites.check(names, resources.description.sites)
    if self.thing:
      regions.check(self.thing, resources)
    if self.word:
      self._check_word(resources)
    return dataclasses.replace(bound, sites_of_queries=names)

  def identity(self) -> list[Any]:
    """See `Intervention`."""
    edges = self.by_roles.identity()
    return [edges, self.thing, self.word, self.renormalize, self.is_control]

  def on_call(self, hooks: sites.Hooks, call: base.Call) -> sites.Hooks:
    """See `Intervention`."""
    blocked = self._blocked
    # Queries that lose the same roles share an edit.
    rows = np.asarray(blocked.any(axis=(0, 1)))
    stage = sites.BEFORE_SOFTMAX if self.renormalize else sites.AFTER_SOFTMAX
    for site in self.sites_of_queries:
      key_roles = call.tokens().layout.keys_at(site)
      chosen = self._chosen_keys(key_roles, call)
      for row in np.unique(rows[rows.any(axis=1)], axis=0):
        queries = (rows == row).all(axis=1)
        where = blocked[:, :, queries.argmax(), None][..., key_roles] & chosen
        hooks = hooks.with_edit(
          sites.Edit(site, where=where, roles=queries, removes_edges=stage)
        )
    return hooks

  @property
  def _blocked(self) -> np.ndarray:
    """The edges of `by_roles`, in the transformer that has them."""
    knockout = self.by_roles.knockout
    assert knockout is not None, "It has not been bound."
    return knockout.blocked if knockout.blocked.any() else knockout.encoder

  def _check_word(self, resources: base.Resources) -> None:
    texts = [frame.instruction or "" for frame in resources.frames]
    for suite, tasks in resources.tasks:
      texts += [suite.tasks[task].instruction for task in tasks]
    for text in dict.fromkeys(texts):
      if not layouts.find_phrase(self.word, layouts.words_in(text)):
        raise errors.UserError(
          f"{self.word!r} is not in the instruction {text!r}, where nothing "
          "would be blocked. Run only the tasks or frames that have it."
        )

  def _chosen_keys(self, roles: np.ndarray, call: base.Call) -> np.ndarray:
    """Returns which keys may be blocked, as booleans."""
    if not (self.thing or self.word):
      return np.ones(len(roles), bool)
    groups = (
      self._patches(roles, call) if self.thing else self._word(roles, call)
    )
    chosen, rng = np.zeros(len(roles), bool), call.scene.episode_rng()
    for places, is_own in groups:
      if not self.is_control:
        chosen[places[is_own]] = True
        continue
      # The order is drawn for the whole episode, so the control stays put.
      order = rng.permutation(len(places))
      others = order[~is_own[order]][: is_own.sum()]
      chosen[places[others]] = True
      if len(others) < is_own.sum():
        call.report(
          f"At times {self.thing or self.word} has over half of the tokens, "
          "and its control then blocks fewer than it does."
        )
    return chosen

  def _patches(
    self, roles: np.ndarray, call: base.Call
  ) -> list[tuple[np.ndarray, np.ndarray]]:
    """Returns each camera's patches among the keys, and which show `thing`."""
    geometry, masks = call.description.patches, call.scene.masks
    assert geometry is not None and masks is not None
    instances = regions.instances(self.thing, call.scene)
    if not instances.any():
      raise errors.UserError(
        f"The scene has no {self.thing}. Its instances are: "
        f"{', '.join(call.scene.instances)}."
      )
    by_camera = np.flatnonzero(np.isin(roles, list(tokens.CAMERAS))).reshape(
      -1, geometry.leading + geometry.grid**2
    )
    groups = []
    # X-VLA's encoder has only the first camera.
    for places, camera, mask in zip(
      by_camera, call.description.cameras, masks, strict=False
    ):
      by_area, _ = geometry.assign(instances[mask].astype(np.uint8), 2, camera)
      groups.append((geometry.heatmap(places, camera), by_area[1]))
    return groups

  def _word(
    self, roles: np.ndarray, call: base.Call
  ) -> list[tuple[np.ndarray, np.ndarray]]:
    """Returns the instruction's tokens among the keys, and which are `word`."""
    words = call.words()
    found = layouts.find_phrase(self.word, words.texts)
    if not found:
      call.report(
        f"{self.word!r} is not in the instruction {' '.join(words.texts)!r}, "
        "so nothing is blocked there."
      )
    places = np.flatnonzero(roles == Role.INSTRUCTION)
    return [(places, words.tokens[found].sum(axis=0) > 0)]
