"""Decodes a few frames from anywhere in a video, with ffmpeg."""

import io
import pathlib
import subprocess

import imageio_ffmpeg
import numpy as np
from PIL import Image

_TIMEOUT_SECONDS = 300


def read(
  file: pathlib.Path, *, first_time: float, count: int, fps: float
) -> list[np.ndarray]:
  """Returns consecutive frames as RGB bytes, or raises `ValueError`.

  Args:
    file: The video.
    first_time: The first frame's time in it, in seconds.
    count: How many.
    fps: Frames a second.
  """
  # Only frames within half a period of the wanted times pass, and ffmpeg may
  # repeat none. So a gap is an error, and never a neighbour's image.
  start = max(first_time - 0.5 / fps, 0)
  duration = first_time + (count - 0.5) / fps - start
  command = [
    imageio_ffmpeg.get_ffmpeg_exe(),
    *["-v", "error", "-nostdin", "-xerror", "-threads", "1"],
    # A file that is really a playlist must not reach the network.
    *["-protocol_whitelist", "file"],
    *["-seek_timestamp", "1", "-ss", f"{start:.6f}", "-i", f"file:{file}"],
    *["-map", "0:v:0", "-vf", f"trim=end={duration:.6f}"],
    *["-fps_mode", "passthrough"],
    *["-pix_fmt", "rgb24", "-c:v", "ppm", "-f", "image2pipe", "-"],
  ]
  try:
    done = subprocess.run(
      command, capture_output=True, timeout=_TIMEOUT_SECONDS, check=False
    )
  except subprocess.TimeoutExpired:
    raise ValueError("ffmpeg did not finish") from None
  if done.returncode:
    said = " ".join(done.stderr.decode(errors="replace").split())
    raise ValueError(f"ffmpeg says: {said[:300]}")
  images, stream = [], io.BytesIO(done.stdout)
  while stream.tell() < len(done.stdout):
    # A PPM image is a header of three lines, and then its pixels.
    header = b"".join(stream.readline() for _ in range(3))
    width, height = Image.open(io.BytesIO(header)).size
    pixels = np.frombuffer(stream.read(3 * width * height), np.uint8)
    images.append(pixels.reshape(height, width, 3).copy())
  if len(images) != count:
    raise ValueError(
      f"it has {len(images)} frames from {start:.3f} to {start + duration:.3f} "
      f"s, where the rows have {count}"
    )
  return images
