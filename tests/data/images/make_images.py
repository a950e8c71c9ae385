#!/usr/bin/env python3
"""Writes small images of every kind into this folder, each with what transformers' processor makes of it.

`NAME.rgb` is the result for cells of 8 pixels and 6 to 30 tokens. A line of `sizes.txt` is a width, a height,
and the columns and rows that they get with cells of 32 pixels and 64 to 1,024 tokens.
"""

from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image
from transformers import Qwen2VLImageProcessor
from transformers.image_utils import load_image
from transformers.models.qwen2_vl.image_processing_qwen2_vl import smart_resize

FOLDER = Path(__file__).parent
ORIENTATION = 0x0112
RNG = np.random.default_rng(1)


def noise(mode: str, width: int, height: int, grain: int = 1) -> Image.Image:
    """Random pixels, smooth over `grain` of them."""
    size = (-(-width // grain), -(-height // grain))
    return Image.frombytes(mode, size, RNG.bytes(size[0] * size[1] * len(mode))).resize((width, height))


def expect(name: str, image: Image.Image) -> None:
    """Writes the processor's pixels, row after row."""
    size = {"shortest_edge": 6 * 64, "longest_edge": 30 * 64}
    processor = Qwen2VLImageProcessor(patch_size=4, merge_size=2, size=size, do_rescale=False, do_normalize=False)
    out = processor(images=[image], return_tensors="np")
    _, rows, columns = out["image_grid_thw"][0] // 2
    cells = out["pixel_values"].reshape(rows, columns, 2, 2, 3, 2, 4, 4)[:, :, :, :, :, 0]
    (FOLDER / f"{name}.rgb").write_bytes(cells.transpose(0, 2, 5, 1, 3, 6, 4).astype(np.uint8).tobytes())


def main() -> None:
    """Writes all files."""
    turned = Image.Exif()
    turned[ORIENTATION] = 6
    images: dict[str, tuple[Image.Image, dict[str, Any]]] = {
        "enlarged.png": (noise("RGB", 7, 11), {}),
        "rounded.png": (noise("RGB", 37, 21), {}),
        "shrunk.png": (noise("RGB", 131, 59, 2), {}),
        "grey.png": (noise("L", 24, 21), {}),
        "alpha.png": (noise("RGBA", 27, 16), {}),
        "grey-alpha.png": (noise("LA", 25, 17), {}),
        "palette.png": (noise("RGB", 25, 17).quantize(16), {"transparency": 3}),
        "turned.png": (noise("RGB", 33, 19), {"exif": turned}),
        "frames.gif": (noise("RGB", 29, 19).quantize(32), {"save_all": True, "append_images": [noise("L", 29, 19)]}),
        "lossless.webp": (noise("RGBA", 23, 26), {"lossless": True}),
        "lossy.webp": (noise("RGB", 35, 26, 8), {}),
        "turned.jpg": (noise("RGB", 45, 27, 8), {"exif": turned}),
        "grey.jpg": (noise("L", 31, 22, 8), {"progressive": True}),
        "cmyk.jpg": (noise("CMYK", 31, 22, 8), {}),
    }
    for name, (image, options) in images.items():
        image.save(FOLDER / name, **options)
        opened = Image.open(FOLDER / name)
        # Loading applies the orientation but drops alpha, which the processor itself lays on white.
        expect(name, load_image(opened) if "exif" in options else opened)

    # Pillow clips 16-bit grey instead of scaling it, so the processor is given the 8 bits.
    grey = noise("L", 26, 18)
    Image.fromarray(np.asarray(grey).astype(np.uint16) * 257).save(FOLDER / "deep.png")
    expect("deep.png", grey)

    sizes = [(1, 1), (48, 80), (272, 304), (1024, 1024), (1040, 1040), (1920, 1080), (4032, 3024), (199, 1), (20, 3999)]
    sizes += [(int(width), int(height)) for width, height in np.exp(RNG.uniform(3.5, 8.7, (60, 2)))]
    with (FOLDER / "sizes.txt").open("w") as out:
        for width, height in sizes:
            rows, columns = (side // 32 for side in smart_resize(height, width, 32, 64 * 1024, 1024 * 1024))
            print(width, height, columns, rows, file=out)


if __name__ == "__main__":
    main()
