"""A picture between two texts, with its embeddings and the logits."""

from pathlib import Path

import numpy as np
import torch
from PIL import Image
from reference import MAX_REDRAWS, Reference
from settings import Settings
from transformers import Qwen2VLImageProcessor

NORMALISATION = {"image_mean": [0.5] * 3, "image_std": [0.5] * 3}
SIZE = (101, 150)  # is resized to 5 rows of 3 cells
CELLS = 15
BEFORE, AFTER = 7, 12


def write_picture(reference: Reference, s: Settings, ids: dict[str, int], out: Path) -> None:
    """Writes image.png and the vision files, drawing pictures and texts until no choice of the model is close."""
    rng, pad = np.random.default_rng(s.seed), ids["<|image_pad|>"]
    processor = Qwen2VLImageProcessor(patch_size=16, merge_size=2, **NORMALISATION)
    for _ in range(MAX_REDRAWS):
        picture = Image.frombytes("RGB", (13, 19), rng.bytes(3 * 13 * 19)).resize(SIZE)
        text = [int(token) for token in rng.integers(ids["<|endoftext|>"], size=BEFORE + AFTER)]
        tokens = [*text[:BEFORE], ids["<|vision_start|>"], *[pad] * CELLS, ids["<|vision_end|>"], *text[BEFORE:]]
        inputs = dict(processor(images=[picture], return_tensors="pt"))
        inputs["mm_token_type_ids"] = (torch.tensor([tokens]) == pad).int()
        if reference.margins(tokens, inputs).min() >= s.margin / 2:
            break
    else:
        raise SystemExit("every picture has a near-tie: try another seed or a smaller margin")
    picture.save(out / "image.png")
    (out / "vision_tokens.txt").write_text(" ".join(map(str, tokens)) + "\n")
    np.save(out / "vision_logits.npy", reference.logits(tokens, inputs))
    embeddings = reference.model.model.visual(inputs["pixel_values"], inputs["image_grid_thw"]).pooler_output
    np.save(out / "vision_embeddings.npy", embeddings.numpy())
