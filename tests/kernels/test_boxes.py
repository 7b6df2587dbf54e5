"""The box ops against OpenCV, on both paths. Without a GPU, the Triton path runs in the interpreter."""

import threading

import cv2
import numpy as np
import pytest
import torch

from benchmarks import contour_baseline as oracle
from ccl_kernels import best_iou, cam_boxes, score_maps
from ccl_kernels.boxes import MAX_SIDE, contours, level_sets, opencv

both_paths = pytest.mark.parametrize("backend", ["torch", "triton"])


@pytest.fixture
def interpreted(backend, device):
    return backend == "triton" and device.type == "cpu"


@pytest.fixture
def wide_programs(interpreted, monkeypatch):
    """The interpreter's time goes by steps and hardly by lanes, so large maps get one wide program."""
    if interpreted:
        monkeypatch.setitem(contours.WALK, "LANES", 4096)
        monkeypatch.setattr(contours, "WALKERS", 4096)


def noise(rng, shape):
    return rng.integers(0, 256, shape)


def speckle(rng, shape):
    """Few values, so that diagonal contacts, thin lines and small holes abound."""
    return rng.choice(rng.integers(0, 256, 3), shape, p=rng.dirichlet([3, 3, 3]))


def rings(rng, shape):
    """Nested squares, circles or diamonds, some of them one pixel thick or cut by the border."""
    offsets = np.indices(shape) - rng.integers(0, shape)[:, None, None]
    radius = np.linalg.norm(offsets, rng.choice([1, 2, np.inf]), axis=0).astype(int) // rng.integers(1, 3)
    return rng.integers(0, 256, radius.max() + 1)[radius]


def ties(rng, shape):
    """Copies of one small pattern: many contours share the largest area."""
    tile = np.pad(speckle(rng, rng.integers(1, 5, 2)), (0, 1))
    present = rng.random(shape) < 0.7
    return np.kron(present, tile)[: shape[0], : shape[1]]


def borders(rng, shape):
    """A bright frame with gaps, which decide whether the inside is a hole."""
    image = rng.integers(128, 256, shape)
    image[1:-1, 1:-1] = speckle(rng, shape)[1:-1, 1:-1] // 2
    return image


def smooth(rng, shape):
    """As activation maps are: most levels hold one region."""
    return oracle.score_map(rng.random(rng.integers(2, 5, 2)), (shape[0] + 1, shape[1] + 1))[1:, 1:] * 255


def dented(rng, shape):
    """A smooth map with a pit and a spike, each of which adds a contour to some levels."""
    image = smooth(rng, shape)
    image[tuple(rng.integers(0, shape, (2, 2)).T)] = rng.integers(0, 256, 2)
    return image


PATTERNS = [noise, speckle, rings, ties, borders, smooth, dented]


def draw(patterns, shape, device):
    """One seeded image for each of `patterns`, and three true boxes each, some of them padding."""
    rng = np.random.default_rng(shape)
    images = np.stack([pattern(rng, shape) for pattern in patterns]).astype(np.uint8)
    true_boxes = np.sort(rng.integers(0, shape[::-1], (len(images), 3, 2, 2)), axis=2).reshape(-1, 3, 4)
    true_boxes[:, ::2][rng.random((len(images), 2)) < 0.5] = -1
    return torch.from_numpy(images).to(device), torch.from_numpy(true_boxes).to(device)


def assert_ious_match(images, true_boxes, backend):
    found = torch.stack(best_iou(images, images.shape[1:], true_boxes, backend=backend), 1).cpu().numpy()
    for ours, image, truth in zip(found, images.cpu().numpy(), true_boxes.cpu().numpy(), strict=True):
        np.testing.assert_array_equal(ours, oracle.best_iou(image, truth[truth[:, 2] >= 0], range(256)))


def assert_boxes_match(images, backend):
    thresholds = np.random.default_rng(0).random(len(images))
    found = cam_boxes(images, images.shape[1:], torch.from_numpy(thresholds), backend=backend)
    for ours, image, threshold in zip(found.tolist(), images.cpu().numpy(), thresholds, strict=True):
        boxes, largest = oracle.contour_boxes(image, *oracle.levels_at(image, [threshold]))
        assert ours == boxes[largest].tolist()


@both_paths
def test_counts_equal_those_of_wsolevaluation(real_data, device, backend, interpreted, wide_programs):
    data = np.load(real_data / "box_scoring.npz")
    images, rows = torch.from_numpy(data["maps"]), torch.from_numpy(data["boxes"]).long()
    truths = [rows[rows[:, 0] == i, 1:] for i in range(len(images))]
    true_boxes = torch.nn.utils.rnn.pad_sequence(truths, batch_first=True, padding_value=-1)
    if interpreted:
        assert_ious_match(images[:3], true_boxes[:3], backend)
        return
    ious = best_iou(images.to(device), (224, 224), true_boxes, backend=backend)
    levels = torch.tensor([oracle.levels_at(image, np.arange(0, 1, 0.001)) for image in data["maps"]])
    for iou, name in zip(ious, ["hits_largest", "hits_any"], strict=True):
        hits = [(iou.cpu().gather(1, levels) >= delta).sum(0) for delta in (0.3, 0.5, 0.7)]
        np.testing.assert_array_equal(torch.stack(hits), data[name])


