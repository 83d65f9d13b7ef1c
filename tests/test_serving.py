"""The server over both protocols, with small clients on loopback."""

import base64
from concurrent import futures
import contextlib
import dataclasses
import io
import json
import pickle
import re
import socket
import urllib.request

import msgpack
import numpy as np
from PIL import Image
import pytest
import websockets

from tests import clients
from tests import disks
from tests import families
from tests import own
from vlatrace_jax import errors
from vlatrace_jax import sweep
from vlatrace_jax.experiments import cli
from vlatrace_jax.experiments import command
from vlatrace_jax.experiments.benchmarks import serving
from vlatrace_jax.models import base
from vlatrace_jax.report import page
from vlatrace_jax.runs import tables
from vlatrace_jax.runtime import acting
from vlatrace_jax.serving import adapters
from vlatrace_jax.serving import server
from vlatrace_jax.serving import wire
from vlatrace_jax.storage import store

KEYS = ("observation/image", "observation/wrist_image")
CAMERAS = ("agentview", "wrist")
STATE = np.linspace(0, 1, 8)


@pytest.fixture(scope="module")
def actor(policy):
  return acting.Actor(policy, clients.LOCAL.policy_batch_size)


@pytest.fixture(autouse=True)
def _trace_once(monkeypatch, policy, actor):
  """Lets every server of the usual policy share one traced program."""
  new = acting.Actor

  def shared(given, size, **options):
    return actor if given is policy else new(given, size, **options)

  monkeypatch.setattr(acting, "Actor", shared)


def in_process(actor, images, label="baseline", moment=(0, "libero", 0, 0, 0)):
  text = "open the drawer"
  query = families.query_of(actor.policy, label, text, images, STATE, moment)
  return actor.act([query])[0]


def request(seed=0, **more):
  images = dict(zip(KEYS, clients.pictures(seed), strict=True))
  return (
    images | {"observation/state": STATE, "prompt": "open the drawer"} | more
  )


def openpi(policy, label="baseline", **options):
  options = dataclasses.replace(clients.LOCAL, **options)
  return server.openpi(adapters.adapt(policy), label, options)


def vla_eval(policy, folder, labels=("baseline",), options=None, **more):
  adapter = adapters.adapt(policy, "libero_spatial", max_steps=7)
  more = {"tasks": [0], "trials": 1, "report": False} | more
  options = dataclasses.replace(clients.LOCAL, **options or {})
  return server.vla_eval(
    adapter, options, conditions=labels, output_dir=folder, **more
  )


def test_served_chunks_are_the_in_process_ones(policy, actor):
  label, images = "gen_no_text@1w1", clients.pictures()
  with openpi(policy, label, seed=3) as served:
    first, second = clients.Openpi(served), clients.Openpi(served)
    assert first.metadata["condition"] == label
    replies = [it.ask(request())["actions"] for it in (first, first, second)]
    named = second.ask(request(task=2, trial=5))["actions"]
    floats = {
      key: np.minimum(1, (np.moveaxis(request()[key], 2, 0) + 0.5) / 255)
      for key in KEYS
    }
    as_openpi_takes = clients.Openpi(served).ask(request(**floats))["actions"]
  for reply, replan in zip(replies, [0, 1, 0], strict=True):
    moment = (3, "libero", 0, 0, replan)
    np.testing.assert_array_equal(
      reply, in_process(actor, images, label, moment)
    )
  assert replies[0].shape == (10, 7) and (replies[0] != replies[1]).any()
  moment = (3, "libero", 2, 5, 0)
  np.testing.assert_array_equal(named, in_process(actor, images, label, moment))
  np.testing.assert_array_equal(as_openpi_takes, replies[0])
  moment = (3, "libero", 0, 0, 0)
  for other in [(images[:, ::-1, ::-1], label), (images, "baseline")]:
    assert abs(replies[0] - in_process(actor, *other, moment)).max() > 1e-4


def test_32_clients_each_get_their_own_replies(policy, actor):
  def talk(number):
    client = clients.Openpi(served)
    # Its neighbours in a batch must not notice a request that fails there.
    bad = client.ask(request(**{"observation/state": STATE[:3]}))
    return bad, [client.ask(request(number))["actions"] for _ in range(2)]

  with openpi(policy) as served, futures.ThreadPoolExecutor(32) as pool:
    answers = list(pool.map(talk, range(32)))
  assert served.mean_batch > 1
  for number, (bad, chunks) in enumerate(answers):
    assert "state has shape (3,)" in bad
    for replan, chunk in enumerate(chunks):
      moment = (0, "libero", 0, 0, replan)
      expected = in_process(actor, clients.pictures(number), moment=moment)
      np.testing.assert_array_equal(chunk, expected)


