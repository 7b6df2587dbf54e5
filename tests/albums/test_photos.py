"""From folders of photos, through `features` and `train`, to `rank`."""

import json
import shutil

import numpy as np
import pytest
import torch
from PIL import ExifTags, Image, ImageOps
from torchvision import transforms

from ccl.albums.config import FeatureConfig
from ccl.albums.extraction import Extractor
from ccl.albums.records import photo_album
from ccl.cli import main
from ccl.data.loader import dali_installed
from ccl.models.lookup import load_model
from tests.albums.support import flags, photo, photo_albums, write
from tests.support import same_weights

ODD = '<b>"a" & =b'  # as an event's and a photo's name


@pytest.fixture
def extract(backbone, device):
    def extract(folder, **settings):
        config = FeatureConfig(backbone=str(backbone), batch_size=3, workers=0, **settings)
        return Extractor(config, device).extract([photo_album("album", [], folder)])[0]

    return extract


@pytest.mark.parametrize("loader", ["torch", "dali"][: 1 + dali_installed()])
def test_features_are_of_the_upright_centre_crop(extract, backbone, tmp_path, loader):
    for orientation in range(1, 9):
        exif = Image.Exif()
        exif[ExifTags.Base.Orientation] = orientation
        Image.open(photo(tmp_path / f"{orientation}.png")).save(tmp_path / f"{orientation}.png", exif=exif)
    crop = transforms.Compose([transforms.Resize(48), transforms.CenterCrop(42), transforms.ToTensor()])
    images = [crop(ImageOps.exif_transpose(Image.open(tmp_path / f"{i}.png"))) for i in range(1, 9)]
    expected = load_model(backbone).network.eval()(torch.stack(images)).original.detach()
    distances = torch.cdist(
        torch.from_numpy(extract(tmp_path, loader=loader).features).double(), expected.double()
    )
    assert distances.diagonal().max() < 0.1 * distances.fill_diagonal_(np.inf).min()


def test_capture_time_orders_an_album_only_if_every_photo_has_one(extract, tmp_path):
    for seed, (name, taken) in enumerate(
        {"1": "2020:05:02 09:00:00", "2": "2020:05:01 23:00:00", "10": "2019:12:31 08:00:00"}.items()
    ):
        photo(tmp_path / f"{name}.jpg", seed, taken)
    timed = extract(tmp_path)
    assert (timed.order, timed.photos) == ("capture time", ["10.jpg", "2.jpg", "1.jpg"])
    photo(tmp_path / "11.jpg", taken="0000:00:00 00:00:00")
    named = extract(tmp_path)
    assert (named.order, named.photos) == ("file name", ["1.jpg", "2.jpg", "10.jpg", "11.jpg"])
    np.testing.assert_allclose(timed.features, named.features[2::-1], rtol=1e-3, atol=1e-6)


def test_the_cache_serves_until_a_photo_changes_or_it_is_damaged(extract, tmp_path, monkeypatch):
    monkeypatch.setenv("CCL_CACHE", str(tmp_path / "cache"))
    folder = photo(tmp_path / "album/1.jpg").parent
    first = extract(folder).features
    [file] = (tmp_path / "cache").rglob("*.safetensors")
    written = file.stat().st_ino
    assert np.array_equal(extract(folder).features, first) and file.stat().st_ino == written
    file.write_bytes(file.read_bytes()[:-4] + b"oops")
    assert np.array_equal(extract(folder).features, first)
    photo(folder / "1.jpg", seed=1)
    assert not np.array_equal(extract(folder).features, first)


@pytest.fixture(scope="module")
def chain(backbone, tmp_path_factory):
    """Photos with scores, their features, and a run on those. Read only."""
    folder = tmp_path_factory.mktemp("chain")
    photos = photo_albums(folder / "photos", ("party", ODD), albums=4)
    write(
        photos / "scores.csv",
        "file,score\n" + "".join(f"party/a{a}/{i}.jpg,{i}\n" for a, i in np.ndindex(4, 3)),
    )
    for command in (
        ["features", "--data", photos, "--out", folder / "features", "--features.backbone", backbone],
        ["train", *flags(folder / "features", folder / "run")],
    ):
        assert main(["albums", *map(str, command)]) == 0
    return folder


def test_photos_train_and_evaluate_as_their_features_do(chain, backbone, command, tmp_path):
    results = command(
        "albums", "train", *flags(chain / "photos", tmp_path / "run", {"features.backbone": backbone})
    ).results
    assert same_weights(tmp_path / "run", chain / "run") and (
        results["albums"],
        results["scored_albums"],
    ) == (2, 1)
    evaluate = (
        "albums",
        "evaluate",
        "--model",
        chain / "run",
        "--split",
        "all",
        "--out",
        tmp_path / "scores",
        "--data",
    )
    assert command(*evaluate, chain / "photos").results == command(*evaluate, chain / "features").results


