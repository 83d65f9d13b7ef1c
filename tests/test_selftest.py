"""`vlatrace selftest` passes here, and fails for each fault that is planted."""

import json
import shutil

import jax
import numpy as np
import pytest

from tests import cases
from tests import libero_files
from tests import toy
from vlatrace_jax import cka
from vlatrace_jax import fused_attention
from vlatrace_jax import precision
from vlatrace_jax.envs.physics import engines
from vlatrace_jax.envs.physics import mujoco_engine
from vlatrace_jax.envs.rendering import pool
from vlatrace_jax.experiments import cli
from vlatrace_jax.experiments.benchmarks import random_policies
from vlatrace_jax.experiments.benchmarks import stages
from vlatrace_jax.experiments.selftests import checking
from vlatrace_jax.experiments.selftests import libero
from vlatrace_jax.experiments.selftests import policies
from vlatrace_jax.experiments.selftests import record
from vlatrace_jax.experiments.selftests import speed
from vlatrace_jax.experiments.selftests import tabletop
from vlatrace_jax.models import named_weights


@pytest.fixture
def selftest(tmp_path):
  """Runs some checks, and returns the exit status and the results by name."""

  def run(checks, *flags):
    line = ["selftest", f"--checks={checks}", f"--output_dir={tmp_path}"]
    status = cli.main([*line, *flags])
    report = json.loads((tmp_path / "selftest.json").read_text())
    assert report["format_version"] == 1
    assert report["passed"] == (status == 0)
    assert report["machine"]["versions"]["jax"] == jax.__version__
    return status, {result["name"]: result for result in report["checks"]}

  return run


def over_limit(result):
  return [item["name"] for item in result["measurements"] if not item["passed"]]


@pytest.mark.parametrize(
  "checks",
  [
    "devices,attention,cka",
    pytest.param("policies", marks=pytest.mark.slow),
    pytest.param("tabletop", marks=pytest.mark.slow),
    pytest.param("renderer,physics/mujoco", marks=libero_files.needed),
    cases.lengthy("physics"),
  ],
)
def test_it_passes_on_a_cpu(selftest, checks):
  status, results = selftest(checks)
  assert status == 0
  for name, result in results.items():
    expected = "skipped" if name.endswith("/fused") else "passed"
    assert result["status"] == expected, name
    assert result["measurements"] or name.endswith(("/fused", "devices"))


def test_one_wrong_weight_fails_and_the_other_checks_go_on(
  selftest, monkeypatch, capsys
):
  hold = named_weights.hold

  def with_one_value_off(name, weight, shards):
    if name == "expert/down":
      weight[3, 5, 7] += 0.1
    return hold(name, weight, shards)

  monkeypatch.setattr(named_weights, "hold", with_one_value_off)
  status, results = selftest("policies/pi05/float32,cka")
  assert status == 1
  assert over_limit(results["policies/pi05/float32"]) == ["error of actions"]
  assert results["cka"]["status"] == "passed"
  assert "FAILED  policies/pi05/float32" in capsys.readouterr().out


@pytest.mark.parametrize("dtype", precision.DTYPES)
@pytest.mark.parametrize("family", policies.FAMILIES)
def test_the_limits_notice_an_ignored_knockout_and_a_nan(family, dtype):
  stored = checking.read_stored("policies")
  right = {name: stored[f"{family}_{name}"] for name in ("states", "actions")}

  def passes(found):
    return all(item.passed for item in policies.compare(family, dtype, found))

  assert passes(right)
  for ignored in ([0, 0, 2], [0, 1, 0]):
    assert not passes({name: values[ignored] for name, values in right.items()})
  assert not passes({name: values * np.nan for name, values in right.items()})


def test_products_rounded_as_by_tf32_fail(selftest, monkeypatch):
  einsum = precision.einsum

  def rounding(subscripts, x, weight):
    return einsum(subscripts, jax.lax.reduce_precision(x, 8, 10), weight)

  monkeypatch.setattr(precision, "einsum", rounding)
  jax.clear_caches()
  _, results = selftest("attention/siglip")
  jax.clear_caches()
  assert over_limit(results["attention/siglip"]) == ["error in float32"]


@pytest.mark.slow
def test_the_fused_kernel_is_checked_where_there_is_one(selftest, monkeypatch):
  monkeypatch.setattr(fused_attention.devices, "on_cuda", lambda: True)
  kernel, calls = jax.nn.dot_product_attention, []

  def stand_in(*arguments, mask, implementation):
    calls.append(implementation)
    return kernel(*arguments, mask=mask)

  monkeypatch.setattr(jax.nn, "dot_product_attention", stand_in)
  status, results = selftest("policies/openvla_oft/fused")
  fused_attention._agrees.cache_clear()
  assert status == 0 and set(calls) == {"cudnn"}
  assert results["policies/openvla_oft/fused"]["measurements"]


def test_a_crash_and_a_nan_are_failures_in_a_readable_report(
  selftest, monkeypatch
):
  monkeypatch.setattr(cka, "pairwise", lambda _: np.nan)
  monkeypatch.setattr(tabletop.envs, "load", lambda _: 1 / 0)
  status, results = selftest("cka,tabletop/images,devices")
  assert status == 1
  assert results["cka"]["measurements"][0]["value"] is None
  assert results["cka"]["status"] == "failed"
  assert "ZeroDivisionError" in results["tabletop/images"]["traceback"]
  assert results["devices"]["status"] == "passed"


