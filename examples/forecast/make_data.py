"""Write made-up hourly readings of 12 electricity meters, one file for each."""

from pathlib import Path

import numpy as np

METERS, DAYS = 12, 202

random = np.random.RandomState(0)
hours = np.arange(DAYS * 24)
folder = Path("data")
folder.mkdir(exist_ok=True)
for meter in range(METERS):
    daily = np.sin(2 * np.pi * (hours / 24 + random.rand()))
    kilowatts = random.uniform(1, 3) * (1 + 0.5 * daily + 0.05 * random.randn(len(hours)))
    if meter == 7:
        kilowatts[120 * 24 : 122 * 24] = 0  # A power cut.
    np.save(folder / f"meter_{meter:02}.npy", kilowatts.astype(np.float32))
print(f"wrote {METERS} files to {folder}/")
