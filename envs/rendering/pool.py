"""Spreads images over worker processes.

A process for each OpenGL context uses every core, keeps EGL apart from CUDA,
and turns a driver's crash into an error that leaves the results whole.
"""

from collections.abc import Sequence
import dataclasses
import functools
import logging
import multiprocessing
from multiprocessing import connection as connection_lib
import os
import pathlib
import subprocess
import sys
import tempfile
from typing import Any

import vlatrace_jax
from vlatrace_jax import errors
from vlatrace_jax.envs.rendering import messages
from vlatrace_jax.system import host

_BACKENDS = ("cgl",) if sys.platform == "darwin" else ("egl", "osmesa")
_SOFTWARE_RENDERERS = ("llvmpipe", "softpipe", "swrast", "swiftshader")
_WORKERS_ON_A_GPU = 4
_INSTALL = (
  "On Debian or Ubuntu run `apt-get install libosmesa6 libgl1` to render in "
  "software, or install `libegl1` and the GPU driver's EGL library."
)
SOFTWARE_ON_A_GPU = (
  "This machine has a GPU but renders in software, which is many times slower. "
  "Install `libegl1` and the NVIDIA driver's EGL library (in a container, set "
  "NVIDIA_DRIVER_CAPABILITIES=all), and leave MUJOCO_GL unset."
)


class _Worker:
  """One rendering process."""

  def __init__(self, backend: str):
    self.connection, child_end = multiprocessing.Pipe()
    self._log = tempfile.TemporaryFile()  # noqa: SIM115
    package_parent = str(pathlib.Path(vlatrace_jax.__file__).parents[1])
    environment = os.environ | {
      "MUJOCO_GL": backend,
      # The workers already fill the cores; more threads only add overhead.
      "LP_NUM_THREADS": "0",
      "OPENBLAS_NUM_THREADS": "1",
    }
    environment.pop("PYOPENGL_PLATFORM", None)
    if backend != "cgl":
      environment["PYOPENGL_PLATFORM"] = backend
    program = (
      f"import runpy, sys; sys.path.append({package_parent!r}); "
      f"runpy.run_module('{__package__}.worker', run_name='__main__')"
    )
    self._process = subprocess.Popen(
      [sys.executable, "-P", "-c", program, str(child_end.fileno())],
      pass_fds=[child_end.fileno()],
      env=environment,
      stdin=subprocess.DEVNULL,
      stdout=self._log,
      stderr=self._log,
    )
    child_end.close()

  def send(
    self, request: tuple[messages.VisualScene, bool] | messages.Request
  ) -> None:
    try:
      self.connection.send(request)
    except ConnectionError:
      raise self._stopped() from None

  def receive(self) -> Any:
    try:
      return self.connection.recv()
    except (EOFError, ConnectionError):
      raise self._stopped() from None

  def close(self) -> None:
    self._process.kill()
    self._process.wait()
    self.connection.close()
    self._log.close()

  def _stopped(self) -> errors.UserError:
    status = self._process.wait()
    self._log.seek(0)
    lines = self._log.read().decode(errors="replace").splitlines()
    # A traceback ends with its error, which is not indented.
    last_lines = [line for line in lines if line[:1].strip()][-2:]
    cause = [line for line in last_lines if not line.startswith("Traceback")]
    return errors.UserError(
      f"The renderer stopped with status {status}. {' '.join(cause)}".strip()
    )


def is_software(renderer: str) -> bool:
  """Returns whether an OpenGL renderer of this name runs on the CPU."""
  return any(name in renderer.lower() for name in _SOFTWARE_RENDERERS)


def requested_backend() -> str | None:
  """Returns the backend that the user asked for, if any."""
  chosen = os.environ.get("VLATRACE_GL", os.environ.get("MUJOCO_GL", ""))
  return chosen.strip().lower() or None


