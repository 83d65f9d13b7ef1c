"""Spreads images over worker processes.

A process for each OpenGL context uses every core, keeps EGL apart from CUDA,
and turns a driver's crash into an error that leaves the results whole. One that
stalls is replaced.
"""

from collections.abc import Sequence
import contextlib
import dataclasses
import functools
import logging
from multiprocessing import connection as connection_lib
import os
import pathlib
import socket
import struct
import subprocess
import sys
import tempfile
import threading
import time
from typing import Any

import vlatrace_jax
from vlatrace_jax import errors
from vlatrace_jax.envs.rendering import messages
from vlatrace_jax.system import host

_BACKENDS = ("cgl",) if sys.platform == "darwin" else ("egl", "osmesa")
_SOFTWARE_RENDERERS = ("llvmpipe", "softpipe", "swrast", "swiftshader")
_WORKERS_ON_A_GPU = 4
# How long a worker may take. Starting imports MuJoCo and loads the scene.
_SECONDS_TO_START, _SECONDS_TO_DRAW = 300.0, 60.0
_SECONDS_TO_DIE = 2.0
_MOST_STALLS_IN_A_ROW = 3
_INSTALL = (
  "On Debian or Ubuntu run `apt-get install libosmesa6 libgl1` to render in "
  "software, or install `libegl1` and the GPU driver's EGL library."
)
SOFTWARE_ON_A_GPU = (
  "This machine has a GPU but renders in software, which is many times slower. "
  "Install `libegl1` and the NVIDIA driver's EGL library (in a container, set "
  "NVIDIA_DRIVER_CAPABILITIES=all), and leave MUJOCO_GL unset."
)


_log = logging.getLogger(__name__)

# A request, after its place among those of one `draw`.
_Job = tuple[int, messages.Request]


class _StalledError(errors.UserError):
  """A worker is alive, and does not answer."""

  def __init__(self) -> None:
    super().__init__(
      "The renderer does not answer. Check the machine's load and its OpenGL "
      "driver with `vlatrace doctor`, and run the same command again to go on."
    )


