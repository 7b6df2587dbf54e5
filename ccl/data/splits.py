"""Which images train, which choose the threshold, and which are scored once at the end."""

from dataclasses import dataclass

import numpy as np

from ccl.console import say
from ccl.data.index import Index, Split
from ccl.data.sampler import mix
from ccl.errors import UserError
from ccl.results import plain

TEST_SHARE = 0.1  # held out where the data has neither `val` nor `test`
MOST_PER_CLASS = 25  # of a validation holdout
MOST_NAMED = 5  # of the problems that do not stop training
ALWAYS_TOLERATED = 5  # bad training images


@dataclass(frozen=True)
class Splits:
    """Splits by role. Each keeps the name that it has in the data, or says that it was held out."""

    train: Split | None
    val: Split | None
    test: Split | None


def assign_roles(index: Index, holdout: float) -> Splits:
    """A `val` with no `test` beside it is the test split, and validation then comes out of `train`."""
    train, val, test = (index.splits.get(name) for name in ("train", "val", "test"))
    if test is None:
        val, test = None, val
    if train and test is None:
        train, test = _hold_out(train, TEST_SHARE, len(train), "test")
    if train and val is None and holdout:
        train, val = _hold_out(train, holdout, MOST_PER_CLASS, "val")
    return Splits(train, val, test)


def require_whole(index: Index, split: Split) -> None:
    """Refuse to score a split that would silently lack an image or a box."""
    spoiled = [problem for problem in index.spoiling if problem.split in (split.name, None)]
    if spoiled:
        more = f" (and {len(spoiled) - 1} more: `ccl check` lists them)" if len(spoiled) > 1 else ""
        first = spoiled[0]
        what = f"the {first.split} split" if first.split else "that"
        raise UserError(f"{index.root / first.file}: {first.reason}{more}; mend {what} first")


def bad_image_allowance(train: Split, share: float) -> int:
    return max(ALWAYS_TOLERATED, int(share * len(train))) if share else 0


def left_out(index: Index, train: Split, share: float) -> list[str]:
    """Name and count the training images that cannot be used; refuse if they are too many."""
    bad = [problem for problem in index.spoiling if problem.split == "train"]
    if bad and (len(bad) > bad_image_allowance(train, share) or not train.columns["width"].any()):
        raise UserError(
            f"{len(bad)} training images cannot be used, such as {index.root / bad[0].file} ({bad[0].reason}): "
            "`ccl check` lists them; mend them or raise --loader.max_bad_share"
        )
    for problem in bad[:20]:
        say(plain(f"Left out {problem.file}: {problem.reason}"))
    if bad:
        say(f"{len(bad)} training image(s) left out; results.json lists them.")
    if (others := index.problem_count - len(bad)) > MOST_NAMED:
        say(f"The data has {others:,} problems that do not stop training; `ccl check` lists them.")
    elif others:
        for problem in (problem for problem in index.problems if problem not in bad):
            say(plain(f"Going on despite {problem.file}: {problem.reason}"))
    return [problem.file for problem in bad]


def _hold_out(train: Split, share: float, most: int, role: str) -> tuple[Split, Split | None]:
    """Take `share` of each class, from the images with boxes or masks if any has them.

    The choice rests on the images' names alone, so every seed and every later evaluation agrees on it.
    """
    columns = train.columns
    annotated = columns["has_boxes"] | columns["has_masks"]
    eligible = np.flatnonzero(annotated if annotated.any() else columns["width"] > 0)
    labels = columns["label"][eligible]
    order = np.lexsort((mix(columns["key"][eligible]), labels))
    eligible, labels = eligible[order], labels[order]
    place = np.arange(len(labels)) - np.searchsorted(labels, labels)
    sizes = np.bincount(columns["label"])
    quota = np.minimum(np.clip(np.round(share * sizes), 1, most), sizes - 1)
    if role == "test":  # leave some of the annotated images for validation
        quota = np.minimum(quota, (np.bincount(labels, minlength=len(sizes)) + 1) // 2)
    held = np.zeros(len(train), bool)
    held[eligible[place < quota[labels]]] = True
    if not held.any():
        return train, None
    return train.select(train.name, ~held), train.select(f"{role} (held out of train)", held)