@functools.cache
def find_backend(requested: str | None) -> dict[str, str]:
  """Returns the `backend`, `renderer` and `version` of the OpenGL to use.

  Args:
    requested: A backend, or None for the first that works, hardware first.
  """
  if requested is not None and requested not in _BACKENDS:
    raise errors.unknown("headless MUJOCO_GL", requested, _BACKENDS)
  working, failures = {}, {}
  for backend in sorted(_BACKENDS, key=lambda name: name != requested):
    worker = _Worker(backend)
    try:
      working[backend] = found = {"backend": backend, **worker.receive()}
    except errors.UserError as error:
      failures[backend] = f"{backend}: {error}"
      continue
    finally:
      worker.close()
    if backend == requested or not is_software(found["renderer"]):
      break
  if requested in failures and working:
    raise errors.UserError(
      f"MUJOCO_GL={failures[requested]}\nMUJOCO_GL={next(iter(working))} works "
      "on this machine; set that, or unset it."
    )
  if not working:
    reasons = "\n".join(failures.values())
    raise errors.UserError(f"No headless OpenGL works.\n{reasons}\n{_INSTALL}")
  # In software, the last is OSMesa, which drew the images that we match.
  found = list(working.values())[-1]
  if is_software(found["renderer"]) and host.has_nvidia_gpu():
    logging.getLogger(__name__).warning(SOFTWARE_ON_A_GPU)
  return found


class Pool:
  """Draws images of one scene."""

  def __init__(
    self, scene: messages.VisualScene, *, most_workers: int, cull: bool = True
  ):
    """Starts the workers.

    Args:
      scene: What they draw.
      most_workers: How many requests there may be at once.
      cull: Whether software may skip what cannot show, for the same images in
        less time. A GPU is quicker without.
    """
    self._gl = find_backend(requested_backend())
    count = min(most_workers, host.cores())
    software = is_software(self._gl["renderer"])
    if not software:
      count = min(count, _WORKERS_ON_A_GPU)
    self._frames, self._seconds = 0, 0.0
    self._workers = [_Worker(self._gl["backend"]) for _ in range(count)]
    try:
      for worker in self._workers:
        worker.receive()
        worker.send((scene, cull and software))
      culls = [worker.receive() for worker in self._workers]
      self._culls = all(culls)
    except BaseException:
      self.close()
      raise

  def draw(
    self, requests: Sequence[messages.Request]
  ) -> list[messages.Rendered]:
    """Returns an image for each request."""
    images: dict[int, messages.Rendered] = {}
    queues: dict[_Worker, list[tuple[int, messages.Request]]]
    queues = {worker: [] for worker in self._workers}
    for index, request in enumerate(requests):
      # A worker is quickest at a series whose last image it drew.
      series = index if request.series is None else request.series
      worker = self._workers[series % len(self._workers)]
      queues[worker].append(
        (index, dataclasses.replace(request, series=series))
      )
    idle = list(self._workers)
    busy: dict[Any, tuple[_Worker, int]] = {}
    while len(images) < len(requests):
      idle.sort(key=lambda worker: len(queues[worker]))
      while idle and any(queues.values()):
        worker = idle.pop()
        if queues[worker]:
          index, request = queues[worker].pop(0)
        else:
          index, request = max(queues.values(), key=len).pop()
        worker.send(request)
        busy[worker.connection] = (worker, index)
      for ready in connection_lib.wait(list(busy)):
        worker, index = busy.pop(ready)
        images[index] = worker.receive()
        idle.append(worker)
    self._frames += len(images)
    self._seconds += sum(image.seconds for image in images.values())
    return [images[index] for index in range(len(requests))]

  def describe(self) -> dict[str, Any]:
    """Returns which OpenGL is in use, and its time for a frame so far."""
    seconds_per_frame = self._seconds / self._frames if self._frames else None
    return {
      **self._gl,
      "software": is_software(self._gl["renderer"]),
      "culls": self._culls,
      "workers": len(self._workers),
      "seconds_per_frame": seconds_per_frame,
    }

  def close(self) -> None:
    """Ends the workers."""
    while self._workers:
      self._workers.pop().close()
