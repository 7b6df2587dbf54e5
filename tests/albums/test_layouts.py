"""Each layout as its publisher has it, lists as people save them, and what is refused."""

import numpy as np
import pytest
import torch

from ccl.albums.config import FeatureConfig
from ccl.albums.data import assign_roles, load_albums
from ccl.albums.layouts import read_albums
from ccl.errors import UserError
from ccl.world import World
from tests.albums.support import album, photo, photo_albums, write


def by_name(root):
    return {each.name: each for each in read_albums(root).albums}


@pytest.fixture
def photos(tmp_path):
    return photo_albums(tmp_path / "photos", albums=2, photos=2)


@pytest.fixture
def stored(tmp_path):
    for event, number in np.ndindex(2, 3):
        write(tmp_path / f"stored/features/e{event}/{number}.npy", np.ones((2, 4), np.float16))
    return tmp_path / "stored"


@pytest.fixture
def cufed(tmp_path):
    for name in ("0_1@N02/10", "0_1@N02/2", "0_1@N02/7", "1_5@n00/3"):
        photo(tmp_path / f"images/{name}.jpg")
    write(
        tmp_path / "event_type.json", {"0_1@N02": ["Zoo", "Show"], "1_5@N00": ["Cruise"], "2_9@N00": ["Zoo"]}
    )
    rows = {
        "0_1@N02": [["url", "0_1@N02/10", 1.6], ["url", "0_1@N02/2", 0]],
        "1_5@N00": [["url", "1_5@N00/3", -2]],
    }
    write(tmp_path / "image_importance.json", rows)
    write(tmp_path / "test.txt", "1_5@N00\n")
    return tmp_path


def test_cufed(cufed, capsys):
    first, second = read_albums(cufed).albums
    assert (first.events, first.photos, first.score_array().tolist()) == (
        ["Zoo", "Show"],
        ["10.jpg", "2.jpg"],
        [1.6, 0],
    )
    assert (second.events, second.scores, second.split) == (["Cruise"], {"3.jpg": -2}, "test")
    said = capsys.readouterr().err
    assert "1 album(s) of event_type.json are not in" in said and "Left out 1 photo(s)" in said


@pytest.mark.parametrize(
    ("file", "content", "message"),
    [
        ("event_type.json", "{", "event_type.json is not valid JSON"),
        ("event_type.json", {"0_1@N02": []}, r"\['0_1@N02'\]: List should have at least 1 item"),
        ("event_type.json", {"0_1@N02": ["Zoo"]}, "no album named '1_5@n00'"),
        (
            "image_importance.json",
            {"0_1@N02": [["url", "0_1@N02/99", 1]]},
            "no photo in .* named '0_1@N02/99'",
        ),
        ("image_importance.json", {"0_1@N02": [["url", "0_1@N02/2", "high"]]}, "valid number"),
        ("val.txt", "1_5@N00", r"val.txt:1: 1_5@N00 is in the test split too"),
    ],
)
def test_a_damaged_cufed(cufed, file, content, message):
    write(cufed / file, content)
    with pytest.raises(UserError, match=message):
        read_albums(cufed)


def test_pec_is_in_the_order_of_its_timestamps_or_its_ordering(tmp_path):
    photo_albums(tmp_path / "images")
    write(tmp_path / "meta/train.json", {"party": {"a0": [[0, 30], [1, 4], [2, 20]]}})
    write(tmp_path / "images/party/a1/ordering.json", [["2", "x"], ["0", "y"], ["1", "z"]])
    found = [(each.order, "".join(name[0] for name in each.photos)) for each in read_albums(tmp_path).albums]
    assert found[:3] == [("listed", "120"), ("listed", "201"), ("file name", "012")]


def test_the_real_pec(real_data):
    collection = load_albums(real_data / "pec", FeatureConfig(), World(torch.device("cpu")))
    splits = assign_roles(collection.albums, 0.1)
    assert (*map(len, splits), collection.width) == (420, 244, 140, 512)
    assert [each.name for each in splits.test] == sorted(
        (real_data / "pec/meta/test.txt").read_text().split()
    )


def test_split_folders_natural_order_and_stray_files(tmp_path):
    for name in (
        "Train/e/a/IMG_10.JPG",
        "Train/e/a/img_9.jpg",
        "Train/e/a/.hidden.jpg",
        "valid/e/a/day 1/1.png",
    ):
        photo(tmp_path / name)
    write(tmp_path / "Train/e/notes.txt", "")
    found = [(each.name, each.events, each.split, each.photos) for each in read_albums(tmp_path).albums]
    assert found == [
        ("Train/e/a", ["e"], "train", ["img_9.jpg", "IMG_10.JPG"]),
        ("valid/e/a", ["e"], "val", ["day 1/1.png"]),
    ]


