"""Images as model inputs: resized, normalized and laid out as the model declares."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import IO, TypeAlias

import numpy as np
from PIL import Image, ImageOps, UnidentifiedImageError

from tilewise._errors import BadValueError
from tilewise.frontends.onnx.tensors import Array, TensorSpec, is_float
from tilewise.ir.shapes import format_shape

# One for all channels, or one for each.
Numbers: TypeAlias = float | Sequence[float] | None

IMAGE_SUFFIXES = (
    *(".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".bmp"),
    *(".webp", ".tif", ".tiff", ".gif", ".ppm", ".pgm"),
)

_FORMATS = ("JPEG", "PNG", "BMP", "WEBP", "TIFF", "GIF", "PPM")
_MODE_BY_CHANNELS: dict[int | str, str] = {1: "L", 3: "RGB", 4: "RGBA"}


@dataclass(frozen=True)
class ImageOptions:
    """An input is (pixel - mean) / std, for pixels of 0 to 255, in the model's channel order."""

    mean: Numbers = None
    std: Numbers = None
    bgr: bool = False
    # Whether the mean and std apply to arrays too, as they do in rknn-toolkit2.
    arrays: bool = False

    @property
    def normalizes(self) -> bool:
        return bool(_numbers(self.mean, 0.0).any() or (_numbers(self.std, 1.0) != 1).any())


def normalize_array(array: Array, options: ImageOptions, *, is_only_input: bool) -> Array | None:
    """None if the options are not for this array. Its channels are axis 1, or else the last."""
    if not (options.arrays and options.normalizes and is_float(array.dtype) and array.ndim):
        return None
    count = max(_numbers(options.mean, 0.0).size, _numbers(options.std, 1.0).size)
    second = min(1, array.ndim - 1)
    fitting = [axis for axis in (second, -1) if count in (1, array.shape[axis])]
    if not fitting and not is_only_input:
        return None
    axis = fitting[0] if fitting else second
    values = _normalize(np.moveaxis(array, axis, -1), options)
    with np.errstate(over="ignore"):
        return np.ascontiguousarray(np.moveaxis(values, -1, axis), array.dtype)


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
        opened = Image.open(stream, formats=_FORMATS)
        image = ImageOps.exif_transpose(opened)
    except UnidentifiedImageError:
        raise BadValueError(
            f"{label} is not a JPEG or PNG image, nor BMP, WebP, TIFF, GIF or PPM. "
            "Convert or remove it."
        ) from None
    except Image.DecompressionBombError as error:
        raise BadValueError(f"{label} is too large: {error} Scale it down.") from None
    # The other frames of a JPEG or a PNG are previews or decoration.
    if opened.format in ("TIFF", "GIF", "WEBP") and getattr(opened, "is_animated", False):
        raise BadValueError(f"{label} holds several images. Save each in a file of its own.")
    # Pillow's own conversion to 8 bits clips instead of scaling.
    if image.mode.startswith("I;16") or (image.mode, opened.format) == ("I", "PPM"):
        return Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
    if image.mode in ("I", "F"):
        raise BadValueError(
            f"{label} has signed or 32-bit pixels, of no set range. Use .npy files."
        )
    return image


def _normalize(pixels: Array, options: ImageOptions) -> Array:
    mean = _per_channel("mean", options.mean, 0.0, pixels.shape[-1])
    std = _per_channel("std", options.std, 1.0, pixels.shape[-1])
    if not std.all():
        raise BadValueError("The std divides each value, so it can't be 0. Use 1 for no scaling.")
    with np.errstate(over="ignore"):  # An infinite sample is refused later, by name.
        return np.asarray((pixels - mean) / std)


def _numbers(given: Numbers, default: float) -> Array:
    try:
        with np.errstate(over="ignore"):
            values = np.asarray(() if given is None else given, np.float32).ravel()
    except (TypeError, ValueError):
        raise BadValueError(
            f"A mean or std is {given!r}. Give a number or a list of them."
        ) from None
    return values if values.size else np.array([default], np.float32)


def _per_channel(name: str, given: Numbers, default: float, channels: int) -> Array:
    values = _numbers(given, default)
    if values.size not in (1, channels) or not np.isfinite(values).all():
        raise BadValueError(
            f"The {name} is {values.tolist()}, but the input has {channels} channel(s). "
            "Give one finite number, or one for each channel."
        )
    return values
