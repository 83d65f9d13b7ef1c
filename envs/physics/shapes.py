"""A scene's collision shapes, simplified to boxes and small convex hulls.

Boxes stay as they are, and LIBERO's objects are nearly all boxes. A plane
becomes a slab. Any other shape becomes the hull of a few points of its surface.
"""

from typing import Any, NamedTuple

import mujoco
import numpy as np
from scipy import spatial

from vlatrace_jax import errors

CORNERS = 32
# What a hull of that many corners has at most, with triangles for faces.
_FACES, _EDGES = 2 * CORNERS - 4, 3 * CORNERS - 6
_SLAB = np.array([100.0, 100.0, 0.5])
_CLOSE_ENOUGH = 1e-5  # Metres.
_GEOM = mujoco.mjtGeom
_SUPPORTED = (
  _GEOM.mjGEOM_PLANE,
  _GEOM.mjGEOM_BOX,
  _GEOM.mjGEOM_MESH,
  _GEOM.mjGEOM_SPHERE,
  _GEOM.mjGEOM_ELLIPSOID,
  _GEOM.mjGEOM_CAPSULE,
  _GEOM.mjGEOM_CYLINDER,
)
_CUBE = np.array(np.meshgrid(*[[-1.0, 1.0]] * 3)).reshape(3, -1).T


class Hull(NamedTuple):
  """A convex shape about its bounding box's centre, padded by repetition.

  Attributes:
    corners: `[CORNERS, 3]`.
    planes: Outward normals, and the offsets that make them 0 on a face.
    edges: Their two ends, `[edges, 2, 3]`.
  """

  corners: Any
  planes: Any
  edges: Any


class Shapes(NamedTuple):
  """The geoms that collide. Fields have a leading axis over them.

  Attributes:
    geom: Each one's number in the model.
    centre: Of its bounding box, in the geom's frame.
    half: That box's half sizes.
    is_box: Whether the box is the shape itself.
    hull: The shape.
    may_collide: Which pairs may, `[shapes, shapes]`. A pair is there once,
      with a box second if it has one.
  """

  geom: Any
  centre: Any
  half: Any
  is_box: Any
  hull: Hull
  may_collide: Any


def simplify(model: mujoco.MjModel) -> Shapes:
  """Returns a model's collision shapes, or refuses one that has no stand-in."""
  (geoms,) = np.nonzero(model.geom_contype | model.geom_conaffinity)
  for geom in geoms.tolist():
    _check(model, geom)
  surfaces = [_surface(model, geom) for geom in geoms.tolist()]
  low = np.array([points.min(axis=0) for points in surfaces])
  high = np.array([points.max(axis=0) for points in surfaces])
  centre = (low + high) / 2
  hulls = [
    _hull(points - middle)
    for points, middle in zip(surfaces, centre, strict=True)
  ]
  is_box = np.isin(
    model.geom_type[geoms], [int(_GEOM.mjGEOM_PLANE), int(_GEOM.mjGEOM_BOX)]
  )
  rank = is_box * len(geoms) + np.arange(len(geoms))
  return Shapes(
    geom=geoms,
    centre=centre,
    half=(high - low) / 2,
    is_box=is_box,
    hull=Hull(*map(np.stack, zip(*hulls, strict=True))),
    may_collide=_may_collide(model, geoms) & (rank[:, None] < rank),
  )


def _check(model: mujoco.MjModel, geom: int) -> None:
  kind = _GEOM(model.geom_type[geom])
  needs = {
    kind.name.removeprefix("mjGEOM_").lower(): kind not in _SUPPORTED,
    "rolling friction": model.geom_condim[geom] > 4,
    "adhesion": model.geom_adhesion[geom].any(),
    "surface velocity": model.geom_surfacevel[geom].any(),
  }
  if lacked := [feature for feature, needed in needs.items() if needed]:
    body = model.body(model.geom_bodyid[geom]).name
    raise errors.UserError(
      f"--physics=mjx has no {lacked[0]}, which a geom of {body} needs. Use "
      "--physics=mujoco."
    )


def _may_collide(model: mujoco.MjModel, geoms: np.ndarray) -> np.ndarray:
  """Applies MuJoCo's filters: masks, welded bodies, and a body's parent."""
  masks_allow = (
    model.geom_contype[geoms, None] & model.geom_conaffinity[geoms] != 0
  )
  weld = model.body_weldid[model.geom_bodyid[geoms]]
  parent = model.body_weldid[model.body_parentid[weld]]
  joined = (parent[:, None] == weld) & (weld != 0) | (weld[:, None] == weld)
  return (masks_allow | masks_allow.T) & ~joined & ~joined.T


def _surface(model: mujoco.MjModel, geom: int) -> np.ndarray:
  """Returns points whose hull is a geom, in its frame."""
  kind, size = _GEOM(model.geom_type[geom]), model.geom_size[geom]
  if kind == _GEOM.mjGEOM_BOX:
    return _CUBE * size
  if kind == _GEOM.mjGEOM_PLANE:
    return (_CUBE - [0, 0, 1]) * _SLAB
  if kind == _GEOM.mjGEOM_MESH:
    mesh = model.mesh(model.geom_dataid[geom])
    vertices = model.mesh_vert[mesh.vertadr[0] :][: mesh.vertnum[0]]
    return vertices.astype(float)
  around = np.linspace(0, 2 * np.pi, CORNERS // 2, endpoint=False)
  ring = np.stack([np.cos(around), np.sin(around), 0 * around], axis=1)
  up = np.array([0.0, 0.0, 1.0])
  if kind == _GEOM.mjGEOM_CYLINDER:
    return np.vstack([ring * size[0] + end * size[1] * up for end in (-1, 1)])
  dome = np.vstack(
    [
      ring * np.cos(angle) + up * np.sin(angle)
      for angle in np.linspace(0, np.pi / 2, 7)
    ]
  )
  dome *= size if kind == _GEOM.mjGEOM_ELLIPSOID else size[0]
  if kind == _GEOM.mjGEOM_CAPSULE:
    dome += up * size[1]
  return np.vstack([dome, -dome])


def _hull(points: np.ndarray) -> Hull:
  """Grows a hull from a tetrahedron, by the point farthest outside it."""
  whole = spatial.ConvexHull(points)
  if len(whole.vertices) > CORNERS:
    points = points[whole.vertices]
    chosen = _tetrahedron(points)
    while len(chosen) < CORNERS:
      planes = spatial.ConvexHull(points[chosen]).equations
      outside = (points @ planes[:, :3].T + planes[:, 3]).max(axis=1)
      if outside.max() < _CLOSE_ENOUGH:
        break
      chosen.append(int(outside.argmax()))
    whole = spatial.ConvexHull(points[chosen])
  ends = np.sort(whole.simplices[:, [[0, 1], [1, 2], [2, 0]]].reshape(-1, 2))
  return Hull(
    np.resize(whole.points[whole.vertices], (CORNERS, 3)),
    np.resize(whole.equations, (_FACES, 4)),
    np.resize(whole.points[np.unique(ends, axis=0)], (_EDGES, 2, 3)),
  )


def _tetrahedron(points: np.ndarray) -> list[int]:
  """Picks four points, each the farthest from the span of those before it."""
  chosen = [int(np.linalg.norm(points, axis=1).argmax())]
  rest = points - points[chosen[0]]
  for _ in range(3):
    chosen.append(int(np.linalg.norm(rest, axis=1).argmax()))
    along = rest[chosen[-1]] / np.linalg.norm(rest[chosen[-1]])
    rest = rest - np.outer(rest @ along, along)
  return chosen
