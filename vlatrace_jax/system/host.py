"""Facts about the machine that we run on."""

import importlib.metadata
import os
import pathlib
import platform

import psutil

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
_CGROUPS = pathlib.Path("/sys/fs/cgroup")


def cores() -> int:
  """Returns how many cores this process may use, as under Slurm."""
  if hasattr(os, "sched_getaffinity"):
    return len(os.sched_getaffinity(0))
  return os.cpu_count() or 1


def free_memory() -> int:
  """Returns the bytes that are free, within a container's or a job's limit."""
  free = psutil.virtual_memory().available
  own = pathlib.Path("/proc/self/cgroup")
  lines = own.read_text().splitlines() if own.exists() else []
  groups = [_CGROUPS / line[4:] for line in lines if line.startswith("0::/")]
  for group in [*groups, *(groups[0].parents if groups else ())]:
    file = group / "memory.max"
    if file.exists() and (limit := file.read_text().strip()).isdigit():
      # Its other memory is mostly cached files, which give way.
      statistics = (group / "memory.stat").read_text().splitlines()
      used = dict(line.split() for line in statistics).get("anon", 0)
      free = min(free, int(limit) - int(used))
  return max(free, 0)


def memory() -> int:
  """Returns the bytes that this process has, and could still take."""
  return psutil.Process().memory_info().rss + free_memory()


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
