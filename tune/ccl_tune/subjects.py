"""What differs between a search on images and one on albums."""

from dataclasses import dataclass
from typing import Any

from ccl import flags
from ccl.albums import flags as album_flags
from ccl.albums.config import AlbumConfig
from ccl.config import Config

AnyConfig = Config | AlbumConfig


@dataclass(frozen=True)
class Subject:
    paper_settings: dict[str, str]  # the dotted setting of each flag
    default_space: dict[str, list[Any]]
    objectives: tuple[str, ...]
    training: str  # the module with `train`, which a worker imports once it has its resources
    scoring: str  # the module with `score` and `test_winner`


IMAGES = Subject(
    flags.PAPER_SETTINGS,
    {
        "loss.alpha": [1e-5, 1e-4, 1e-3, 0.012, 0.12],
        "adapt.beta": [0.1, 0.2, 0.5],
        "adapt.delta": [0.012, 0.12],
        "adapt.temperature": [15, 30],
    },
    flags.OBJECTIVES,
    "ccl.training.job",
    "ccl_tune.scoring",
)
ALBUMS = Subject(
    album_flags.PAPER_SETTINGS,
    {"loss.sharpness": [1, 3], "loss.delta": [0, 0.8], "loss.mu_as": [0.2, 0.8], "loss.mu_sim": [0, 0.01]},
    album_flags.OBJECTIVES,
    "ccl.albums.job",
    "ccl_tune.albums",
)


def subject_of(config: AnyConfig) -> Subject:
    return ALBUMS if isinstance(config, AlbumConfig) else IMAGES