def test_a_mask_and_the_heatmap_lie_where_the_client_has_them(policy, actor):
  attention = sweep.Attention()
  with openpi(policy, "target_black", attention=attention) as served:
    client = clients.Openpi(served)
    assert "need instance masks" in client.ask(request())
    for change, message in [
      ({"targets": ["cup"]}, "Unknown target 'cup'"),
      ({"targets": []}, "must name one or more"),
      ({"instances": ["background", "marker"]}, "names only 2"),
      (clients.with_masks(KEYS, (16, 32)), "its image's size"),
    ]:
      assert message in client.ask(request(**clients.with_masks(KEYS) | change))
    reply = client.ask(request(**clients.with_masks(KEYS)))
  images = clients.pictures()
  images[:, 2:10, -10:-2] = 0
  np.testing.assert_allclose(
    reply["actions"], in_process(actor, images), atol=1e-6
  )
  weights, roles, heatmaps = reply["attention"].values()
  np.testing.assert_allclose(weights.sum(axis=1), 1, atol=1e-5)
  wrist = weights[:, np.array(roles) == "wrist_image"]
  np.testing.assert_array_equal(heatmaps[:, 1], wrist.reshape(3, 2, 2))


class _Marker:
  """Shows whether it has been unpickled."""

  def __init__(self, file):
    self.file = file

  def __reduce__(self):
    return self.file.touch, ()


def test_bad_messages_are_refused_while_others_carry_on(policy, tmp_path):
  pickled = pickle.dumps(_Marker(tmp_path / "ran"))
  Image.new("RGB", (4000, 8)).save(wide := io.BytesIO(), "PNG")

  def image(**fields):
    return request(**{KEYS[0]: {"__ndarray__": True, **fields}})

  with openpi(policy, max_message_mb=1) as served:
    good, bad = clients.Openpi(served), clients.Openpi(served)
    for frame, message in [
      ("hello", "is text"),
      (b"", "not valid msgpack"),
      (b"\xc1", "not valid msgpack"),
      (pickled, "not valid msgpack"),
      (b"\x91" * 5000, "not valid msgpack"),
      (msgpack.packb([[[]] * 5000] * 5), "too many lists"),
      (msgpack.packb([1, 2]), "not a map"),
      (msgpack.packb({"state": 1}), "has no 'observation/image'"),
    ]:
      assert message in bad.send(frame)
    for observation, message in [
      (image(data=pickled, dtype="|O", shape=[1]), "plain numbers"),
      (image(data=b"12", dtype="|u1", shape=[10**9] * 3), "do not fill"),
      (image(__image__=True, data=pickled), "no PNG or JPEG"),
      (image(__image__=True, data=wide.getvalue()), "at most 2048"),
      (request(**{KEYS[0]: np.zeros((32, 32), "u1")}), "must be uint8"),
      (request(**{KEYS[0]: np.full((32, 32, 3), 9.0)}), "must be uint8"),
      (request(**{KEYS[0]: np.zeros((16, 16, 3), "u1")}), "one size"),
      (request(**{"observation/state": STATE * np.nan}), "finite"),
      (request(prompt=7), "must be a text"),
    ]:
      assert message in bad.ask(observation)
    first = bad.ask(request())["actions"]  # No refusal has used up its noise.
    with pytest.raises(websockets.ConnectionClosed, match="exceeds limit"):
      bad.send(bytes(2**20 + 1))
    np.testing.assert_array_equal(good.ask(request())["actions"], first)
  assert not (tmp_path / "ran").exists()


def test_damaged_bytes_only_ever_raise_a_refusal():
  rng, message = np.random.default_rng(0), {"a": STATE, "b": [["x", "y"]]}
  sound, refused = np.frombuffer(wire.pack(message), np.uint8), 0
  for _ in range(3000):
    frame = sound.copy()
    frame[rng.integers(len(frame), size=2)] = rng.integers(256, size=2)
    try:
      fields = wire.unpack(frame.tobytes())
      assert fields.vector("a").shape == (8,) and fields.rows("b")
    except errors.UserError:
      refused += 1
  assert 1000 < refused < 3000


