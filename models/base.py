"""What the policies of all families have in common."""

from collections.abc import Callable, Mapping, Sequence
import copy
import dataclasses
import functools
import logging
from typing import Any, cast

import jax
import numpy as np
from PIL import Image

from vlatrace_jax import knockout as knockout_lib
from vlatrace_jax import policy
from vlatrace_jax import sites
from vlatrace_jax import tokens
from vlatrace_jax.models import weight_changes

# A setting of two-armed policies. In the last release both wrists had one role,
# so that `action:wrist` blocked both.
SECOND_WRIST_ROLE = "second_wrist_role"


class Weights:
  """A network that is read on first use. Policies may share one."""

  def __init__(self, read: Callable[[], tuple[Any, str]]):
    self.get = functools.cache(lambda: weight_changes.Tracked(*read()))

  @property
  def are_changed(self) -> bool:
    """Whether a program has edited them. It reads nothing."""
    return bool(self.get.cache_info().currsize) and self.get().is_changed


class Policy:
  """Hands `encode` and `decode` to its network's methods of those names."""

  description: policy.Description
  # The options that were left at a default which an earlier release did not
  # have, each with the value that it had then.
  changed_defaults: Mapping[str, Any] = {}
  # Opens it in another precision, if an earlier release's default was another.
  reopen_in: Callable[[str], "Policy"] | None = None
  # Takes a folder's settings. If they show that an earlier release read the
  # checkpoint otherwise, opens it so, and says what stays as it was.
  reopen_as_before: (
    Callable[[Mapping[str, Any]], tuple["Policy", str] | None] | None
  ) = None
  _kept: tuple[str, ...] = ()  # The defaults that `resuming` has put back.
  _tokenizer: Any

  def __init__(self, weights: Weights):
    self._weights = weights
    self._resumed: dict[tuple[Any, ...], Policy] = {}

  def __repr__(self) -> str:
    return policy.summarize(self.description)

  @property
  def weights(self) -> Any:
    """The weights on the device, read on first use."""
    return self._weights.get().network

  @property
  def digest(self) -> str:
    """A digest of the stored weights, and of any edit to them since."""
    return self._weights.get().digest

  def release(self) -> None:
    """Frees the weights, unless reading them again would undo an edit."""
    if not self._weights.are_changed:
      self._weights.get.cache_clear()

  def resuming(self, stored: Mapping[str, Any]) -> "Policy":
    """Implements `policy.HasChangedDefaults`."""
    described = self.description
    # Reopening would undo an edit. The folder then refuses the precision.
    is_edited = self._weights.are_changed
    if self.reopen_in and stored.get("dtype") == "bfloat16" and not is_edited:
      return _with_note(
        self.reopen_in("bfloat16"),
        "dtype stays bfloat16, as this folder began, though a small model's "
        "default is now float32",
      )
    reopen = None if is_edited else self.reopen_as_before
    if reopen and (reopened := reopen(stored)):
      return _with_note(reopened[0].resuming(stored), reopened[1])
    kept = {
      name: earlier
      for name, earlier in self.changed_defaults.items()
      if stored.get(name, earlier) == earlier
    }
    if not kept:
      return self
    # All suites get the same copy, and so share its compiled programs.
    if (key := tuple(kept)) not in self._resumed:
      note = "; ".join(
        f"{name} stays {earlier}, as this folder began, though its default is "
        f"now {described.settings[name]}"
        for name, earlier in kept.items()
      )
      logging.getLogger(__name__).warning("%s.", note)
      # A setting that the folder does not record must stay unrecorded.
      settings = {
        name: kept.get(name, value)
        for name, value in described.settings.items()
        if name in stored or name not in kept
      }
      resumed = self._resumed[key] = copy.copy(self)
      resumed.changed_defaults, resumed._kept = {}, key
      resumed.description = dataclasses.replace(
        described,
        settings=settings,
        replan_steps=settings.get("replan_steps", described.replan_steps),
        origins={**described.origins, policy.KEPT_DEFAULTS: note},
      )
      resumed._follow_settings()
    return self._resumed[key]

  def _follow_settings(self) -> None:
    """Updates whatever depends on the settings, after `resuming` set some."""

  def _camera_roles(self) -> dict[str, tokens.Role]:
    """Returns each camera's role, in the order of their tokens."""
    cameras = self.description.cameras
    roles = dict(zip(cameras, tokens.camera_roles(cameras), strict=True))
    if SECOND_WRIST_ROLE in self._kept:
      roles["second_wrist"] = tokens.Role.WRIST_IMAGE
    return roles

  def encoder_roles(self, inputs: policy.Inputs) -> np.ndarray:
    """Returns the roles in `encode`, which are the first of `roles`."""
    return cast(policy.RecordsAttention, self).roles(inputs)

  def check_instruction(self, instruction: str) -> None:
    """Refuses a text that is too long for some step of an episode."""
    self._tokenizer.encode(instruction)

  def token_strings(self, token_ids: Sequence[int]) -> list[str]:
    """Returns each token as a text."""
    return [self._tokenizer.token_string(int(token)) for token in token_ids]

  def text_of(self, token_ids: Sequence[int]) -> str:
    """Returns the text that some tokens spell together."""
    return self._tokenizer.decode([int(token) for token in token_ids])

  def spell(self, token_ids: Sequence[int]) -> list[str]:
    """The name of `token_strings` in earlier releases."""
    return self.token_strings(token_ids)

  def encode(
    self,
    weights: Any,
    inputs: policy.Inputs,
    knockout: knockout_lib.Knockout,
    *,
    blocked_tokens: Any = None,
    taps: policy.Taps = sites.NO_TAPS,
    edits: tuple[sites.Edit, ...] = (),
    capture: tuple[str, ...] = (),
  ) -> tuple[Any, policy.Record]:
    """Runs the prefix, once for each replan.

    Args:
      weights: `self.weights`.
      inputs: What `prepare` returned.
      knockout: Edges to remove, by role.
      blocked_tokens: Edges to remove, by token in the order of `roles`,
        `[layers, queries, keys]`.
      taps: Summaries to record.
      edits: Changes to activations.
      capture: Sites to record. Each is in the record of the call that computes
        it, which for OFT's action tokens is this one.

    Returns:
      The context, and with `taps.hidden` the states `hidden`,
      `[layers + 1, prefix, width]`, and `final`, after the last norm.
    """
    hooks = sites.Hooks(
      knockout,
      blocked_tokens=blocked_tokens,
      edits=tuple(edits),
      capture=tuple(capture),
      taps=taps,
    )
    sites.check(hooks.sites, self.description.sites)
    return self._encode(weights, inputs, hooks)

  def _encode(
    self, weights: Any, inputs: policy.Inputs, hooks: sites.Hooks
  ) -> tuple[Any, policy.Record]:
    """Calls the network. A family adds what that needs, such as roles."""
    return weights.encode(inputs, hooks)

  def decode(
    self,
    weights: Any,
    context: Any,
    noise: jax.Array,
    knockout: knockout_lib.Knockout,
    *,
    blocked_tokens: Any = None,
    taps: policy.Taps = sites.NO_TAPS,
    edits: tuple[sites.Edit, ...] = (),
    capture: tuple[str, ...] = (),
    blocked_by_step: Any = None,
  ) -> tuple[jax.Array, policy.Record]:
    """Predicts a chunk of actions.

    Args:
      weights: `self.weights`.
      context: What `encode` returned.
      noise: Standard normal, of `description.noise_shape`.
      knockout: As for `encode`.
      blocked_tokens: As for `encode`.
      taps: Summaries to record, which `encode` must have recorded too.
      edits: The same as `encode` was given.
      capture: Likewise.
      blocked_by_step: See `sites.Hooks`.

    Returns:
      Normalized actions, and the taps. `attention` is `[layers, queries,
      tokens]`. A family that denoises gives each tap a leading axis of steps.
    """
    hooks = sites.Hooks(
      knockout,
      blocked_tokens=blocked_tokens,
      edits=tuple(edits),
      capture=tuple(capture),
      taps=taps,
      blocked_by_step=blocked_by_step,
    )
    sites.check(hooks.sites, self.description.sites)
    return weights.decode(context, noise, hooks)


