"""Small clients of both protocols, written apart from the server's own code."""

import io
import time

import msgpack
import numpy as np
from PIL import Image
from websockets.sync import client

from vlatrace_jax.envs.libero import catalog
from vlatrace_jax.serving import server

LOCAL = server.Options(port=0, policy_batch_size=4)
INSTANCES = ["background", "marker", "arm", "gripper"]


def connect(served, **options):
  address = f"ws://127.0.0.1:{served.port}"
  return client.connect(
    address, proxy=None, legacy=True, max_size=None, **options
  )


def _unpack(frame):
  def array(fields):
    plain = {
      k.decode() if type(k) is bytes else k: v for k, v in fields.items()
    }
    if "__ndarray__" not in plain:
      return fields
    return np.frombuffer(plain["data"], plain["dtype"]).reshape(plain["shape"])

  return msgpack.unpackb(frame, object_hook=array)


def _array(it):
  fields = {"data": it.tobytes(), "dtype": it.dtype.str, "shape": it.shape}
  return {"__ndarray__": True, **fields}


class Openpi:
  def __init__(self, served, **options):
    self.socket = connect(served, **options)
    self.metadata = _unpack(self.socket.recv())

  def send(self, frame):
    self.socket.send(frame)
    reply = self.socket.recv(60)
    return reply if isinstance(reply, str) else _unpack(reply)

  def ask(self, observation):
    def pack(it):
      return {key.encode(): value for key, value in _array(it).items()}

    return self.send(msgpack.packb(observation, default=pack))


class VlaEval:
  def __init__(self, served):
    self.socket, self.sequence = connect(served), 0
    self.hello = self.ask("hello", {"protocol_version": 1})

  def tell(self, kind, payload):
    def pack(it):
      if it.ndim != 3:
        return _array(it)
      Image.fromarray(it).save(file := io.BytesIO(), "PNG")
      return {"__image__": True, "format": "png", "data": file.getvalue()}

    self.sequence += 1
    message = {"type": kind, "payload": payload, "seq": self.sequence}
    self.socket.send(msgpack.packb(message | {"timestamp": 0}, default=pack))

  def ask(self, kind, payload):
    self.tell(kind, payload)
    reply = _unpack(self.socket.recv(60))
    assert reply["seq"] == self.sequence
    return reply["payload"]

  def start(self, task):
    self.tell("episode_start", {"task": task})

  def act(self, observation):
    return self.ask("observation", observation)

  def end(self, success, **metrics):
    self.tell("episode_end", {"metrics": {"success": success, **metrics}})
    self.ask("hello", {})  # Once that is answered, the episode is stored.

  def play(self, task, observation, steps, success=False, **metrics):
    self.start(task)
    replies = [self.act(observation) for _ in range(steps)]
    self.end(success, **metrics)
    return replies


def libero_task(task=0, trial=0, **more):
  name = catalog.tasks("libero_spatial")[task].instruction
  known = {"name": name, "suite": "libero_spatial", "task_id": task}
  return known | {"episode_idx": trial, **more}


def pictures(seed=0, cameras=2, shape=(32, 32)):
  rng = np.random.RandomState(seed)
  return rng.randint(1, 256, (cameras, *shape, 3), np.uint8)


def marker(shape=(32, 32)):
  """Returns a mask with a marker at the top right, and a robot below."""
  mask = np.zeros(shape, np.uint8)
  mask[2:10, -10:-2], mask[-4:, :8], mask[-8:-4, :8] = 1, 2, 3
  return mask


def with_masks(keys, shape=(32, 32)):
  masks = dict.fromkeys(keys, marker(shape))
  return {"masks": masks, "instances": INSTANCES, "targets": ["marker"]}


def observation(keys, seed=0, shape=(32, 32), *, masks=False, **more):
  return {
    "images": dict(zip(keys, pictures(seed, len(keys), shape), strict=True)),
    "task_description": "open the drawer",
    "states": np.linspace(0, 1, 8),
    **(with_masks(keys, shape) if masks else {}),
    **more,
  }


def until(condition):
  """Waits for what another thread is about to do."""
  for _ in range(6000):
    if condition():
      return
    time.sleep(0.01)
  raise AssertionError("It never happened.")