def test_only_the_key_opens_the_door(policy):
  basic = base64.b64encode(b"any:secret").decode()
  with openpi(policy, api_key="secret") as served:
    assert served.address == f"ws://127.0.0.1:{served.port}"
    for given in [None, "Api-Key wrong", "Api-Key ", "Basic ?", "secret"]:
      headers = {"Authorization": given} if given else {}
      with pytest.raises(websockets.InvalidStatus, match="401") as refusal:
        clients.Openpi(served, additional_headers=headers)
      assert b"API key is missing or wrong" in refusal.value.response.body
    for given in ["Api-Key secret", f"Basic {basic}"]:
      client = clients.Openpi(
        served, additional_headers={"Authorization": given}
      )
      assert "actions" in client.ask(request())
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with direct.open(f"http://127.0.0.1:{served.port}/healthz") as health:
      assert health.read() == b"OK\n"


def test_episodes_keep_their_own_queue_noise_and_condition(
  policy, actor, tmp_path
):
  labels = ["baseline", "gen_no_image"]
  with vla_eval(policy, tmp_path, labels, tasks=[0, 3], trials=2) as served:
    starts = [(3, 1), (3, 1), (0, 0)]
    workers = [clients.VlaEval(served) for _ in starts]
    assert workers[0].hello["observation_params"]["quat_no_antipodal"]
    for worker, start in zip(workers, starts, strict=True):
      worker.start(clients.libero_task(*start))
      worker.ask("hello", {})
    replies = [
      [it.act(clients.observation(CAMERAS, step))["actions"] for it in workers]
      for step in range(7)
    ]
    for worker, success in zip(workers, [True, False, False], strict=True):
      worker.end(success)
  for number, label in enumerate([*labels, "baseline"]):
    chunks = [
      in_process(
        *(actor, clients.pictures(5 * replan), label),
        (0, "libero_spatial", *starts[number], replan),
      )[:5]
      for replan in range(2)
    ]
    got = np.array(replies)[:, number]
    np.testing.assert_array_equal(got, np.concatenate(chunks)[:7])
  rows = served.results.episodes[["condition", "task", "outcome", "steps"]]
  assert rows.values.tolist() == [
    ["baseline", 0, "failure", 7],
    ["baseline", 3, "success", 7],
    ["gen_no_image", 3, "failure", 7],
  ]
  assert served.results.summary.empty  # No cell is complete.


def test_broken_episodes_are_errors_and_not_failures(policy, tmp_path):
  seen = clients.observation(CAMERAS)

  def begun(trial):
    client = clients.VlaEval(served)
    client.start(clients.libero_task(0, trial))
    assert "actions" in client.act(seen)
    return client

  with vla_eval(policy, tmp_path, trials=7) as served:
    begun(0).socket.close()
    begun(1).socket.socket.shutdown(socket.SHUT_RDWR)  # As if it were killed.
    begun(2).play(clients.libero_task(0, 3), seen, 7)
    assert "finite" in begun(4).act(seen | {"states": [1.0]})["error"]
    begun(5).end("yes")
    client = begun(6)
    client.tell("episode_end", {"metrics": {"success": True}, "steps": 9})
    clients.until(lambda: len(store.read(tmp_path).entries) == 7)
  assert served.results.episodes["error"].tolist() == [
    *["client disconnected"] * 2,
    *("client gave the episode up", "", "request refused"),
    "malformed episode_end",
    "client did not execute the actions that it was sent",
  ]
  (row,) = served.results.summary.itertuples()
  assert (row.episodes, row.successes, row.errors) == (1, 0, 6)


def test_a_refused_start_costs_no_episode(policy, tmp_path):
  seen, task = clients.observation(CAMERAS), clients.libero_task()
  with vla_eval(policy, tmp_path, ["baseline", "target_black"]) as served:
    client = clients.VlaEval(served)
    assert "episode_start first" in client.act(seen)["error"]
    assert "Unknown message type" in client.ask("reset", {})["error"]
    assert "version 1" in client.ask("hello", {"protocol_version": 2})["error"]
    for change, message in [
      ({}, "need instance masks"),  # Even before the baseline.
      ({"task_id": 1}, "not in this sweep"),
      ({"episode_idx": 1}, "not in this sweep"),
      ({"suite": "libero_goal"}, "one for each --suite"),
      ({"task_id": "0"}, "whole number"),
      ({"condition": "prefill"}, "Unknown condition"),
    ]:
      client.start(task | change)
      assert message in client.act(seen)["error"]
    assert not store.read(tmp_path).entries
    client.play(task | {"condition": "baseline"}, seen, 2)
    for change, message in [
      ({"condition": "baseline"}, "already"),
      ({"name": "another task"}, "does not start as it did"),
    ]:
      client.start(task | change)
      assert message in client.act(seen)["error"]
  assert served.results.episodes["condition"].tolist() == ["baseline"]
  assert any("an ending of its own" in it for it in served.results.notes)


