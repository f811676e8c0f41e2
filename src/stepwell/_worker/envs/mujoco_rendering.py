"""Keeps the images of MuJoCo environments right where several share a thread.

Gymnasium gives each renderer an OpenGL context, but draws in whichever is current, which is the
one that was made last. That is right only while it exists, and holds the same scene.
"""

import threading
import weakref
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from stepwell._util.attributes import own_attribute

_LOADED_INTO_OPENGL = "geom_type", "mesh_vert", "tex_data", "tex_rgb", "hfield_data", "skin_vert"
_PLANE = 0

_threads: weakref.WeakKeyDictionary[Any, int] = weakref.WeakKeyDictionary()
"""The thread of each renderer that is open."""


def scene_of(core: Any) -> int | None:
    """Return a checksum of what an environment loads into OpenGL, or `None` if it draws nothing."""
    renderer = _renderer(core)
    if renderer is None or not (core.render_mode or renderer.viewer):
        return None
    model = renderer.model
    parts = [getattr(model, name) for name in _LOADED_INTO_OPENGL if hasattr(model, name)]
    parts.append(model.geom_size[model.geom_type == _PLANE])
    size = repr((model.vis.global_.offwidth, model.vis.global_.offheight)).encode()
    return zlib.crc32(b"".join([size, *[part.tobytes() for part in parts]]))


def register(core: Any) -> None:
    """Note which thread an environment's renderer belongs to, if it has one."""
    if (renderer := _renderer(core)) is not None:
        _threads[renderer] = threading.get_ident()


@contextmanager
def closing(core: Any) -> Iterator[None]:
    """Wrap an environment's `close`, so that the others on its thread keep a usable context."""
    if (renderer := _renderer(core)) is not None:
        _threads.pop(renderer, None)
    viewers = _viewers(renderer)
    others = (it for it, thread in list(_threads.items()) if thread == threading.get_ident())
    remaining = next(filter(None, map(_viewers, others)), None) if viewers else None
    if remaining is None:
        yield
        return
    for viewer in viewers:
        viewer.make_context_current()
    try:
        yield
    finally:
        # Left to the garbage collector, this would delete textures from the next context.
        for viewer in viewers:
            viewer.con.free()
        remaining[0].make_context_current()


def _renderer(core: Any) -> Any:
    renderer = own_attribute(core, "mujoco_renderer")
    return renderer if hasattr(renderer, "_viewers") else None


def _viewers(renderer: Any) -> list[Any]:
    """Return a renderer's offscreen viewers."""
    return [it for mode, it in renderer._viewers.items() if mode != "human"] if renderer else []
