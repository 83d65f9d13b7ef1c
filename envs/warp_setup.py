"""Imports Warp without its greeting, and finds the device that it can use."""

import contextlib
import io

import jax

from vlatrace_jax import devices

with contextlib.redirect_stdout(io.StringIO()):
  import warp

  # This also hides its warning of an old driver, which `why_no_gpu` gives.
  warp.config.log_level = warp.LOG_ERROR
  from mujoco import mjx
  from mujoco.mjx.third_party import mujoco_warp

__all__ = ["device", "mjx", "mujoco_warp", "warp", "why_no_gpu"]


def device() -> jax.Device:
  """Returns the first NVIDIA GPU. Beside any other device, Warp uses a CPU."""
  return jax.local_devices(backend=None if devices.on_cuda() else "cpu")[0]


def why_no_gpu() -> str | None:
  """Returns why Warp sees no GPU, or None if it sees one."""
  if warp.is_cuda_available():
    return None
  built_for = warp.get_cuda_toolkit_version()
  driver = warp.get_cuda_driver_version()
  if not built_for:
    return "this build of Warp has no CUDA support"
  if not driver:
    return "Warp finds no NVIDIA driver"
  if driver[0] < built_for[0]:
    return (
      f"Warp is built for CUDA {built_for[0]}, and the NVIDIA driver supports "
      f"only CUDA {driver[0]}.{driver[1]} (update the driver, or install a "
      f"wheel of Warp for CUDA {driver[0]})"
    )
  return "Warp sees no GPU"
