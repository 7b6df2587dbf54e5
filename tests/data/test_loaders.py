import shutil

import numpy as np
import pytest
import torch
from PIL import Image
from torchvision.transforms.v2 import functional as reference

from ccl.config import LoaderConfig
from ccl.data import augment
from ccl.data.geometry import boxes_in_view
from ccl.data.index import load_index
from ccl.data.loader import load_batches
from ccl.data.sampler import Sampler, fixed_plan
from ccl.errors import UserError
from tests.support import needs_dali

SIZE = 96
BACKENDS = ["torch", pytest.param("dali", marks=needs_dali)]


def pixels(split, plans, backend, device, workers=0):
    batches = load_batches(split, plans, SIZE, LoaderConfig(backend=backend, workers=workers), device)
    return torch.cat([batch.images for batch in batches]).cpu().float()


def with_operation(name, sign=1, count=6):
    choice = np.full((count, 1), augment.OPERATIONS.index(name), np.int32)
    return fixed_plan(np.arange(count) * 9)._replace(operations=choice, signs=np.full_like(choice, sign))


@pytest.fixture(scope="module")
def split(scenes):
    return load_index(scenes).splits["train"]


@needs_dali
@pytest.mark.parametrize("kind", ["none", "shift", "crop"])
def test_both_loaders_give_the_same_pixels(split, device, kind):
    plans = list(Sampler(split, LoaderConfig(augment=kind), 0, 20).plans(range(4)))
    difference = (pixels(split, plans, "dali", device) - pixels(split, plans, "torch", device)).abs()
    assert difference.mean((1, 2, 3)).max() < 1  # levels of 255, as docs/training.md states


@needs_dali
def test_both_loaders_give_the_same_rand_augment(split, device):
    plans = [with_operation(name, sign) for name in augment.OPERATIONS for sign in (-1, 1)]
    difference = (pixels(split, plans, "dali", device) - pixels(split, plans, "torch", device)).abs()
    by_operation = dict(
        zip(augment.OPERATIONS, difference.reshape(len(augment.OPERATIONS), -1).mean(1), strict=True)
    )
    assert by_operation.pop("equalize") < 6  # it stretches these flat scenes, and their differences with them
    assert max(by_operation.values()) < 1.5, by_operation


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("brightness", lambda image: reference.adjust_brightness(image, 1.27)),
        ("color", lambda image: reference.adjust_saturation(image, 1.27)),
        ("contrast", lambda image: reference.adjust_contrast(image, 1.27)),
        (
            "sharpness",
            lambda image: reference.adjust_sharpness(image / 255, 1.27) * 255,
        ),  # 8 bits would truncate
        ("posterize", lambda image: reference.posterize(image, 7)),
        ("solarize", lambda image: reference.solarize(image, 179)),
        ("equalize", reference.equalize),
        ("rotate", lambda image: reference.rotate(image, 9)),
        ("translate_x", lambda image: reference.affine(image, 0, [-13, 0], 1, [0, 0])),
    ],
)
def test_operations_are_torchvisions_at_magnitude_nine(split, name, expected):
    plain, changed = (
        pixels(split, [with_operation(op)], "torch", torch.device("cpu")) for op in ("identity", name)
    )
    error = (changed - expected(plain.to(torch.uint8))).abs().mean()
    assert error < 0.7 and error < (changed - plain).abs().mean()


@pytest.mark.parametrize("backend", BACKENDS)
def test_boxes_follow_the_pixels(tmp_path, device, backend):
    for name in "ab":
        image = Image.new("RGB", (300, 200))
        image.paste("white", (90, 50, 240, 160))
        (tmp_path / name).mkdir()
        image.save(tmp_path / name / "1.png")
    (tmp_path / "boxes.csv").write_text("file,x0,y0,x1,y1\na/1.png,90,50,240,160\nb/1.png,90,50,240,160\n")
    split = load_index(tmp_path).splits["train"]
    plans = list(Sampler(split, LoaderConfig(augment="crop"), 0, 2).plans(range(10)))
    views = [(window, flip) for plan in plans for window, flip in zip(plan.windows, plan.flips, strict=True)]
    for image, (window, flip) in zip(pixels(split, plans, backend, device), views, strict=True):
        y, x = np.nonzero(image[0].numpy() > 127)
        seen = np.array([x.min(), y.min(), x.max() + 1, y.max() + 1])
        assert np.abs(boxes_in_view(split[0], window, SIZE, flip)[0] - seen).max() <= 1


@pytest.mark.parametrize("backend", BACKENDS)
def test_odd_files_keep_their_stored_pixels(real_data, tmp_path, device, backend):
    for name in "ab":
        shutil.copytree(real_data / "odd_images", tmp_path / name)
    split = load_index(tmp_path).splits["train"]
    loaded = pixels(split, [fixed_plan(np.arange(len(split)))], backend, device)
    for index, image in enumerate(loaded):
        with Image.open(tmp_path / split[index].file) as stored:
            expected = reference.pil_to_tensor(stored.convert("RGB").resize((SIZE, SIZE), Image.BILINEAR))
        assert (image - expected).abs().mean() < 1, split[index].file


@pytest.mark.parametrize("backend", BACKENDS)
def test_workers_and_a_short_last_batch_change_nothing(split, device, backend):
    plans = [fixed_plan(np.arange(7)), fixed_plan(np.arange(7, 14)), fixed_plan(np.array([14]))]
    expected = pixels(split, [fixed_plan(np.arange(15))], backend, device)
    assert torch.equal(pixels(split, plans, backend, device, workers=2), expected)


@pytest.mark.parametrize("backend", BACKENDS)
def test_an_image_that_goes_bad_later_is_named(scenes, tmp_path, device, backend):
    split = load_index(shutil.copytree(scenes, tmp_path / "data")).splits["train"]
    victim = split.root / split[3].file
    victim.write_bytes(victim.read_bytes()[:900])
    arguments = split, [fixed_plan(np.arange(6))], SIZE, LoaderConfig(backend=backend), device
    (batch,) = load_batches(*arguments, substitute=True)
    assert batch.indices.tolist() == [0, 1, 2, 4, 4, 5] and list(batch.unreadable) == [split[3].file]
    with pytest.raises(UserError, match=f"{victim}: truncated"):
        list(load_batches(*arguments))


@pytest.mark.parametrize("backend", BACKENDS)
def test_a_data_folder_that_vanishes_gets_a_message(scenes, tmp_path, device, backend):
    split = load_index(shutil.copytree(scenes, tmp_path / "data")).splits["train"]
    shutil.rmtree(split.root)
    with pytest.raises(UserError, match="is the data still there"):
        list(
            load_batches(
                split,
                [fixed_plan(np.arange(2))],
                SIZE,
                LoaderConfig(backend=backend),
                device,
                substitute=True,
            )
        )


@needs_dali
def test_the_gpu_graph_is_defined_and_serialised():
    from ccl.data.dali_loader import define

    on_gpu, on_cpu = (define([], 8, 2, 224, gpu, None).serialize() for gpu in (True, False))
    assert on_gpu.count(b"mixed") > on_cpu.count(b"mixed")
    assert b"WarpAffine" in on_gpu and b"\x03gpu" in on_gpu and b"\x03gpu" not in on_cpu