class _Worker:
  """One rendering process.

  Attributes:
    connection: Carries requests to it, and its answers back.
    due: When its answer to the last request is overdue.
    stalls: How many workers in its place have stalled since an image came.
  """

  def __init__(self, backend: str, stalls: int = 0):
    self.stalls, self.due = stalls, 0.0
    self._socket, child_end = socket.socketpair()
    for end in (self._socket, child_end):
      end.setblocking(True)  # Whatever `socket.setdefaulttimeout` says.
    self.connection = connection_lib.Connection(os.dup(self._socket.fileno()))
    self.allow(_SECONDS_TO_START)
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

  def allow(self, seconds: float) -> None:
    """Limits each read and write, since it can stall in mid-message too."""
    self._seconds = seconds
    limit = struct.pack("ll", int(seconds), int(seconds % 1 * 1e6))
    for option in (socket.SO_RCVTIMEO, socket.SO_SNDTIMEO):
      self._socket.setsockopt(socket.SOL_SOCKET, option, limit)

  def send(
    self, request: tuple[messages.VisualScene, bool] | messages.Request
  ) -> None:
    self.due = time.monotonic() + self._seconds
    try:
      self.connection.send(request)
    except BlockingIOError:
      raise _StalledError from None
    except ConnectionError:
      raise self._stopped() from None

  def receive(self) -> Any:
    try:
      return self.connection.recv()
    except BlockingIOError:
      raise _StalledError from None
    except (EOFError, OSError):  # An OSError if it died in mid-message.
      raise self._stopped() from None

  def kill(self) -> None:
    """Ends it, and wakes a thread that waits for it. Any thread may call it."""
    self._process.kill()
    with contextlib.suppress(OSError):  # It may have been closed.
      self._socket.shutdown(socket.SHUT_RDWR)

  def close(self) -> None:
    self.kill()
    self._status()
    self.connection.close()
    self._socket.close()
    self._log.close()

  def _status(self) -> int | None:
    try:
      return self._process.wait(_SECONDS_TO_DIE)
    except subprocess.TimeoutExpired:  # It is stuck inside a driver.
      return None

  def _stopped(self) -> errors.UserError:
    status = self._status()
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
    _log.warning(SOFTWARE_ON_A_GPU)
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
    self._setup = (scene, cull and software)
    self._drawing = threading.Lock()
    self._failure: BaseException | None = None
    self._workers = [_Worker(self._gl["backend"]) for _ in range(count)]
    try:
      self._culls = self._load_scene(self._workers)
    except BaseException:
      self.close()
      raise

  def draw(
    self, requests: Sequence[messages.Request]
  ) -> list[messages.Rendered]:
    """Returns an image for each request."""
    with self._drawing:
      self._check_usable()
      try:
        images = self._draw(requests)
      except BaseException as error:
        # Workers still owe images, which the next call would take for its own.
        self._failure = error
        raise
    self._frames += len(images)
    self._seconds += sum(image.seconds for image in images)
    return images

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
    """Ends the workers. A `draw` on another thread fails at once."""
    self._failure = RuntimeError("The renderer has been closed.")
    for worker in list(self._workers):
      worker.kill()
    with self._drawing:
      while self._workers:
        self._workers.pop().close()

  def _check_usable(self) -> None:
    if self._failure is not None:
      raise self._failure

  def _draw(
    self, requests: Sequence[messages.Request]
  ) -> list[messages.Rendered]:
    # Workers go by their place in the list, which a replacement takes over.
    queues: list[list[_Job]] = [[] for _ in self._workers]
    for index, request in enumerate(requests):
      # A worker is quickest at a series whose last image it drew.
      series = index if request.series is None else request.series
      job = (index, dataclasses.replace(request, series=series))
      queues[series % len(queues)].append(job)
    images: dict[int, messages.Rendered] = {}
    busy: dict[int, _Job] = {}
    while len(images) < len(requests):
      self._hand_out(queues, busy)
      for place, image in self._collect(list(busy)).items():
        index, _ = job = busy.pop(place)
        if image is None:
          self._replace(place)
          queues[place].insert(0, job)
        else:
          images[index] = image
    return [images[index] for index in range(len(requests))]

  def _load_scene(self, workers: Sequence[_Worker]) -> bool:
    """Gives new workers the scene, and returns whether they all cull."""
    for worker in workers:
      worker.receive()
      worker.send(self._setup)
    culls = [worker.receive() for worker in workers]
    for worker in workers:
      worker.allow(_SECONDS_TO_DRAW)
    return all(culls)

  def _hand_out(self, queues: list[list[_Job]], busy: dict[int, _Job]) -> None:
    """Gives each idle worker its next job, or else one of the longest queue."""
    idle = [place for place in range(len(queues)) if place not in busy]
    idle.sort(key=lambda place: len(queues[place]))
    while idle and any(queues):
      place = idle.pop()
      own = queues[place]
      _, request = busy[place] = (
        own.pop(0) if own else max(queues, key=len).pop()
      )
      self._workers[place].send(request)

  def _collect(
    self, places: Sequence[int]
  ) -> dict[int, messages.Rendered | None]:
    """Waits for some busy workers' images. None stands for a stall."""
    workers = {place: self._workers[place] for place in places}
    first_due = min(worker.due for worker in workers.values())
    ready = connection_lib.wait(
      [worker.connection for worker in workers.values()],
      timeout=max(0, first_due - time.monotonic()),
    )
    now = time.monotonic()
    answers: dict[int, messages.Rendered | None] = {}
    for place, worker in workers.items():
      if worker.connection in ready:
        try:
          answers[place], worker.stalls = worker.receive(), 0
        except _StalledError:
          answers[place] = None
      elif worker.due <= now:
        answers[place] = None
    return answers

  def _replace(self, place: int) -> None:
    stalled = self._workers[place]
    stalled.close()
    if stalled.stalls + 1 >= _MOST_STALLS_IN_A_ROW:
      raise _StalledError
    _log.warning(
      "A rendering process drew nothing for %g seconds, and is replaced.",
      _SECONDS_TO_DRAW,
    )
    worker = _Worker(self._gl["backend"], stalls=stalled.stalls + 1)
    self._workers[place] = worker
    self._check_usable()  # Otherwise `close` will find the new one.
    self._load_scene([worker])
