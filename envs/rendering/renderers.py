"""The choice between OpenGL and Warp, for scenes that have meshes."""

from collections.abc import Mapping, Sequence
import importlib.util
from typing import Any, Protocol

from vlatrace_jax import devices
from vlatrace_jax import errors
from vlatrace_jax.envs.rendering import messages
from vlatrace_jax.envs.rendering import pool

NAMES = ("gl", "warp")


class Renderer(Protocol):
  """Draws images of one scene."""

  def draw(
    self, requests: Sequence[messages.Request]
  ) -> list[messages.Rendered]:
    """Returns an image for each request."""

  def describe(self) -> Mapping[str, Any]:
    """Returns what draws, and its time for a frame so far."""

  def close(self) -> None:
    """Frees what it holds."""


def choose(name: str) -> str:
  """Refuses a renderer that does not exist, or is not installed."""
  if name not in NAMES:
    raise errors.unknown("renderer", name, NAMES)
  if name == "warp" and importlib.util.find_spec("warp") is None:
    raise errors.UserError(
      "--renderer=warp needs Warp. Run `pip install 'mujoco-mjx[warp]'`, or "
      "use --renderer=gl."
    )
  return name


def check_ready(name: str) -> None:
  """Raises now if a renderer would fail to start."""
  if name == "gl":
    pool.find_backend(pool.requested_backend())
  elif devices.on_cuda():
    from vlatrace_jax.envs import warp_setup

    if reason := warp_setup.why_no_gpu():
      raise errors.UserError(
        f"--renderer=warp cannot run on this GPU: {reason}. Use --renderer=gl."
      )


def build(
  name: str, scene: messages.VisualScene, most_requests: int
) -> Renderer:
  """Starts one of `NAMES`, to draw up to `most_requests` images at once."""
  if name == "warp":
    from vlatrace_jax.envs.rendering import warp_renderer

    return warp_renderer.Renderer(scene, most_requests=most_requests)
  return pool.Pool(scene, most_workers=most_requests)
