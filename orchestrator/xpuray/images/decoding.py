"""From an image's file to its pixels as a viewer shows them: upright, in RGB, and on white."""

import io
from contextlib import suppress

import numpy as np
from PIL import Image, ImageOps, UnidentifiedImageError

from xpuray.errors import RequestError, image_error

MAX_PIXELS = 64_000_000
MAX_ASPECT_RATIO = 200
FORMATS = ("PNG", "JPEG", "WEBP", "GIF", "BMP")  # Pillow knows many more, and starts other programs for some

_TOO_LARGE = f"It has more than {MAX_PIXELS:,} pixels. Scale it down."


def decode(source: bytes | Image.Image) -> Image.Image:
    """Of an animation, the first frame. The size is judged from the header, before any pixel is read."""
    try:
        image = Image.open(io.BytesIO(source), formats=FORMATS) if isinstance(source, bytes) else source
        short, long = sorted(image.size)
        if short * long > MAX_PIXELS:
            raise image_error(_TOO_LARGE)
        if not short or long > MAX_ASPECT_RATIO * short:
            raise image_error(f"One side is more than {MAX_ASPECT_RATIO} times as long as the other. Crop it.")
        image.load()
        image = image.copy() if image is source else image
        with suppress(Exception):  # a viewer shows a picture whose EXIF is damaged
            ImageOps.exif_transpose(image, in_place=True)
        return _in_rgb(image)
    except RequestError:
        raise
    except Image.DecompressionBombError:
        raise image_error(_TOO_LARGE) from None
    except UnidentifiedImageError:
        raise image_error("It is not a whole PNG, JPEG, WebP, GIF or BMP file. Convert it to one of these.") from None
    except Exception:  # each decoder fails in its own way
        raise image_error("Its file is damaged or cut short. Send it whole.") from None


def _in_rgb(image: Image.Image) -> Image.Image:
    if image.mode.startswith("I;16"):  # Pillow would clip these at 255
        levels = np.asarray(image)
        is_clear = levels == image.info.get("transparency", -1)
        image = Image.fromarray(np.where(is_clear, 255, levels >> 8).astype(np.uint8))
    if not image.has_transparency_data:
        return image if image.mode == "RGB" else image.convert("RGB")
    layer, page = image.convert("RGBA"), Image.new("RGB", image.size, "white")
    page.paste(layer, mask=layer)
    return page
