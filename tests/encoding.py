"""Running a projector without an engine."""

from pathlib import Path

import jax
import numpy as np

from jinfer.backends.registry import choose_backend
from jinfer.executor.encoder import VisionEncoder
from jinfer.executor.mesh import DeviceMesh
from jinfer.models.vision import read_projector
from jinfer.multimodal.tiles import Grid, ImageTile
from jinfer.weights.header import read_header
from tests.drawings import discs

EXPECTED = dict(np.load(Path(__file__).parent / "expected/tiny_images.npz"))


def encoder_for(model, projector, backend=None, max_tokens=40):
    backend = backend or choose_backend(2)
    mesh = DeviceMesh(jax.devices()[:1], backend, backend, skips_padding=False)
    return VisionEncoder(read_projector(read_header(projector), read_header(model), None, max_tokens), mesh)


def encoded(encoder, image):
    """Yields the rows of each tile."""
    processor = encoder.projector.processor
    grids = [part for part in processor.prompt_replacement(*image.size) if isinstance(part, Grid)]
    for grid, pixels in zip(grids, processor.preprocess(image), strict=True):
        steps = encoder.encode(ImageTile(b"", grid, pixels))
        try:
            while True:
                next(steps)
        except StopIteration as end:
            yield end.value


def rows_of(encoder, images=None):
    """By default the images are those of EXPECTED."""
    images = images or [discs(*size) for size in EXPECTED["images"]]
    return np.concatenate([rows for image in images for rows in encoded(encoder, image)])


def distance(found, wanted):
    """Of the row that is furthest off, against its length."""
    return (np.linalg.norm(found - wanted, axis=1) / np.linalg.norm(wanted, axis=1)).max()