@libero_files.needed
@pytest.mark.parametrize(
  ("fault", "noticed_by"),
  [
    ("darker", "mean error in grey levels"),
    ("hole", "error in the worst patch"),
  ],
)
def test_a_wrong_image_fails(selftest, monkeypatch, fault, noticed_by):
  draw = pool.Pool.draw

  def wrongly(renderer, requests):
    images = draw(renderer, requests)
    for image in images:
      if fault == "darker":
        image.rgb[:] = 0.95 * image.rgb
      else:
        image.rgb[64:80, 64:80] = 0
    return images

  monkeypatch.setattr(pool.Pool, "draw", wrongly)
  status, results = selftest("renderer")
  assert status == 1
  assert over_limit(results["renderer"]) == [noticed_by]


@libero_files.needed
def test_an_engine_that_does_not_repeat_fails(selftest, monkeypatch):
  step, rng = mujoco_engine.MujocoEngine.step, np.random.default_rng(0)

  def unsteadily(engine, slots, actions):
    return step(engine, slots, actions + rng.normal(0, 1e-7, actions.shape))

  monkeypatch.setattr(mujoco_engine.MujocoEngine, "step", unsteadily)
  status, results = selftest("physics/mujoco")
  assert status == 1
  assert over_limit(results["physics/mujoco"]) == ["mm between repeats"]


def test_a_sweep_that_does_not_repeat_fails(selftest, monkeypatch):
  stored, rng = checking.read_stored("tabletop"), np.random.default_rng(0)

  def unsteady_sweep():
    hands = stored["hands"]
    return {**stored, "hands": hands + rng.normal(0, 2e-5, hands.shape)}

  monkeypatch.setattr(tabletop, "run_sweep", unsteady_sweep)
  status, results = selftest("tabletop/sweep,tabletop/repeat")
  assert status == 1
  assert [result["status"] for result in results.values()] == [
    "passed",
    "failed",
  ]


def test_checks_that_cannot_run_are_never_a_pass(selftest, monkeypatch):
  for variable in ("LIBERO_ROOT", "ROBOSUITE_ROOT"):
    monkeypatch.delenv(variable, raising=False)
  status, results = selftest("renderer,speed")
  assert status == 1
  assert {result["status"] for result in results.values()} == {"skipped"}
  assert selftest("renderer,devices")[0] == 0
  _, results = selftest("renderer", "--libero_root=nowhere")
  assert results["renderer"]["status"] == "failed"


def test_an_unknown_check_is_refused(tmp_path, capsys):
  line = ["selftest", "--checks=physic", f"--output_dir={tmp_path}/new"]
  assert cli.main(line) == 2
  assert "Did you mean 'physics'" in capsys.readouterr().err
  assert not (tmp_path / "new").exists()


def test_damaged_stored_values_fail_until_recorded_again(
  selftest, monkeypatch, tmp_path
):
  folder = shutil.copytree(checking.STORED, tmp_path / "stored")
  monkeypatch.setattr(checking, "STORED", folder)
  (folder / "cka.npz").write_bytes((folder / "cka.npz").read_bytes()[:99])
  assert "damaged" in selftest("cka")[1]["cka"]["notes"][0]
  np.savez(folder / "cka.npz", format_version=2)
  assert "version 2" in selftest("cka")[1]["cka"]["notes"][0]
  record.record(["cka"])
  assert selftest("cka")[0] == 0


@pytest.mark.slow
@libero_files.needed
def test_speed_is_measured_on_each_engine(selftest, monkeypatch):
  build = engines.build
  small = (lambda: random_policies.pi05(toy.CONFIG, "float32"), 1e6)
  monkeypatch.setattr(speed, "FULL_SIZE", {"pi05": small})
  monkeypatch.setattr(random_policies, "_MOST_WEIGHTS_ON_THE_HOST", 0)
  monkeypatch.setattr(jax, "default_backend", lambda: "tpu")
  monkeypatch.setattr(stages.devices, "kind", lambda: "TPU v4")
  monkeypatch.setattr(engines, "default_slots", lambda _: 1)
  monkeypatch.setattr(
    engines, "build", lambda _, *given: build("mujoco", *given)
  )
  status, results = selftest("speed")
  assert status == 0
  figures = [item["name"] for item in results["speed/pi05"]["measurements"]]
  assert figures[1:] == ["steps a second on mujoco", "steps a second on mjx"]
  notes = " ".join(results["speed/pi05"]["notes"])
  for expected in ("of the bfloat16 peak", "rendering", "is the fastest"):
    assert expected in notes


@libero_files.needed
def test_the_stored_episode_holds_its_object():
  positions = checking.read_stored("libero")["positions"]
  start = libero.load_suite(checking.Options()).start(libero.TASK, 0)
  hand, cookies = positions[0], positions[3]
  assert np.linalg.norm(hand - cookies) < 0.01
  assert cookies[2] > start.qpos[25] + 0.1
