"""What a machine with a GPU does about Warp, with that branch forced."""

import pathlib
import tomllib

import jax
import numpy as np
import pytest

from tests import libero_files
from vlatrace_jax import devices
from vlatrace_jax import envs
from vlatrace_jax import errors
from vlatrace_jax.envs.physics import engines
from vlatrace_jax.envs.physics import mujoco_engine
from vlatrace_jax.envs.physics import trial
from vlatrace_jax.envs.rendering import renderers
from vlatrace_jax.experiments import checkup

warp_setup = pytest.importorskip("vlatrace_jax.envs.warp_setup")


class Unrepeatable(mujoco_engine.MujocoEngine):
  """Each episode is off by the last bits, as with unordered sums."""

  rng = np.random.default_rng(0)

  def step(self, slots, actions):
    return super().step(
      slots, actions + self.rng.normal(0, 1e-9, actions.shape)
    )


class Slippery(mujoco_engine.MujocoEngine):
  def __init__(self, rig, slots):
    rig.model.geom_friction[:, 0] = 1e-4
    super().__init__(rig, slots)


class Overflowing(mujoco_engine.MujocoEngine):
  def step(self, slots, actions):
    return super().step(slots, actions)._replace(diverged=slots == 1)


class Crashing(mujoco_engine.MujocoEngine):
  def step(self, slots, actions):
    raise RuntimeError("Couldn't find output tile sizes")


@pytest.fixture
def gpu(monkeypatch):
  """Pretends that JAX has a GPU. Calling it gives Warp one, and a stand-in."""

  def with_warp_as(stand_in):
    monkeypatch.setattr(warp_setup.warp, "is_cuda_available", lambda: True)
    monkeypatch.setattr(engines, "build", lambda _, *given: stand_in(*given))

  def forget():
    engines.try_warp.cache_clear()
    engines._choose_on_gpu.cache_clear()

  monkeypatch.setattr(devices, "on_cuda", lambda: True)
  monkeypatch.setattr(warp_setup.warp, "is_cuda_available", lambda: False)
  forget()
  yield with_warp_as
  forget()


def doctors_finding():
  return next(
    finding for finding in checkup.examine() if finding.subject == "Warp"
  )


def test_the_cuda_extra_has_warps_version_of_cuda():
  project = pathlib.Path(__file__).parents[1] / "pyproject.toml"
  extras = tomllib.loads(project.read_text())["project"][
    "optional-dependencies"
  ]
  if (toolkit := warp_setup.warp.get_cuda_toolkit_version()) is None:
    pytest.skip("This build of Warp has no CUDA.")
  assert f"jax[cuda{toolkit[0]}]" in extras["cuda"]


def test_an_old_driver_is_named_before_anything_runs(gpu, monkeypatch, caplog):
  warp = warp_setup.warp
  monkeypatch.setattr(warp, "get_cuda_toolkit_version", lambda: (13, 4))
  monkeypatch.setattr(warp, "get_cuda_driver_version", lambda: (12, 4))
  suite = envs.load("libero_goal")
  assert [suite.choose_physics("auto") for _ in range(2)] == ["mujoco"] * 2
  assert caplog.text.count("supports only CUDA 12.4") == 1
  with pytest.raises(errors.UserError, match=r"12\.4.*--physics=mujoco"):
    suite.choose_physics("warp")
  with pytest.raises(errors.UserError, match=r"12\.4.*--renderer=gl"):
    renderers.check_ready("warp")
  assert not doctors_finding().ok


def test_auto_keeps_a_warp_that_passes_its_trial(gpu, caplog):
  gpu(mujoco_engine.MujocoEngine)
  suite = envs.load("libero_goal")
  assert suite.choose_physics("auto") == "warp"
  assert suite.engine_caveats("warp") == []
  assert doctors_finding().ok
  assert not caplog.text


@pytest.mark.parametrize(
  ("stand_in", "reason"),
  [
    (Unrepeatable, "did not repeat"),
    (Slippery, "mm from mujoco's"),
    (Overflowing, "diverged"),
  ],
)
def test_a_faulty_warp_is_not_chosen_and_marks_its_results(
  gpu, caplog, stand_in, reason
):
  gpu(stand_in)
  suite = envs.load("libero_goal")
  assert suite.choose_physics("auto") == "mujoco"
  assert reason in caplog.text
  assert suite.choose_physics("warp") == "warp"
  assert reason in " ".join(suite.engine_caveats("warp"))
  assert suite.engine_caveats("mujoco") == []


def test_a_warp_that_crashes_is_refused(gpu, caplog):
  gpu(Crashing)
  assert engines.choose("auto") == "mujoco"
  assert "tile sizes" in caplog.text
  with pytest.raises(errors.UserError, match="tile sizes"):
    engines.choose("warp")


def test_several_gpus_are_told_that_warp_uses_one(gpu, monkeypatch, caplog):
  gpu(mujoco_engine.MujocoEngine)
  monkeypatch.setattr(jax, "local_device_count", lambda: 8)
  assert engines.choose("auto") == "warp"
  assert "--shard=I/8" in caplog.text


def test_warp_is_deterministic_on_a_gpu(gpu):
  rig, _ = trial._scene()
  options = engines.build("warp", rig, 1)._models.scene.opt._impl
  assert options.deterministic == warp_setup.mujoco_warp.DeterminismType.ALL


@pytest.mark.lengthy
@pytest.mark.parametrize("physics", [libero_files.WARP])
def test_warp_with_a_gpus_options_passes_the_trial(gpu, physics):
  def build(rig, slots):
    return engines.build(physics, rig, slots)

  assert trial.run(build, slots=2) is None
