"""A model's meshes as indexed arrays, shaded as MuJoCo shades them."""

from typing import NamedTuple

import mujoco
import numpy as np

from vlatrace_jax.envs.rendering import coverage

# Without texture coordinates, a corner whose normal has a smaller cosine with
# its face's takes the face's.
_CREASE = 0.8


class Mesh(NamedTuple):
  """One mesh, twice: for drawing, and for finding what to draw.

  Attributes:
    vertices: Texture coordinates, normal and position, `[vertices, 8]`.
    triangles: Rows of `vertices`, `[triangles, 3]`.
    surface: The same triangles, over the distinct positions.
  """

  vertices: np.ndarray
  triangles: np.ndarray
  surface: coverage.Surface


def read(model: mujoco.MjModel, mesh: int) -> Mesh:
  """Returns a mesh of the model, with its triangles in their order."""
  first = model.mesh_faceadr[mesh]
  faces = slice(first, first + model.mesh_facenum[mesh])

  def at_corners(
    values: np.ndarray, starts: np.ndarray, rows: np.ndarray
  ) -> np.ndarray:
    return values.take(starts[mesh] + rows[faces], axis=0)

  positions = at_corners(model.mesh_vert, model.mesh_vertadr, model.mesh_face)
  normals = at_corners(
    model.mesh_normal, model.mesh_normaladr, model.mesh_facenormal
  )
  if model.mesh_texcoordadr[mesh] >= 0:
    texels = at_corners(
      model.mesh_texcoord, model.mesh_texcoordadr, model.mesh_facetexcoord
    )
  else:
    texels = np.zeros_like(positions[..., :2])
    normals = _creased(normals, positions)
  rows = np.concatenate([texels, normals, positions], axis=-1).reshape(-1, 8)
  vertices, triangles = _weld(rows)
  points, point_of_vertex = _weld(vertices[:, 5:])
  triangles = triangles.reshape(-1, 3)
  surface = coverage.Surface.of(points, point_of_vertex[triangles])
  return Mesh(vertices, triangles.astype(np.uint32), surface)


def _creased(normals: np.ndarray, positions: np.ndarray) -> np.ndarray:
  edges = positions[:, 1:] - positions[:, :1]
  flat = np.cross(edges[:, :1], edges[:, 1:])
  length = np.linalg.norm(flat, axis=-1, keepdims=True)
  up = np.array([0, 0, 1], np.float32)
  flat = np.where(length < 1e-10, up, flat * (1 / np.maximum(length, 1e-10)))
  cosine = (normals * flat).sum(axis=-1, keepdims=True)
  return np.where(cosine < _CREASE, flat, normals)


def _weld(rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
  """Returns the distinct float32 rows as first met, and where each row went."""
  # Sorting by a hash is many times quicker than `np.unique` along an axis. A
  # collision can only leave a duplicate.
  bits = np.ascontiguousarray(rows).view(np.uint32)
  weights = np.random.default_rng(0).integers(2**32, size=rows.shape[1])
  order = np.argsort(bits @ weights)
  ordered = bits.take(order, axis=0)
  is_new = np.append(True, (ordered[1:] != ordered[:-1]).any(axis=1))
  firsts = np.minimum.reduceat(order, np.flatnonzero(is_new))
  is_first = np.zeros(len(rows), bool)
  is_first[firsts] = True
  went = np.empty_like(order)
  went[order] = (np.cumsum(is_first) - 1)[firsts][np.cumsum(is_new) - 1]
  return rows[is_first], went
