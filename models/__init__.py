"""Flax ports of the policies. Importing this package loads no JAX."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
  from vlatrace_jax import policy
  from vlatrace_jax.system import files

__all__ = ["load"]

DEFAULT = "pi05-tiny"


def load(
  checkpoint: files.PathLike = DEFAULT,
  *,
  openpi_config: str | None = None,
  action_horizon: int | None = None,
  state_in_prompt: bool | None = None,
  extra_delta_transform: bool | None = None,
  replan_steps: int | None = None,
  tokenizer: files.PathLike | None = None,
  norm_stats: files.PathLike | None = None,
  dtype: str | None = None,
  readout: str | None = None,
  unnorm_key: str | None = None,
  center_crop: bool | None = None,
  camera_count: int | None = None,
  base_checkpoint: files.PathLike | None = None,
  pad_state: bool | None = None,
  domain_id: int | None = None,
  view_count: int | None = None,
  **family_options: Any,
) -> policy.Policy:
  """Opens a checkpoint. Its weights are read when `.weights` is first used.

  The family is detected, and an argument that it has no use for is refused.
  `docs/checkpoints.md` has the formats and each family's defaults.

  Args:
    checkpoint: A built-in or released model's name, a folder, a Hugging Face id
      or a `gs://` address. With `{suite}` in it, the result stands for one
      checkpoint for each suite, and is only for `sweep.run` and `.for_suite`.
      Or `module:factory`, for a policy of your own: the factory is called with
      the other arguments that are given, and must have a parameter for each.
    openpi_config: The config that an openpi checkpoint was trained with, such
      as `pi05_libero`. By default a config's name in the path.
    action_horizon: Actions in a chunk, for openpi and OFT.
    state_in_prompt: openpi's `discrete_state_input`. Overrides the config.
    extra_delta_transform: Whether openpi adds the state to the predicted poses.
      Overrides the config.
    replan_steps: How many actions of a chunk are executed.
    tokenizer: Its file. By default the checkpoint's own, else the family's.
    norm_stats: Statistics to use instead of the checkpoint's own.
    dtype: `float32` or `bfloat16`. By default bfloat16 on accelerators, but
      for the small models.
    readout: Whether the last prompt token of OpenVLA or OFT, which gives the
      first action value, is `text` (the default) or an `action` query too.
    unnorm_key: Which of their statistics. By default the suite's.
    center_crop: Whether their images are cropped. By default they are.
    camera_count: How many cameras OFT reads; 2 by default.
    base_checkpoint: What OFT's unmerged adapter is applied to.
    pad_state: Whether π0.5's prompt pads the state, as lerobot 0.4.4 did.
    domain_id: X-VLA's domain. By default the one in its processor file.
    view_count: X-VLA's cameras and empty views. By default as lerobot counts.
    **family_options: Any other option of its family, such as X-VLA's `proprio`.

  Returns:
    The policy.
  """
  arguments = dict(locals())
  from vlatrace_jax.models import opening

  del arguments["checkpoint"], arguments["family_options"]
  return opening.open_policy(checkpoint, arguments | family_options)
