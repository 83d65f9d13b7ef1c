"""Flax ports of the policies. Importing this package loads no JAX."""

from __future__ import annotations

from typing import TYPE_CHECKING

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
) -> policy.Policy:
  """Opens a checkpoint. Its weights are read when `.weights` is first used.

  Args:
    checkpoint: `pi05-tiny` or `openvla-tiny`, perhaps with a stage as in
      `pi05-tiny/c1`, or a folder that `vlatrace train` wrote. Or a step of an
      openpi training run, its `params` folder, or the run's folder for its last
      step; on this machine or at a `gs://` address.
    openpi_config: The config that it was trained with, such as `pi05_libero`.
      By default a config's name in the path.
    action_horizon: Actions in a chunk. Overrides the config.
    state_in_prompt: openpi's `discrete_state_input`. Overrides the config.
    extra_delta_transform: Whether the state is added to the predicted poses.
      Overrides the config.
    replan_steps: How many actions of a chunk are executed. By default 5, or
      a small model's whole chunk.
    tokenizer: A SentencePiece model. By default the checkpoint's own, else
      PaliGemma's, which is downloaded.
    norm_stats: A `norm_stats.json`, its folder, or one of the checkpoint's
      asset ids. By default the checkpoint's own.
    dtype: `float32` or `bfloat16`. By default bfloat16 on accelerators.
    readout: Whether OpenVLA's last prompt token, which gives the first action
      value, is `text` (the default) or an `action` query too.

  Returns:
    The policy.
  """
  options = dict(locals())
  from vlatrace_jax.models import opening

  return opening.open_policy(options.pop("checkpoint"), options)
