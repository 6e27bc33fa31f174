"""Makes variations of a few pictures, and prints how far each is from its source."""

import json
import os

import hub
import numpy as np
import torch
from PIL import Image
from pipeline import Variations

with open("settings.json") as file:
    settings = json.load(file)
if not os.path.isdir(settings["vae"]):
    hub.download(settings["vae"])

torch.manual_seed(0)
rng = np.random.default_rng(0)
pipe = Variations(settings)
for index in range(settings["images"]):
    source = rng.integers(0, 256, (16, 16, 3), dtype=np.uint8)
    result = pipe(Image.fromarray(source), settings["strength"])
    result.save(f"variation-{index}.png")
    pixels = np.asarray(result)
    print(f"step {index} loss {np.abs(pixels / 255 - source / 255).mean():.4f} brightest {pixels.max()}")