@pytest.mark.parametrize(
    "text",
    [
        "file,score\nparty/a1/0.jpg,1.5\nparty/a1/1.jpg,0\n",
        "\ufeffMy ratings\r\n\r\n Score ; File Name\r\n1,5;party\\a1\\0.JPG\r\n;\r\n0;.\\party\\a1\\1\r\n",
        "album\tphoto\trating\nParty/A1\t0.jpg\t1.5\nparty/a1\t1.jpg\t0\nparty/a0\t0.jpg\t\n",
        "event,album,photo,importance\nparty,a1,0,1.5\nparty,a1,1,0\nparty,a1,1,0\n",
        "path,score\nC:\\Users\\me\\photos\\party\\a1\\0.jpg,1.5\n/home/me/photos/party/a1/1.jpg,0\n",
    ],
)
def test_scores_as_people_save_them(photos, text):
    write(photos / "Scores.CSV", text)
    assert {name: each.scores for name, each in by_name(photos).items() if each.scores} == {
        "party/a1": {"0.jpg": 1.5, "1.jpg": 0}
    }


@pytest.mark.parametrize(
    ("file", "content", "message"),
    [
        (
            "scores.csv",
            "file,score\nparty/a1/9.jpg,1",
            "scores.csv:2: there is no photo named 'party/a1/9.jpg'",
        ),
        ("scores.csv", "file,score\na1/0.jpg,1", "could be 'party/a1/0.jpg' or 'trip/a1/0.jpg'"),
        (
            "scores.csv",
            "file,score\nparty/a1/0.jpg,1",
            "scores 1 of the 2 photos of party/a1, and not '1.jpg'",
        ),
        ("scores.csv", "file,score\nparty/a1/0.jpg,nan", "scores.csv:2: expected 1 plain number"),
        ("scores.csv", "file,score\nparty/a1/0.jpg,1e9", "must lie within"),
        ("scores.csv", "file,score\nparty/a1/0.jpg,1\nparty/a1/0.jpg,2", "scores.csv:3: .* listed twice"),
        ("scores.csv", "party/a1/0.jpg,1", "no header row"),
        ("scores.csv", "file,score", "holds no scores"),
        ("meta/test.txt", "\r\nparty/a7\r\n", "test.txt:2: there is no album named 'party/a7'"),
        ("test.txt", "\n", "lists no album"),
        ("party/a5/notes.txt", "", "a5 is an empty album"),
        ("concert/notes.txt", "", "concert is an event with no albums"),
        ("party/loose.jpg", "", "loose.jpg is in no album"),
    ],
)
def test_what_is_wrong_is_named(photos, file, content, message):
    write(photos / file, content)
    with pytest.raises(UserError, match=message):
        read_albums(photos)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (np.ones((0, 4)), "is an empty album"),
        (np.ones(4), r"of shape \[photos, features\]"),
        (np.ones((2, 5)), "has 5 features for each photo, but .* has 4"),
        (np.array([[1, 2, 3, 4], [1, 2, np.nan, 4]]), "row 1 holds NaN"),
        (np.array([[{}]]), "not a .npy file of numbers"),
        ("text", "not a .npy file of numbers"),
    ],
)
def test_bad_features_are_named(stored, content, message):
    write(stored / "features/e1/1.npy", content)
    with pytest.raises(UserError, match=f"e1/1.npy.*{message}"):
        load_albums(stored, FeatureConfig(), World(torch.device("cpu")))


@pytest.mark.parametrize(
    ("listed", "sizes"),
    [
        ({}, (28, 4, 8)),
        ({"test": 10}, (26, 4, 10)),
        ({"val": 10}, (26, 4, 10)),
        ({"train": 30}, (26, 4, 10)),
        ({"train": 20, "test": 6}, (20, 14, 6)),
        ({"train": 20, "val": 2, "test": 6}, (20, 2, 6)),
    ],
)
def test_roles(listed, sizes):
    albums = [album(f"album {i}", ["ab"[i % 2]], np.zeros((1, 1))) for i in range(40)]
    for each, split in zip(
        albums, (split for split, count in listed.items() for _ in range(count)), strict=False
    ):
        each.split = split
    splits, again = (
        [{each.name for each in part} for part in assign_roles(order, 0.1)]
        for order in (albums, albums[::-1])
    )
    assert tuple(map(len, splits)) == sizes and len(set().union(*splits)) == sum(sizes) and splits == again
