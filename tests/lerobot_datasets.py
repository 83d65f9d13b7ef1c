"""Writes frames as a LeRobot dataset, in either format."""

import contextlib
import io
import itertools
import json
import subprocess

import imageio_ffmpeg
import numpy as np
import pandas
from PIL import Image
import pyarrow
from pyarrow import parquet

from vlatrace_jax import observations
from vlatrace_jax import open_loop

FPS = 30
_TEMPLATES = {
  "v2.1": (
    "data/chunk-{episode_chunk:03d}/episode_{episode_index:06d}.parquet",
    "videos/chunk-{episode_chunk:03d}/{video_key}/"
    "episode_{episode_index:06d}.mp4",
  ),
  "v3.0": (
    "data/chunk-{chunk_index:03d}/file-{file_index:03d}.parquet",
    "videos/{video_key}/chunk-{chunk_index:03d}/file-{file_index:03d}.mp4",
  ),
}


def numbered_episodes(lengths, cameras=(("front", 16, 24), ("top", 24, 16))):
  """Returns episodes whose images are greys that tell each frame apart."""
  episodes, index = [], 0
  for episode, length in enumerate(lengths):
    episodes.append([])
    for step in range(length):
      images = {
        name: np.full((height, width, 3), 20 + 9 * index + 4 * number, np.uint8)
        for number, (name, height, width) in enumerate(cameras)
      }
      episodes[-1].append(
        observations.Frame(
          f"tâche {episode % 2}",
          images=images,
          state=np.float32([index, episode, step]),
          action=np.float32([index, -index]),
          episode=episode,
          step=step,
        )
      )
      index += 1
  return episodes


def rolled_out(policy, suite, trials):
  """Returns a policy's episodes, with a frame for every step."""
  starts = list(itertools.product(range(len(suite.tasks)), range(trials)))
  cameras, episodes = policy.description.cameras, [[] for _ in starts]
  world = suite.open(
    range(len(suite.tasks)), physics="mujoco", slots=len(starts)
  )
  with contextlib.closing(world):
    for slot, start in enumerate(starts):
      world.reset(slot, *start)
    running = np.ones(len(starts), bool)
    for step in range(suite.max_steps):
      seen = world.observe(range(len(starts)), cameras)
      frames = [
        observations.Frame.from_stacked(
          suite.tasks[task].instruction, cameras, np.array(images), state.copy()
        )
        for (task, _), images, state in zip(
          starts, seen.images, seen.state, strict=True
        )
      ]
      actions = open_loop.run(policy, frames, seed=step).actions[:, :1]
      for slot in np.flatnonzero(running):
        episodes[slot].append(frames[slot].replace(action=actions[slot, 0]))
      running &= ~np.asarray(world.step(actions, running.astype(int)).success)
      if not running.any():
        break
  return episodes


def write(folder, episodes, version="v3.0", *, videos=False):
  """In v3.0, each file holds two episodes."""
  first = episodes[0][0]
  keys = {f"observation.images.{name}": name for name in first.images}
  tasks = list(dict.fromkeys(episode[0].instruction for episode in episodes))
  data_path, video_path = _TEMPLATES[version]
  per_file, listed = 2 if version == "v3.0" else 1, []
  for file, start in enumerate(range(0, len(episodes), per_file)):
    together = dict(enumerate(episodes[start : start + per_file], start))
    fields = {
      "episode_chunk": start // 2,
      "episode_index": start,
      "chunk_index": 0,
      "file_index": file,
    }
    rows = []
    for number, episode in together.items():
      entry = {"episode_index": number, "length": len(episode)}
      for columns in ["data", *(f"videos/{key}" for key in keys if videos)]:
        entry |= {f"{columns}/chunk_index": 0, f"{columns}/file_index": file}
      for key in keys if videos else ():
        entry[f"videos/{key}/from_timestamp"] = len(rows) / FPS
      listed.append(entry)
      for step, frame in enumerate(episode):
        rows.append(_row(frame, number, step, tasks, {} if videos else keys))
    table = pyarrow.Table.from_pylist(rows)
    file = _made(folder / data_path.format(**fields))
    parquet.write_table(table, file, row_group_size=4)
    for key, camera in keys.items() if videos else ():
      write_video(
        _made(folder / video_path.format(video_key=key, **fields)),
        [frame.images[camera] for one in together.values() for frame in one],
      )
  _write_lists(folder / "meta", version, listed, tasks)
  features = {
    key: {
      "dtype": "video" if videos else "image",
      "shape": first.images[camera].shape,
    }
    for key, camera in keys.items()
  }
  for key, vector in [
    ("observation.state", first.state),
    ("action", first.action),
  ]:
    names = [f"joint_{number}" for number in range(len(vector))]
    features[key] = {"dtype": "float32", "shape": [len(names)], "names": names}
  info = {
    "codebase_version": version,
    "fps": FPS,
    "chunks_size": 2,
    "total_episodes": len(episodes),
    "data_path": data_path,
    "video_path": video_path if videos else None,
    "features": features,
  }
  (folder / "meta/info.json").write_text(json.dumps(info))
  return folder


def write_video(file, images):
  height, width, _ = images[0].shape
  options = (
    f"-v error -y -f rawvideo -pix_fmt rgb24 -s {width}x{height} -r {FPS} -i - "
    "-c:v libx264 -crf 5 -g 4 -pix_fmt yuv420p"
  )
  command = [imageio_ffmpeg.get_ffmpeg_exe(), *options.split(), file]
  subprocess.run(command, input=np.stack(images).tobytes(), check=True)


def _row(frame, episode, step, tasks, image_keys):
  row = {
    "observation.state": np.float32(frame.state).tolist(),
    "action": np.float32(frame.action).tolist(),
    "timestamp": float(np.float32(step / FPS)),
    "frame_index": step,
    "episode_index": episode,
    "task_index": tasks.index(frame.instruction),
  }
  for key, camera in image_keys.items():
    png = io.BytesIO()
    Image.fromarray(frame.images[camera]).save(png, "PNG")
    row[key] = {"bytes": png.getvalue(), "path": "frame.png"}
  return row


def _write_lists(meta, version, episodes, tasks):
  if version == "v3.0":
    file = _made(meta / "episodes/chunk-000/file-000.parquet")
    pandas.DataFrame(episodes).to_parquet(file)
    by_text = pandas.DataFrame({"task_index": range(len(tasks))}, index=tasks)
    by_text.to_parquet(meta / "tasks.parquet")
    return
  rows = [{"task_index": n, "task": text} for n, text in enumerate(tasks)]
  for name, lines in [("episodes", episodes), ("tasks", rows)]:
    text = "".join(json.dumps(line) + "\n" for line in lines)
    _made(meta / f"{name}.jsonl").write_text(text)


def _made(file):
  file.parent.mkdir(parents=True, exist_ok=True)
  return file
