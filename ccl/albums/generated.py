"""Generated albums whose important photos are known, as stored features with a scores.csv.

A photo is one of four kinds. Highlights belong to one event and matter most. Common photos look the same in two
events and matter nearly as much. Routine photos hint at the event and matter little, and the rest are noise.
"""

from pathlib import Path

import numpy as np

from ccl.albums.layouts.attach import SCORES
from ccl.errors import UserError
from ccl.files import make_folder, write_text

EVENTS = (
    "beach",
    "cruise",
    "birthday",
    "wedding",
    "hiking",
    "skiing",
)  # neighbours share their common photos
WIDTH, SCENES = 64, 3  # features of a photo, and an event's different highlights and routines

# Of highlights, common photos, routine ones and noise:
SHARES = (0.15, 0.15, 0.3, 0.4)
BLURS = (0.7, 0.35, 0.7, 1.0)
ROUTINE = 0.5  # the strength of a routine photo's scene
WORTH = (1.6, 1.3, 0.0, -0.5)
VOTES = np.array([-2, 0, 1, 2])  # as CUFED's five raters had them


def write_albums(out: Path, seed: int = 0, per_event: int = 30) -> int:
    """Returns the number of albums."""
    if out.exists() and (not out.is_dir() or any(out.iterdir())):
        raise UserError(f"--out: {out} is not empty: choose a new folder")
    random = np.random.default_rng(seed)
    highlights, routine = random.normal(size=(2, len(EVENTS), SCENES, WIDTH))
    common = random.normal(size=(len(EVENTS) // 2, 1, WIDTH)).repeat(SCENES, 1)
    lines = ["album,photo,score"]
    for label, event in enumerate(EVENTS):
        folder = make_folder(out / "features" / event)
        scenes = np.stack(
            [highlights[label], common[label // 2], ROUTINE * routine[label], 0 * routine[label]]
        )
        for number in range(per_event):
            kinds = random.choice(len(SHARES), random.integers(12, 48), p=SHARES)
            features = scenes[kinds, random.integers(SCENES, size=len(kinds))]
            features += np.take(BLURS, kinds)[:, None] * random.normal(size=features.shape)
            np.save(folder / f"{number}.npy", features.astype(np.float16))
            opinions = np.take(WORTH, kinds)[:, None] + 0.6 * random.normal(size=(len(kinds), 5))
            scores = VOTES[np.abs(opinions[..., None] - VOTES).argmin(2)].mean(1)
            lines += [f"{event}/{number},{row},{score:g}" for row, score in enumerate(scores)]
    write_text(out / SCORES, "\n".join(lines) + "\n")
    return len(EVENTS) * per_event
