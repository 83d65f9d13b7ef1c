"""The tabletop on MuJoCo's C engine, on a thread pool."""

from mujoco import batch as mujoco_batch
import numpy as np

from vlatrace_jax.envs.tabletop import physics
from vlatrace_jax.envs.tabletop import scene
from vlatrace_jax.system import host


class Simulator:
  """Implements `physics.Simulate` in double precision."""

  def __init__(self, slots: int):
    self._batch = mujoco_batch.Batch(
      scene.model(), slots, nthread=min(slots, host.cores())
    )

  def __call__(
    self, motion: physics.Motion, controls: np.ndarray, active: np.ndarray
  ) -> physics.Motion:
    """Simulates one control step."""
    batch, (slots,) = self._batch, np.nonzero(active)
    fields = [batch.bind(name) for name in motion._fields]
    for field, value in zip(fields, motion, strict=True):
      field[:] = value
    batch.bind("ctrl")[:] = controls
    batch.warning[:] = 0
    failed = np.zeros(len(active), bool)
    try:
      if slots.size:
        batch.step(slots, nstep=scene.SUBSTEPS)
    except mujoco_batch.SimulationError as error:
      failed[error.ids] = True
    # On a bad number MuJoCo warns, resets the scene and carries on.
    failed |= batch.warning.reshape(len(active), -1).any(axis=1)
    return physics.Motion(
      *(np.where(failed[:, None], np.nan, field) for field in fields)
    )
