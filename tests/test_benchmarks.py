"""The benchmarks' counting. Nothing here is timed."""

from flax import nnx
import jax
import numpy as np
import pytest

from tests import libero_files
from tests import planted
from tests import toy
from vlatrace_jax import envs
from vlatrace_jax import knockout
from vlatrace_jax import models
from vlatrace_jax import policy
from vlatrace_jax import sites
from vlatrace_jax import sweep
from vlatrace_jax.experiments import cli
from vlatrace_jax.experiments.benchmarks import cka_speed
from vlatrace_jax.experiments.benchmarks import feeding
from vlatrace_jax.experiments.benchmarks import flops
from vlatrace_jax.experiments.benchmarks import full_size
from vlatrace_jax.experiments.benchmarks import padding
from vlatrace_jax.experiments.benchmarks import probes
from vlatrace_jax.experiments.benchmarks import stages
from vlatrace_jax.experiments.benchmarks import sweeps
from vlatrace_jax.models.pi05 import network
from vlatrace_jax.storage import trajectories


def test_flops_count_every_trip_of_nested_loops():
  def inner(x, weights):
    return jax.lax.scan(
      lambda x, w: (jax.jit(jax.numpy.dot)(x, w), None), x, weights
    )

  def outer(x, weights):
    return jax.lax.scan(inner, x, weights)[0]

  assert (
    flops.count(outer, np.ones((2, 5)), np.ones((3, 7, 5, 5)))
    == 21 * 2 * 2 * 5 * 5
  )


def test_flops_count_convolutions():
  def convolve(x, kernel):
    return jax.lax.conv(x, kernel, (1, 1), "VALID")

  spent = flops.count(convolve, np.ones((1, 2, 6, 6)), np.ones((5, 2, 3, 3)))
  assert spent == 2 * (5 * 4 * 4) * (2 * 3 * 3)


def test_a_full_size_call_spends_nothing_on_the_absent_camera():
  def call(weights, inputs, noise, removed):
    context, _ = weights.encode(inputs, sites.Hooks(removed))
    return weights.decode(context, noise, sites.Hooks(removed))

  weights = nnx.eval_shape(
    lambda: network.Network(network.FULL_SIZE, rngs=nnx.Rngs(0))
  )
  inputs = policy.Inputs(
    np.zeros((2, 224, 224, 3), np.uint8), *np.ones((2, 32), np.int32)
  )
  baseline = knockout.none(knockout.Stack(18, 8, frozenset()))
  spent = flops.count(
    call, weights, inputs, np.zeros((10, 32), np.float32), baseline
  )
  # The language model's weights alone, over 544 tokens, cost 2.16 TFLOP.
  assert 2.6e12 < spent <= 2.8e12


@pytest.mark.slow
@libero_files.needed
def test_the_host_benchmark_times_the_feeding_thread_and_the_others(tmp_path):
  options = feeding.write_checkpoint("pi05", tmp_path)
  at_once = feeding.answering_at_once(models.load(tmp_path, **options))
  cost = feeding.measure(envs.load("libero_spatial"), at_once, slots=2, batch=2)
  assert cost.feeding > 0 and cost.elsewhere > 0


@pytest.mark.slow
@libero_files.needed
def test_the_libero_benchmark_opens_its_policy_and_then_the_original(
  capsys,
):
  arguments = ["benchmark", "--parts=libero", "--original_python=missing"]
  assert cli.main(arguments) == 2
  assert "--original_python=missing is not a program" in capsys.readouterr().err


def test_a_call_repeats_a_frame_while_its_actions_have_been_the_same(tmp_path):
  record = planted.record(
    tmp_path, ["a", "b"], lambda *_: "success", tasks=1, trials=1
  )
  planted.save(record)
  for key, third in zip(record.entries, (1.0, 2.0), strict=True):
    actions = np.array([[0], [0], [third], [0], [0], [0]])
    trajectories.write(tmp_path, key, trajectories.Trajectory(actions, None))
  # Each has calls at the steps 0, 2 and 4, and they part after step 2.
  assert sweeps.repeated_share(tmp_path, replan_steps=2) == pytest.approx(2 / 6)


def test_both_sides_of_the_cka_benchmark_compute_the_same():
  assert cka_speed.measure((2, 10, 30)).difference < 1e-5


@pytest.mark.slow
def test_the_memory_benchmark_reports_its_child_and_not_its_parent():
  ballast = np.ones(2**31, np.uint8)
  assert (
    1e8
    < full_size.measure("pi05", "bfloat16", toy.CONFIG).peak_bytes
    < ballast.nbytes
  )


def test_openpis_padding_costs_more_and_changes_no_action():
  padded, ours = padding.measure(toy.CONFIG, "float32").values()
  np.testing.assert_allclose(padded.actions, ours.actions, atol=1e-5)
  assert padded.flops > ours.flops


def test_the_report_benchmarks_folder_reads_as_a_whole_run(tmp_path):
  count = probes.invent_run(tmp_path, trials=1)
  results = sweep.read(tmp_path)
  assert len(results.episodes) == results.summary["episodes"].sum() == count


def test_the_share_of_the_peak_counts_every_device(monkeypatch):
  assert stages.of_peak(1e12) == ""
  monkeypatch.setattr(jax, "default_backend", lambda: "tpu")
  monkeypatch.setattr(jax, "local_device_count", lambda: 4)
  monkeypatch.setattr(stages.devices, "kind", lambda: "TPU v5 lite")
  assert "50.0% of" in stages.of_peak(2 * 197e12)
  monkeypatch.setattr(stages.devices, "kind", lambda: "NVIDIA T4")
  assert "not known" in stages.of_peak(1e12)
