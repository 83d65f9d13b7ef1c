"""The checks of `vlatrace doctor`."""

from collections.abc import Callable, Iterator
import contextlib
import pathlib
import time
from typing import NamedTuple

import jax
import numpy as np
from PIL import Image

from vlatrace_jax import devices
from vlatrace_jax import envs
from vlatrace_jax import errors
from vlatrace_jax.envs.libero import sources
from vlatrace_jax.envs.physics import engines
from vlatrace_jax.envs.rendering import messages
from vlatrace_jax.envs.rendering import pool
from vlatrace_jax.system import files
from vlatrace_jax.system import host

_RED_BALL = """<mujoco><worldbody><camera name="eye" pos="0 0 1"/>
<geom size=".2" rgba="1 0 0 1" group="1"/></worldbody></mujoco>"""


class Finding(NamedTuple):
  """The result of one check. A problem's text names its fix."""

  subject: str
  ok: bool
  text: str


def examine(
  libero_root: files.PathLike | None = None,
  robosuite_root: files.PathLike | None = None,
  frame: files.PathLike | None = None,
) -> Iterator[Finding]:
  """Runs every check that the earlier ones leave possible.

  Args:
    libero_root: As for `envs.load`.
    robosuite_root: As for `envs.load`.
    frame: Where to save what LIBERO's two cameras see, as a PNG.

  Yields:
    A finding for each.
  """
  frame_file = None if frame is None else files.user_path("--frame", frame)
  versions = ", ".join(
    f"{name} {version}" for name, version in host.versions().items()
  )
  yield Finding("Packages", True, versions)
  started = _attempt("Devices", check_devices)
  yield started
  if started.ok and devices.on_cuda():
    yield _attempt("Warp", _warp)
  yield _attempt("Cache", _cache)
  needed = [
    _attempt("OpenGL", _opengl),
    _attempt("LIBERO's files", lambda: _copy(sources.LIBERO, libero_root)),
    _attempt(
      "robosuite's files", lambda: _copy(sources.ROBOSUITE, robosuite_root)
    ),
  ]
  yield from needed
  if needed[0].ok and host.has_nvidia_gpu():
    yield _attempt("Rendering on the GPU", _hardware_rendering)
  if all(finding.ok for finding in needed):
    yield _attempt(
      "A LIBERO scene", lambda: _scene(libero_root, robosuite_root, frame_file)
    )
  elif frame_file:
    yield Finding("--frame", False, "Not saved; fix the problems above first.")


def _attempt(subject: str, check: Callable[[], str]) -> Finding:
  try:
    return Finding(subject, True, check())
  except (errors.UserError, OSError) as error:
    return Finding(subject, False, str(error))


def check_devices() -> str:
  """Describes the devices, or raises if JAX cannot use those that there are."""
  install = (
    "Run `pip install 'vlatrace-jax[cuda]'`, or `[cuda12]` if NVIDIA's driver "
    "is older than 580, and unset JAX_PLATFORMS."
  )
  try:
    found = jax.local_devices()
  except (RuntimeError, AssertionError) as error:
    raise errors.UserError(f"JAX cannot start: {error}\n{install}") from None
  if host.has_nvidia_gpu() and found[0].platform == "cpu":
    raise errors.UserError(
      f"There is an NVIDIA GPU, but JAX runs on the CPU. {install}"
    )
  return f"{len(found)} x {found[0].device_kind}; {host.cores()} CPU cores"


def _warp() -> str:
  if not engines.has_warp():
    return "not installed, so LIBERO's physics runs on the CPU"
  if fault := engines.try_warp():
    raise errors.UserError(
      f"{fault.reason}.\n--physics=auto will use mujoco, on the CPU."
    )
  return "sees the GPU, agrees with mujoco and repeats itself"


def _cache() -> str:
  files.make_folder("VLATRACE_CACHE", files.cache_dir())
  return str(files.cache_dir())


def _opengl() -> str:
  visual_scene = messages.VisualScene(xml=_RED_BALL, size=64)
  request = messages.Request(
    camera="eye",
    qpos=np.zeros(0),
    body_pos=np.zeros((0, 3)),
    body_quat=np.zeros((0, 4)),
    sites_shown=np.zeros(0, bool),
  )
  with contextlib.closing(pool.Pool(visual_scene, most_workers=1)) as renderer:
    red, green, _ = renderer.draw([request])[0].rgb[32, 32].tolist()
    found = renderer.describe()
  name = f"{found['backend']}, {found['renderer']}"
  if red < green + 64:
    raise errors.UserError(
      f"{name} draws wrongly. Update the driver, or set MUJOCO_GL=osmesa."
    )
  return name


def _hardware_rendering() -> str:
  renderer = pool.find_backend(pool.requested_backend())["renderer"]
  if pool.is_software(renderer):
    raise errors.UserError(pool.SOFTWARE_ON_A_GPU)
  return renderer


def _copy(project: sources.Project, root: files.PathLike | None) -> str:
  folder = sources.Source(project, root).folder
  problems = []
  for state, paths in zip(
    ("missing", "altered"), project.audit(folder), strict=True
  ):
    # The original's code is run by `settle` alone, and forks of it serve too.
    if paths := [path for path in paths if not path.endswith(".py")]:
      problems.append(f"{len(paths)} {state} in {folder}, such as {paths[0]}.")
  if problems:
    raise errors.UserError("\n".join([*problems, project.fix]))
  return f"as in {project.release}, in {folder}"


def _scene(
  libero_root: files.PathLike | None,
  robosuite_root: files.PathLike | None,
  frame_file: pathlib.Path | None,
) -> str:
  suite = envs.load(
    "libero_spatial", libero_root=libero_root, robosuite_root=robosuite_root
  )
  with contextlib.closing(
    suite.open([0], physics="mujoco", slots=1)
  ) as environment:
    environment.reset(0, 0, 0)
    progress = environment.step(np.zeros((1, 1, 7)), np.ones(1, int))
    images = environment.observe([0], ["main", "wrist"]).images[0]
    started = time.perf_counter()  # The first frames also compile shaders.
    environment.observe([0], ["main"])
    seconds = time.perf_counter() - started
  if frame_file:
    with files.replacing(frame_file) as scratch:
      Image.fromarray(np.concatenate(images, axis=1)).save(scratch, "PNG")
  if progress.diverged[0]:
    raise errors.UserError("Its first step diverged. Reinstall mujoco-mjx.")
  if images.std(axis=(1, 2)).min() < 1:
    raise errors.UserError("Its images are blank. Try MUJOCO_GL=osmesa.")
  return f"steps and renders, in {1000 * seconds:.0f} ms a frame"