def test_a_stopped_sweep_goes_on_where_it_was(policy, tmp_path):
  seen, task = clients.observation(CAMERAS), clients.libero_task()
  labels, keyed = ["baseline", "prefill"], {"api_key": "secret"}
  with vla_eval(policy, tmp_path, labels) as served:
    client = clients.VlaEval(served)
    client.play(task, seen, 3, success=True)
    client.start(task)
    before = client.act(seen)["actions"]
  with vla_eval(policy, tmp_path, labels, keyed) as served:
    (entry,) = json.loads(served.client_config.read_text())["benchmarks"]
    assert "secret" not in served.client_config.read_text()
    assert entry["params"]["condition"] == "prefill"
  with vla_eval(policy, tmp_path, labels) as served:
    client = clients.VlaEval(served)
    after = client.play(task, seen, 7)[0]["actions"]
    client.socket.close()
    served.wait(linger=0)
  np.testing.assert_array_equal(before, after)
  assert served.results.summary["successes"].tolist() == [1, 0]
  with (
    pytest.raises(errors.UserError, match="seed is 1 now and was 0"),
    vla_eval(policy, tmp_path, labels, {"seed": 1}),
  ):
    pass
  with vla_eval(policy, tmp_path, labels) as served:
    assert served.client_config is None


@pytest.mark.parametrize("fault", ["journal", "manifest"])
def test_an_episode_that_a_full_disk_lost_can_be_played_again(
  policy, tmp_path, monkeypatch, caplog, fault
):
  seen = clients.observation(CAMERAS)
  with vla_eval(policy, tmp_path, trials=2) as served:
    client = clients.VlaEval(served)
    with disks.filling_up(after=40), monkeypatch.context() as patch:
      if fault == "manifest":
        patch.setattr(store.Writer, "save_manifest", disks.refuse)
      client.play(clients.libero_task(0, 0), seen, 3)  # It ends early.
    assert "trial 0 under baseline could not be stored" in caplog.text
    assert not store.read(tmp_path).entries
    client.play(clients.libero_task(0, 1), seen, 7)
    client.play(clients.libero_task(0, 0), seen, 3, success=True)
    client.socket.close()
    assert len(store.read(tmp_path).entries) == 2
    served.wait(linger=0)
  results = sweep.read(tmp_path)
  assert results.episodes["outcome"].tolist() == ["success", "failure"]
  assert any("an ending of its own" in note for note in results.notes)


def test_a_server_outlives_tables_that_it_cannot_write(
  policy, tmp_path, monkeypatch
):
  with vla_eval(policy, tmp_path) as served:
    client = clients.VlaEval(served)
    client.play(clients.libero_task(), clients.observation(CAMERAS), 7)
    with monkeypatch.context() as patch:
      patch.setattr(tables, "publish", disks.refuse)
      assert served._ledger.books.publish_if_due() is None
  assert len((tmp_path / store.EPISODES).read_text().splitlines()) == 2


@pytest.mark.parametrize("shape", [(8, 2048), (2048, 8)])
def test_the_narrowest_images_are_served(policy, tmp_path, shape):
  with vla_eval(policy, tmp_path) as served:
    client = clients.VlaEval(served)
    seen = clients.observation(CAMERAS, shape=shape)
    replies = client.play(clients.libero_task(), seen, 7)
  assert np.isfinite([reply["actions"] for reply in replies]).all()
  assert served.results.episodes["outcome"].tolist() == ["failure"]
  white = np.full((*shape, 3), 255, np.uint8)
  for resized in (
    base.resize_with_pad(white, 224),
    base.resize_as_torch(white[None], 224, centred=True),
  ):
    assert (resized == 255).sum() == 224 * 3  # One line of pixels.