def test_rank_lists_an_unreadable_photo_and_orders_the_rest(chain, command, tmp_path, capsys):
    folder = shutil.copytree(chain / "photos/party/a0", tmp_path / "album")
    photo(folder / f"{ODD}.jpg", seed=99)
    write(folder / "bad.jpg", "text")
    outcome = command("albums", "rank", "--model", chain / "run", "--out", tmp_path / "out", folder)
    results, page = outcome.results, (tmp_path / "out/report.html").read_text()
    assert outcome.status == 1 and [row["file"] for row in results["problems"]] == ["bad.jpg"]
    assert {row["file"] for row in results["photos"]} == {"0.jpg", "1.jpg", "2.jpg", f"{ODD}.jpg"}
    assert results["supervised"] and "Warning" not in outcome.stderr
    shares = [row["importance"] for row in results["photos"]]
    assert shares == sorted(shares, reverse=True) and results["event"] == max(
        results["probabilities"], key=results["probabilities"].get
    )
    assert [
        sum(row["by_event"][event] for row in results["photos"]) for event in ("party", ODD)
    ] == pytest.approx([1, 1])
    assert (
        page.count("data:image/jpeg") == 8 and ODD not in page and "&lt;b&gt;" in page and "bad.jpg" in page
    )
    main(["albums", "rank", "--model", str(chain / "run"), str(folder)])
    assert json.loads(capsys.readouterr().out) == results


def test_mistakes(chain, backbone, album_run, command, tmp_path):
    photos = photo_albums(tmp_path / "photos", albums=2, photos=1)
    features = ("albums", "features", "--data", photos, "--features.backbone")
    assert command(*features, "resnet50.nonesuch", "--out", tmp_path / "a").refused(
        "--features.backbone", "timm name"
    )
    assert command(*features, backbone, "--out", chain / "photos").refused("holds other files")
    assert command(*features, backbone, "--out", photos / "out").refused("inside the data")
    (photos / "trip/a1/0.jpg").write_bytes((photos / "trip/a1/0.jpg").read_bytes()[:700])
    assert command(*features, backbone, "--out", tmp_path / "a").refused(
        photos / "trip/a1/0.jpg", "truncated"
    )
    assert command("albums", "features", "--data", chain / "features", "--out", tmp_path / "b").refused(
        "features already"
    )

    rank = ("albums", "rank", "--model")
    assert command(*rank, chain / "run", photos / "trip/a1").refused("no photo that can be read")
    assert command("albums", "train", "--data", tmp_path / "a", "--out", tmp_path / "b").refused(
        "did not finish"
    )
    assert command(*rank, chain / "run", tmp_path / "a").refused("empty album")
    assert command(*rank, chain / "run", photos / "trip/a0/0.jpg").refused("give a folder of photos")
    assert command(*rank, album_run, photos / "trip/a0").refused("unknown backbone")
    assert command(*rank, backbone, photos / "trip/a0").refused("a model of images")
    assert command("locate", "--model", chain / "run", "--out", tmp_path / "c", photos).refused(
        "model.safetensors"
    )
    evaluate = ("albums", "evaluate", "--model", chain / "run", "--out", tmp_path / "d", "--data")
    assert command(*evaluate, photos).refused("'trip', which no training album has")
    other = shutil.copytree(chain / "features", tmp_path / "other")
    write(
        other / "albums.json",
        json.loads((other / "albums.json").read_text()) | {"backbone": "resnet18.tv_in1k"},
    )
    assert command(*evaluate, other).refused("features of resnet18.tv_in1k")


@pytest.mark.download
def test_real_photos_from_features_to_rank(real_data, command, tmp_path):
    """Two species of birds stand for two events."""
    species = sorted((real_data / "CUB_200_2011/images").iterdir())[:17:16]
    for folder in species:
        for i, file in enumerate(sorted(folder.iterdir())[:20]):
            album = tmp_path / ("photos" if i < 16 else "new") / folder.name / str(i // 4)
            album.mkdir(parents=True, exist_ok=True)
            shutil.copy(file, album)
    features, run = tmp_path / "features", tmp_path / "run"
    extracted = command(
        "albums",
        "features",
        "--data",
        tmp_path / "photos",
        "--out",
        features,
        "--features.backbone",
        "resnet18.tv_in1k",
    )
    assert (extracted.results["photos"], extracted.results["width"]) == (32, 512)
    assert command("albums", "train", "--data", features, "--out", run).results["accuracy"] == 100
    for folder in species:
        ranked = command(
            "albums", "rank", "--model", run, "--out", tmp_path / "out", tmp_path / "new" / folder.name / "4"
        )
        assert ranked.results["event"] == folder.name and len(ranked.results["photos"]) == 4
