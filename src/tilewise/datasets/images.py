"""Images as model inputs: resized, normalized and laid out as the model declares."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import IO

import numpy as np
from PIL import Image, ImageOps, UnidentifiedImageError

from tilewise._errors import BadValueError
from tilewise.ir.shapes import format_shape
from tilewise.onnx.tensors import Array, TensorSpec, is_float

IMAGE_SUFFIXES = (".jpg", ".jpeg", ".png", ".bmp")

_MODE_BY_CHANNELS: dict[int | str, str] = {1: "L", 3: "RGB", 4: "RGBA"}


@dataclass(frozen=True)
class ImageOptions:
    """An input is (pixel - mean) / std, for pixels of 0 to 255, in the model's channel order."""

    mean: float | Sequence[float] | None = None
    std: float | Sequence[float] | None = None
    bgr: bool = False


def read_image(stream: IO[bytes], label: str, spec: TensorSpec, options: ImageOptions) -> Array:
    """Decode an image for an NCHW or NHWC input, with or without the batch axis."""
    shape = spec.shape or ()
    if len(shape) not in (3, 4) or not {shape[-3], shape[-1]} & _MODE_BY_CHANNELS.keys():
        raise BadValueError(
            f"{label} is an image, but input '{spec.name}' has the shape {format_shape(shape)}, "
            "not NCHW or NHWC with 1, 3 or 4 channels. Use .npy files, or --input-shape."
        )
    channels_first = shape[-3] in _MODE_BY_CHANNELS
    channels, height, width = shape[-3:] if channels_first else (shape[-1], *shape[-3:-1])

    image = _decode(stream, label).convert(_MODE_BY_CHANNELS[channels])
    size = (
        width if isinstance(width, int) else image.width,
        height if isinstance(height, int) else image.height,
    )
    pixels = np.atleast_3d(np.asarray(image.resize(size, Image.Resampling.BILINEAR), np.float32))
    if options.bgr and channels != 1:
        pixels[..., :3] = pixels[..., 2::-1]
    if is_float(spec.dtype):  # A model with integer pixels normalizes them itself.
        pixels = _normalize(pixels, options)
    if channels_first:
        pixels = pixels.transpose(2, 0, 1)
    if len(shape) == 4 and isinstance(shape[0], int):
        pixels = np.broadcast_to(pixels, (shape[0], *pixels.shape))
    return spec.fit(np.ascontiguousarray(pixels), label)


def _decode(stream: IO[bytes], label: str) -> Image.Image:
    try:
        image = ImageOps.exif_transpose(Image.open(stream, formats=("JPEG", "PNG", "BMP", "WEBP")))
    except UnidentifiedImageError:
        raise BadValueError(f"{label} is not a JPEG or PNG image. Convert or remove it.") from None
    except Image.DecompressionBombError as error:
        raise BadValueError(f"{label} is too large: {error} Scale it down.") from None
    if image.mode == "I;16":  # Pillow's own conversion to 8 bits clips instead of scaling.
        return Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
    return image


def _normalize(pixels: Array, options: ImageOptions) -> Array:
    mean = _per_channel("mean", options.mean, 0.0, pixels.shape[-1])
    std = _per_channel("std", options.std, 1.0, pixels.shape[-1])
    if not std.all():
        raise BadValueError("The std divides each pixel, so it can't be 0. Use 1 for no scaling.")
    return np.asarray((pixels - mean) / std)


def _per_channel(
    name: str, given: float | Sequence[float] | None, default: float, channels: int
) -> Array:
    values = np.asarray(default if given is None else given, np.float32).ravel()
    if values.size not in (1, channels) or not np.isfinite(values).all():
        raise BadValueError(
            f"The {name} is {values.tolist()}, but the input has {channels} channel(s). "
            "Give one finite number, or one for each channel."
        )
    return values