def test_the_log_has_the_traceback_of_a_failure(
  policy, tmp_path, monkeypatch, capsys
):
  def broken_reader(*_):
    raise ZeroDivisionError("deep inside")

  command.set_up_log()
  seen, task = clients.observation(CAMERAS), clients.libero_task()
  with vla_eval(policy, tmp_path) as served:
    client = clients.VlaEval(served)
    for method in ("identify", "hand"):  # At the start, and at a step.
      with monkeypatch.context() as patch:
        patch.setattr(served._ledger.adapter, method, broken_reader)
        client.start(task)
        assert "ZeroDivisionError. Its log" in client.act(seen)["error"]
      log = capsys.readouterr().err
      assert "in broken_reader" in log and "deep inside" in log
    assert "actions" in client.play(task, seen, 7)[-1]


def test_localization_over_the_wire(policy, tmp_path, monkeypatch):
  monkeypatch.setattr(page, "_save_figure", lambda *_: [])
  seen, task = clients.observation(CAMERAS, masks=True), clients.libero_task()
  with vla_eval(policy, tmp_path) as served:
    clients.VlaEval(served).play(task, seen, 7)
  options = {"attention": sweep.Attention()}
  with vla_eval(policy, tmp_path, options=options, report=True) as served:
    clients.VlaEval(served).play(task, seen, 7)  # Again, to be recorded.
  (file,) = tmp_path.glob("attention/*/*.view.npz")
  view = dict(np.load(file))
  np.testing.assert_array_equal(view["images"][0], clients.pictures())
  heat = view["heatmaps"][:, 0]
  (row,) = (
    served.results.tables["localization"]
    .query(
      "task == 'all' and phase == 'full' and layer == 'mean' and camera == "
      "'main' and patch_rule == 'area' and region == 'object' and metric == "
      "'mass'"
    )
    .itertuples()
  )
  # The marker is in the second of four patches, at the top right.
  assert row.mean == pytest.approx((heat[:, 1] / heat.sum(axis=1)).mean())
  assert (row.samples, len(served.results.episodes)) == (2, 1)


def test_a_policy_that_ignores_a_knockout_is_not_served():
  deaf = own.Policy(lambda blocked: blocked & False, direct_image_size=4)
  with (
    pytest.raises(errors.UserError, match="does not carry out gen_no_image"),
    server.openpi(adapters.adapt(deaf), "gen_no_image", clients.LOCAL),
  ):
    pass


@pytest.mark.slow
@pytest.mark.lengthy
def test_the_benchmark_compares_single_requests_with_batches():
  *_, alone, batched, gain = serving.lines()
  assert alone.endswith(" 1.0 in a call") and "gain from batching" in gain
  assert float(batched.split()[-4]) > 4


@pytest.mark.parametrize(
  ("flags", "message"),
  [
    ("--protocol=grpc", "--protocol 'grpc'"),
    ("--conditions=baseline,prefill", "serves one condition"),
    ("--conditions=edit=milk", "is for libero_10 task 1"),
    ("--conditions=guidance_va=2", "need each other"),
    ("--conditions=prefill@after_grasp", "cannot be served"),
    ("--edits=absent.csv", "absent.csv"),
    ("--conditions=prefill@9w1", "layer=9"),
    ("--windows=3", "--windows is for a sweep"),
    ("--layers=1", "needs --record_attention"),
    ("--port=70000", "port=70000"),
    ("--port=TAKEN", "Cannot listen on 127.0.0.1"),
    ("--seed=-1", "seed=-1"),
    ("--max_message_mb=0", "max_message_mb=0"),
    ("--suite=calvn", "Did you mean 'calvin'"),
    ("--suite=robotwin", "no adapter for pi05 on robotwin"),
    ("--protocol=vla-eval", "--suite is required"),
    ("--protocol=vla-eval --suite=calvin", "--output_dir is required"),
    ("SWEEP --trials=1001", "trials=1001"),
    ("SWEEP --tasks=1", "task=1"),
    ("SWEEP --env_seed=1", "one set of starts"),
    ("SWEEP --max_steps=0", "max_steps=0"),
  ],
)
def test_bad_flags_are_named(checkpoint, tmp_path, capsys, flags, message):
  sweeps = f"--protocol=vla-eval --suite=calvin --output_dir={tmp_path}/run"
  good = [f"--checkpoint={checkpoint}", "--openpi_config=pi05_libero"]
  with contextlib.closing(socket.create_server(("127.0.0.1", 0))) as taken:
    flags = flags.replace("TAKEN", str(taken.getsockname()[1]))
    flags = flags.replace("SWEEP", sweeps).split()
    assert cli.main(["serve", *good, "--port=0", *flags]) == 2
  assert re.search(message, capsys.readouterr().err)
  assert not (tmp_path / "run").exists()
