"""Facts about the machine that we run on."""

import importlib.metadata
import os
import pathlib
import platform

import vlatrace_jax

_PACKAGES = (
  "jax",
  "jaxlib",
  "flax",
  "numpy",
  "mujoco-core",
  "mujoco-mjx",
  "warp-lang",
  "pillow",
  "sentencepiece",
)


def cores() -> int:
  """Returns how many cores this process may use, as under Slurm."""
  if hasattr(os, "sched_getaffinity"):
    return len(os.sched_getaffinity(0))
  return os.cpu_count() or 1


def has_nvidia_gpu() -> bool:
  """Returns whether the machine has one, whether or not JAX can use it."""
  return any(pathlib.Path("/dev").glob("nvidia[0-9]*"))


def versions() -> dict[str, str]:
  """Returns the versions of the installed packages that shape a result."""
  found = {
    "vlatrace-jax": vlatrace_jax.__version__,
    "python": platform.python_version(),
  }
  for package in _PACKAGES:
    for installed in importlib.metadata.distributions(name=package):
      found.setdefault(package, installed.version)
  return found


def describe(packages: dict[str, str]) -> str:
  """Returns what `versions` returned, in a line."""
  return ", ".join(f"{name} {version}" for name, version in packages.items())
