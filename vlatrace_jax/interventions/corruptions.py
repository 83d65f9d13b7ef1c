"""Perturbations of every camera's image: `noise=0.5` and `blur=0.5`."""

import abc
from collections.abc import Callable
import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from vlatrace_jax import devices
from vlatrace_jax import observations
from vlatrace_jax.interventions import base
from vlatrace_jax.interventions import perturbations

# Standard deviations at a severity of 1.
_NOISE_LEVELS = 64.0  # Of 255.
_BLUR_SHARE = 0.04  # Of an image's shorter side.
_MOST_STRETCH = 1.4

# Maps one image in floats, its camera's number and some arrays to another.
_Kernel = Callable[[jax.Array, Any, Any], jax.Array]


class _Corruption(perturbations.Perturbation):
  """Runs one kernel on each image, on the host or on the device."""

  @abc.abstractmethod
  def kernel(self, scene: base.Scene) -> tuple[_Kernel, Any]:
    """Returns the kernel, and its arguments for a frame."""

  def on_frame(
    self, frame: observations.Frame, scene: base.Scene
  ) -> observations.Frame:
    """See `Intervention`. A dataset's cameras may differ in size."""
    kernel, arguments = self.kernel(scene)
    with devices.on_host():
      images = {
        name: np.asarray(_apply(kernel, frame.image(name), number, arguments))
        for number, name in enumerate(frame.images)
      }
    return frame.replace(images=images)

  def on_device(self, scene: base.Scene) -> base.DeviceEdit:
    """See `Intervention`."""
    kernel, arguments = self.kernel(scene)
    return base.DeviceEdit(_over_cameras(kernel), arguments)


class Noise(_Corruption):
  """Adds Gaussian noise to each colour of each pixel, anew for every frame."""

  kind = "noise"

  def kernel(self, scene: base.Scene) -> tuple[_Kernel, Any]:
    """See `_Corruption`."""
    key = self.rng(scene.seed).integers(2**32, size=2, dtype=np.uint32)
    return _add_noise, (key, np.float32(self.severity * _NOISE_LEVELS))


class Blur(_Corruption):
  """Blurs with a Gaussian, which each episode stretches up or across."""

  kind = "blur"

  def kernel(self, scene: base.Scene) -> tuple[_Kernel, Any]:
    """See `_Corruption`."""
    stretch = _MOST_STRETCH ** self.rng(scene.seed[:-1]).uniform(-1, 1)
    shares = self.severity * _BLUR_SHARE * np.array([stretch, 1 / stretch])
    return _blur, shares.astype(np.float32)


@functools.partial(jax.jit, static_argnums=0)
def _apply(
  kernel: _Kernel, image: Any, camera: Any, arguments: Any
) -> jax.Array:
  changed = kernel(image.astype(jnp.float32), camera, arguments)
  return jnp.clip(jnp.round(changed), 0, 255).astype(jnp.uint8)


@functools.cache
def _over_cameras(kernel: _Kernel) -> Callable[[Any, Any, Any], jax.Array]:
  def edit(images: Any, instance_masks: Any, arguments: Any) -> jax.Array:
    del instance_masks
    return jnp.stack(
      [
        _apply(kernel, image, camera, arguments)
        for camera, image in enumerate(images)
      ]
    )

  return edit


def _add_noise(image: jax.Array, camera: Any, arguments: Any) -> jax.Array:
  key_data, deviation = arguments
  with jax.threefry_partitionable(True):  # Whatever the user's settings are.
    key = jax.random.wrap_key_data(key_data, impl="threefry2x32")
    key = jax.random.fold_in(key, camera)
    return image + deviation * jax.random.normal(key, image.shape, jnp.float32)


def _blur(image: jax.Array, camera: Any, shares: Any) -> jax.Array:
  """Blurs by two matrices, so that one program serves every severity."""
  del camera

  def weights(pixels: int, share: jax.Array) -> jax.Array:
    places = jnp.arange(pixels, dtype=jnp.float32)
    deviation = jnp.maximum(share * min(image.shape[:2]), 1e-3)
    return jax.nn.softmax(-0.5 * ((places[:, None] - places) / deviation) ** 2)

  down, across = map(weights, image.shape[:2], shares)
  image = jnp.einsum("yh,hwc->ywc", down, image, precision="highest")
  return jnp.einsum("xw,ywc->yxc", across, image, precision="highest")