def _with_note(resumed: Policy, note: str) -> Policy:
  """Tells the user, now and in the results, what an older folder has kept."""
  logging.getLogger(__name__).warning("%s.", note)
  origins = dict(resumed.description.origins)
  notes = filter(None, [origins.get(policy.KEPT_DEFAULTS), note])
  origins[policy.KEPT_DEFAULTS] = "; ".join(notes)
  resumed.description = dataclasses.replace(
    resumed.description, origins=origins
  )
  return resumed


def resize_with_pad(image: np.ndarray, size: int) -> np.ndarray:
  """Resizes bytes bilinearly and pads them, as openpi's client does."""
  height, width, _ = image.shape
  ratio = max(height, width) / size
  # A narrow strip keeps one pixel, where the original would fail.
  fitted = (max(1, int(width / ratio)), max(1, int(height / ratio)))
  canvas = Image.new("RGB", (size, size))
  canvas.paste(
    Image.fromarray(image).resize(fitted, Image.Resampling.BILINEAR),
    ((size - fitted[0]) // 2, (size - fitted[1]) // 2),
  )
  return np.asarray(canvas)


def resize_as_torch(images: Any, size: int, *, centred: bool) -> Any:
  """Resizes bilinearly in float, without antialiasing, and pads with zeros.

  Args:
    images: `[cameras, height, width, 3]`, or a list of different sizes.
    size: The new side.
    centred: Whether padding is split, or all goes on the top and left.

  Returns:
    `[cameras, size, size, 3]` in float32.
  """
  if isinstance(images, list):
    return np.concatenate(
      [resize_as_torch(image[None], size, centred=centred) for image in images]
    )
  x, ratio = images.astype(np.float32), max(images.shape[1:3]) / size
  padding = [(0, 0)] * 4
  for axis in (1, 2):
    old = x.shape[axis]
    new = max(1, int(old / ratio))
    places = np.clip((np.arange(new) + 0.5) * old / new - 0.5, 0, old - 1)
    before = places.astype(int)
    low = x.take(before, axis, mode="clip")
    high = x.take(before + 1, axis, mode="clip")
    share = (places - before).astype(np.float32).reshape(-1, *[1] * (3 - axis))
    x = low + (high - low) * share
    first = (size - new) // 2 if centred else size - new
    padding[axis] = (first, size - new - first)
  return np.pad(x, padding)
