"""Chooses between the physics engines, and builds one."""

import functools
import importlib.util
import logging

import jax

from vlatrace_jax import devices
from vlatrace_jax import errors
from vlatrace_jax.envs.physics import engine
from vlatrace_jax.envs.physics import mujoco_engine
from vlatrace_jax.envs.physics import trial
from vlatrace_jax.system import host

NAMES = ("mujoco", "warp", "mjx")

_log = logging.getLogger(__name__)


def choose(physics: str) -> str:
  """Resolves `auto`, and refuses an engine that cannot run here."""
  if physics == "auto":
    return _choose_on_gpu() if devices.on_cuda() else "mujoco"
  if physics not in NAMES:
    raise errors.unknown("physics engine", physics, ("auto", *NAMES))
  if physics == "warp":
    _check_warp_runs()
  return physics


def caveats(physics: str) -> list[str]:
  """Returns what results must say of an engine that failed its trial here."""
  if physics == "warp" and devices.on_cuda() and (fault := try_warp()):
    return [f"--physics=warp failed its trial on this GPU ({fault.reason})"]
  return []


def default_slots(physics: str) -> int:
  """Returns a batch size that suits this machine."""
  on_cpu = jax.default_backend() == "cpu"
  if physics == "mujoco":
    if on_cpu:  # Each of the three stages has an episode for every core.
      return max(16, 3 * host.cores())
    return 192 * jax.local_device_count()  # Three batches of a large policy.
  if physics == "mjx":
    return (4 if on_cpu else 64) * jax.local_device_count()
  # Warp pays for idle slots too, and on a CPU gains little from a batch.
  return 256 if devices.on_cuda() else 4


def build(
  physics: str, scene: engine.PhysicsScene, slots: int
) -> engine.Engine:
  """Creates one of `NAMES`. Warp and MJX are slow to import, so they wait."""
  if physics == "warp":
    from vlatrace_jax.envs.physics import warp_engine

    return warp_engine.WarpEngine(scene, slots)
  if physics == "mjx":
    from vlatrace_jax.envs.physics import mjx_engine

    return mjx_engine.MjxEngine(scene, slots)
  return mujoco_engine.MujocoEngine(scene, slots)


@functools.cache
def try_warp() -> trial.Fault | None:
  """Returns what is wrong with Warp's physics on this GPU, if anything is."""
  if not has_warp():
    return trial.Fault("Warp is not installed", can_run=False)
  from vlatrace_jax.envs import warp_setup

  if reason := warp_setup.why_no_gpu():
    return trial.Fault(reason, can_run=False)
  _log.info("Trying Warp on this GPU. The first time, its kernels compile.")
  fault = trial.run(functools.partial(build, "warp"))
  if fault is None and (count := jax.local_device_count()) > 1:
    _log.warning(
      "Warp steps every episode on the first of this process's %d GPUs, so "
      "the others will mostly wait. Give each GPU its own process, with "
      "CUDA_VISIBLE_DEVICES=I and --shard=I/%d.",
      count,
      count,
    )
  return fault


def has_warp() -> bool:
  """Returns whether Warp is installed."""
  return importlib.util.find_spec("warp") is not None


@functools.cache  # A sweep asks several times, and is told why once.
def _choose_on_gpu() -> str:
  if fault := try_warp():
    _log.warning(
      "--physics=auto uses mujoco, on the CPU, and not Warp: %s.", fault.reason
    )
    return "mujoco"
  return "warp"


def _check_warp_runs() -> None:
  if not has_warp():
    raise errors.UserError(
      "--physics=warp needs Warp. Run `pip install 'mujoco-mjx[warp]'`, or use "
      "--physics=mujoco."
    )
  if devices.on_cuda() and (fault := try_warp()) and not fault.can_run:
    raise errors.UserError(
      f"--physics=warp cannot run on this GPU: {fault.reason}. Use "
      "--physics=mujoco, with a new --output_dir if this one was begun on Warp."
    )
