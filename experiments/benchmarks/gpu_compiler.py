"""Runs XLA's GPU compiler without a GPU, in a process of its own.

The compiler is part of JAX's CUDA plugin. Where that is installed, JAX looks
for a GPU at every start and warns if there is none. So an environment that
lacks the plugin is left as it is, and a copy goes into the cache folder.
"""

from collections.abc import Sequence
from importlib import metadata
import logging
import os
import pathlib
import shutil
import subprocess
import sys

import filelock

from vlatrace_jax import errors
from vlatrace_jax.system import files

_ASSEMBLER = "nvidia-cuda-nvcc-cu12==12.9.86"
_PLUGINS = ("jax-cuda12-pjrt", "jax-cuda13-pjrt")


def run(module: str, arguments: Sequence[str]) -> None:
  """Runs a module in a Python that can compile for a GPU, and uses none."""
  if sys.platform != "linux":
    raise errors.UserError("XLA's GPU compiler is released for Linux only.")
  variables = os.environ | {
    "JAX_PLATFORMS": "cpu",
    "JAX_NUM_CPU_DEVICES": "1",
    "JAX_ENABLE_COMPILATION_CACHE": "false",  # Compiling is being timed.
    "VLATRACE_WEIGHT_SHARDS": "",
  }
  if not any(map(_is_installed, _PLUGINS)):
    folders = [os.environ.get("PYTHONPATH"), str(_install())]
    variables["PYTHONPATH"] = os.pathsep.join(filter(None, folders))
  command = [sys.executable, "-m", module, *arguments]
  # The plugin warns again and again that it finds no GPU, at any log level.
  done = subprocess.run(
    command, env=variables, stderr=subprocess.PIPE, text=True, errors="replace"
  )
  if done.returncode:
    sys.stderr.write(done.stderr)
    raise errors.UserError(
      f"XLA's GPU compiler ended with status {done.returncode}; see above. It "
      "needs about 3 GB of memory, and a CUDA plugin of the same version as "
      "jaxlib."
    )


def _is_installed(package: str) -> bool:
  return any(True for _ in metadata.distributions(name=package))


def _install() -> pathlib.Path:
  """Returns a folder with the plugin, which the first call downloads."""
  version = metadata.version("jaxlib")
  python = sys.implementation.cache_tag
  files.make_folder("VLATRACE_CACHE", files.cache_dir())
  folder = files.cache_dir() / f"gpu-compiler-{version}-{python}"
  with filelock.FileLock(f"{folder}.lock"):
    if (folder / "complete").exists():
      return folder
    logging.getLogger(__name__).info(
      "Installing XLA's GPU compiler, 600 MB, in %s.", folder
    )
    shutil.rmtree(folder, ignore_errors=True)
    packages = [f"jax-cuda12-{part}=={version}" for part in ("pjrt", "plugin")]
    pip = [sys.executable, "-m", "pip", "install", "--no-deps", "--no-compile"]
    done = subprocess.run(
      [*pip, f"--target={folder}", *packages, _ASSEMBLER],
      stdin=subprocess.DEVNULL,
      capture_output=True,
      text=True,
      errors="replace",
    )
    if done.returncode:
      lines = done.stderr.strip().splitlines() or [f"status {done.returncode}"]
      raise errors.UserError(
        "XLA's GPU compiler did not install. Check that pip reaches its index, "
        f"or install the `cuda12` extra. Pip's last line: {lines[-1]}"
      )
    (folder / "complete").touch()
  return folder
