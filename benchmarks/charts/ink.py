"""What matplotlib asks a renderer to draw, in pixels. It knows nothing of how firecell reads a figure."""

import numpy as np
from matplotlib.backend_bases import RendererBase
from matplotlib.path import Path

_MOST_OUTLINES = 20_000


class Ink(RendererBase):
    """A renderer that keeps what one artist draws: its texts, and the points of its outlines and markers by colour."""

    def __init__(self, artist, dpi):
        super().__init__()
        self.artist, self._dpi = artist, dpi
        self.outlines, self.colours, self.texts, self.has_cells = [], [], [], False
        artist.draw(self)
        self.points = np.concatenate([np.empty((0, 2)), *self.outlines])

    def draw_path(self, gc, path, transform, rgbFace=None):
        self._add(_vertices(path, transform), rgbFace, gc.get_rgb() if gc.get_linewidth() else None)

    def draw_markers(self, gc, marker_path, marker_trans, path, trans, rgbFace=None):
        points = _vertices(path, trans)
        # A collection of one outline is drawn as a marker at the origin.
        points = points if points.any() else _vertices(marker_path, marker_trans)
        self._add(points, rgbFace, gc.get_rgb() if gc.get_linewidth() else None)

    def draw_path_collection(self, gc, master, paths, transforms, offsets, offset_trans, faces, edges, *_, **__):
        offsets = offset_trans.transform(np.ma.filled(offsets, np.nan)) if len(offsets) else np.zeros((1, 2))
        has_offsets = offsets.any()
        outlines = list(self._iter_collection_raw_paths(master, paths, transforms[:1] if has_offsets else transforms))
        # A marker is drawn around its offset, and a hexagon around its offset from the data's origin.
        centres = np.array([(0, 0), _vertices(*outlines[0])[:6].mean(axis=0)]) if outlines and has_offsets else None
        for at in range(min(max(len(outlines), len(offsets)), _MOST_OUTLINES) if outlines else 0):
            offset = offsets[at % len(offsets)]
            points = _vertices(*outlines[at % len(outlines)]) if centres is None else offset + centres
            self._add(points, *(some[at % len(some)] if len(some) else None for some in (faces, edges)))
        if len(offsets) > _MOST_OUTLINES:
            self._add(offsets, (0, 0, 0, 1), None)

    def draw_quad_mesh(self, *_):
        self.has_cells = True

    draw_image = draw_gouraud_triangles = draw_quad_mesh

    def draw_text(self, gc, x, y, s, prop, angle, ismath=False, mtext=None):
        if gc.get_rgb()[3] and s.strip():
            self.texts.append(s)

    def points_to_pixels(self, points):
        return points * self._dpi / 72

    def _add(self, points, face, edge):
        colours = [tuple(colour[:3]) for colour in (face, edge) if colour is not None and (*colour, 1)[3] > 0]
        if colours and len(points := points[np.isfinite(points).all(axis=1)]):
            self.outlines.append(points)
            self.colours.append(colours)


def _vertices(path, transform):
    if path.codes is not None and np.isin(path.codes, (Path.CURVE3, Path.CURVE4)).any():
        # A curve does not pass through its control points.
        lines = transform.transform_path(path).cleaned(curves=False)
        return lines.vertices[np.isin(lines.codes, (Path.MOVETO, Path.LINETO))]
    drawn = path.vertices if path.codes is None else path.vertices[path.codes != Path.CLOSEPOLY]
    return transform.transform(drawn) if len(drawn) else np.empty((0, 2))