@both_paths
@pytest.mark.parametrize("shape", [(1, 1), (1, 9), (8, 1), (2, 2), (9, 14), (15, 11)], ids=str)
def test_contours_are_opencvs(shape, device, backend, interpreted, wide_programs):
    images, true_boxes = draw(PATTERNS * (1 if interpreted else 20), shape, device)
    assert_ious_match(images, true_boxes, backend)
    assert_boxes_match(images, backend)


@pytest.mark.parametrize("backend", ["torch", pytest.param("triton", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("shape", [(62, 127), (150, 97)], ids=str)
def test_contours_of_larger_maps_are_opencvs(shape, device, backend):
    images, true_boxes = draw(PATTERNS, shape, device)
    assert_ious_match(images, true_boxes, backend)
    assert_boxes_match(images, backend)


@pytest.mark.parametrize("backend", ["torch", pytest.param("triton", marks=pytest.mark.gpu)])
def test_maps_of_the_largest_size(device, backend):
    images, _ = draw([smooth, rings, dented, borders], (MAX_SIDE, MAX_SIDE), device)
    assert_boxes_match(images, backend)


@both_paths
def test_work_split_into_many_pieces(device, backend, monkeypatch):
    monkeypatch.setattr(contours, "CHUNK_PIXELS", 256)
    monkeypatch.setattr(contours, "PIXELS_PER_SEED", 32)
    monkeypatch.setattr(level_sets, "STACK_PIXELS", 256)
    images, true_boxes = draw([noise, rings, dented], (7, 8), device)
    assert_ious_match(images, true_boxes, backend)
    assert_boxes_match(images, backend)


@both_paths
def test_a_ring_worked_out_by_hand(device, backend):
    image = torch.zeros((1, 10, 12), dtype=torch.uint8, device=device)
    image[0, 1:8, 2:9] = 200
    image[0, 3:6, 4:7] = 100
    assert cam_boxes(image, (10, 12), 0.5, backend=backend).tolist() == [[2, 1, 9, 8]]
    around_hole = torch.tensor([[[3, 2, 8, 7]]])
    iou = best_iou(image, (10, 12), around_hole, backend=backend)
    assert iou.largest[0].tolist() == [36 / 64] * 200 + [0] * 56
    assert iou.any[0].tolist() == [36 / 64] * 100 + [1] * 100 + [0] * 56


@both_paths
def test_thresholds_are_clipped_and_truncated_in_float64(device, backend):
    image = torch.tensor([[[0, 1, 29, 30, 100, 0]]], dtype=torch.uint8, device=device).expand(5, 1, 6)
    thresholds = torch.tensor([-1, 0.29, 0.295, 1, 7], dtype=torch.float64)  # 0.29 * 100 is just below 29
    boxes = cam_boxes(image, (1, 6), thresholds, backend=backend)
    assert boxes.tolist() == [[1, 0, 5, 0], [2, 0, 5, 0], [3, 0, 5, 0], [0] * 4, [0] * 4]


@both_paths
def test_levels_choose_the_columns(device, backend, wide_programs):
    images, true_boxes = draw([smooth, speckle, rings], (6, 7), device)
    share = torch.tensor([[0.4], [0.02], [0]])
    levels = (torch.rand((3, 256), generator=torch.Generator().manual_seed(0)) < share).to(device)
    some = best_iou(images, (6, 7), true_boxes, levels=levels, backend=backend)
    every = best_iou(images, (6, 7), true_boxes, backend="torch")
    assert torch.equal(torch.stack(some), torch.stack(every) * levels)


@both_paths
def test_no_maps_and_no_true_boxes(device, backend):
    maps = torch.eye(3, device=device)[None]
    for true_boxes in (torch.full((1, 2, 4), -1), torch.zeros((1, 0, 4), dtype=torch.int32)):
        assert not torch.stack(best_iou(maps, (4, 5), true_boxes, backend=backend)).any()
    assert score_maps(maps[:0], (4, 5), backend=backend).shape == (0, 4, 5)
    assert cam_boxes(maps[:0], (4, 5), 0.5, backend=backend).shape == (0, 4)
    assert best_iou(maps[:0], (4, 5), true_boxes[:0], backend=backend).any.shape == (0, 256)


@both_paths
@pytest.mark.parametrize("interpolation", ["bicubic", "bilinear"])
@pytest.mark.parametrize(
    ("source", "size"),
    [((7, 7), (112, 112)), ((5, 9), (33, 70)), ((1, 4), (3, 9)), ((40, 31), (13, 17)), ((6, 6), (6, 6))],
    ids=str,
)
def test_score_maps_are_opencvs(source, size, interpolation, device, backend):
    maps = torch.randn((2, *source), generator=torch.Generator().manual_seed(0))
    scores = score_maps(maps.to(device), size, interpolation=interpolation, backend=backend).cpu()
    expected = [oracle.score_map(cam, size, interpolation) for cam in maps.numpy()]
    np.testing.assert_allclose(scores, expected, rtol=0, atol=0 if backend == "torch" else 1e-5)
    assert scores.amin((1, 2)).tolist() == [0, 0]
    assert scores.amax((1, 2)).tolist() == [1, 1]


@both_paths
@pytest.mark.filterwarnings("ignore::RuntimeWarning")  # the interpreter computes in NumPy
def test_constant_and_non_finite_maps_become_zeros(device, backend):
    maps = torch.full((5, 3, 3), 0.3, device=device)
    maps[1:, 1, 1] = torch.tensor([torch.nan, torch.inf, -torch.inf, 1])
    assert score_maps(maps, (10, 11), backend=backend).flatten(1).any(1).tolist() == [False] * 4 + [True]
    assert cam_boxes(maps, (10, 11), 0.5, backend=backend).any(1).tolist() == [False] * 4 + [True]


@both_paths
@pytest.mark.parametrize(
    ("dtype", "interpolation"), [(torch.bfloat16, "bicubic"), (torch.float64, "bilinear")], ids=str
)
def test_float_maps_are_traced_at_eight_bits(dtype, interpolation, device, backend, wide_programs):
    maps = torch.randn((4, 3, 2), generator=torch.Generator().manual_seed(0)).to(device, dtype)
    maps = maps.permute(2, 1, 0).requires_grad_()
    size, true_boxes = (9, 12), torch.tensor([[[1, 2, 7, 6]], [[4, 0, 11, 5]]])
    options = {"interpolation": interpolation, "backend": backend}
    images = (score_maps(maps, size, **options) * 255).byte()
    assert torch.equal(cam_boxes(maps, size, 0.6, **options), cam_boxes(images, size, 0.6, backend="torch"))
    expected = best_iou(images, size, true_boxes, backend="torch")
    assert torch.equal(torch.stack(best_iou(maps, size, true_boxes, **options)), torch.stack(expected))


def test_the_cpu_path_runs_on_pytorchs_thread_count(monkeypatch):
    images, true_boxes = draw(PATTERNS[:6], (20, 20), "cpu")
    together, opencv_threads, before = threading.Barrier(3, timeout=20), set(), cv2.getNumThreads()

    def in_step(*arguments):
        together.wait()
        opencv_threads.add(cv2.getNumThreads())
        return level_sets.contour_boxes(*arguments)

    monkeypatch.setattr(torch, "get_num_threads", lambda: 3)
    monkeypatch.setattr(opencv, "contour_boxes", in_step)
    assert_ious_match(images, true_boxes, "torch")
    assert opencv_threads == {1}
    assert cv2.getNumThreads() == before


MAPS, BOXES = torch.ones(2, 3, 3), torch.ones((2, 1, 4), dtype=torch.int64)
MISTAKES = {
    r"maps must be \[N, h, w\].*\[3, 3\]": lambda: score_maps(MAPS[0], (8, 8)),
    r"maps must be \[N, h, w\].*\[2, 0, 3\]": lambda: cam_boxes(MAPS[:, :0], (8, 8), 0.5),
    "floating point, not torch.uint8": lambda: score_maps(MAPS.byte(), (3, 3)),
    "floating point or uint8": lambda: cam_boxes(MAPS.long(), (3, 3), 0.5),
    "uint8 maps are not resized": lambda: best_iou(MAPS.byte(), (8, 8), BOXES),
    r"size must be.*\(0, 8\)": lambda: score_maps(MAPS, (0, 8)),
    r"size must be.*\(8,\)": lambda: score_maps(MAPS, (8,)),
    f"size must be.*{MAX_SIDE + 1}": lambda: score_maps(MAPS, (8, MAX_SIDE + 1)),
    "interpolation must be": lambda: score_maps(MAPS, (8, 8), interpolation="nearest"),
    "backend must be": lambda: score_maps(MAPS, (8, 8), backend="cuda"),
    "thresholds must be": lambda: cam_boxes(MAPS, (8, 8), torch.ones(3)),
    r"true_boxes must be.*\[2, 4\]": lambda: best_iou(MAPS, (8, 8), BOXES[:, 0]),
    r"true_boxes must be.*\[1, 1, 4\]": lambda: best_iou(MAPS, (8, 8), BOXES[:1]),
    "must hold integers": lambda: best_iou(MAPS, (8, 8), BOXES.float()),
    "levels must be.*float32": lambda: best_iou(MAPS, (8, 8), BOXES, levels=torch.ones(2, 256)),
    r"levels must be.*\[256\]": lambda: best_iou(MAPS, (8, 8), BOXES, levels=torch.ones(256).bool()),
}


@pytest.mark.parametrize("message", MISTAKES)
def test_bad_arguments_are_named(message):
    with pytest.raises(ValueError, match=message):
        MISTAKES[message]()
