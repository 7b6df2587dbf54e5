"""Class folders of generated JPEG files as large as ILSVRC's usually are: 500 x 375, about 100 kB."""

import os
from pathlib import Path

import cv2
import numpy as np

DISTINCT = 50  # the other files are hard links to these


def write_photos(folder: Path, classes: int, train: int, test: int = 32) -> Path:
    rng, originals = np.random.default_rng(0), []
    rows = ["file,x0,y0,x1,y1"]
    for split, count in ("train", max(train, classes)), ("test", test):
        for number in range(count):
            path = folder / split / f"{number % classes}" / f"{split}{number}.jpg"
            path.parent.mkdir(parents=True, exist_ok=True)
            if len(originals) < DISTINCT:
                layers = (cv2.resize(rng.normal(0, 24, (n, n, 3)), (500, 375)) for n in (3, 6, 12, 48, 300))
                cv2.imwrite(str(path), (128 + sum(layers)).clip(0, 255).astype(np.uint8))
                originals.append(path)
            else:
                os.link(originals[number % DISTINCT], path)
            rows += [f"{path.relative_to(folder)},100,80,400,300"] * (split == "test")
    (folder / "boxes.csv").write_text("\n".join(rows))
    return folder
