import shutil
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest

from ccl.data import index as indexing
from ccl.data.index import cache_file, load_index
from tests.data.builders import LAYOUTS, edit, photo, wnid, write_layout, write_tar, write_voc


def content(index):
    return index.classes, index.problems, {name: list(split) for name, split in index.splits.items()}


def tree(folder):
    return {path: path.stat().st_ctime_ns for path in (folder, *folder.rglob("*"))}


@pytest.fixture
def builds(monkeypatch):
    spy = mock.Mock(wraps=indexing.read_layout)
    monkeypatch.setattr(indexing, "read_layout", spy)
    return spy


@pytest.mark.parametrize("layout", LAYOUTS)
def test_it_is_built_once_and_never_writes_among_the_data(scenes, tmp_path, builds, layout):
    for path in tree(write_layout(layout, scenes, tmp_path)):
        path.chmod(0o555)
    before = tree(tmp_path)
    with ThreadPoolExecutor(3) as ranks:
        first, *others = (content(index) for index in ranks.map(load_index, [tmp_path] * 3))
    assert all(other == first for other in (*others, content(load_index(tmp_path))))
    assert builds.call_count == 1 and tree(tmp_path) == before


def replace_keeping_size_and_date(folder):
    target = folder / "train/disc/0001.jpg"
    other = shutil.copy2(target, folder.parent / "other.jpg")
    other.write_bytes(bytes(target.stat().st_size))
    shutil.copystat(target, other)
    shutil.copy2(other, target)


XML = f"ILSVRC/Annotations/CLS-LOC/train/{wnid(0)}/train_burst_0000.xml"
CHANGES = {
    "added image": ("folders", lambda d: photo(d / "train/disc/new.jpg")),
    "added class": ("folders", lambda d: photo(d / "train/new/1.jpg")),
    "removed image": ("folders", lambda d: (d / "test/disc/0001.jpg").unlink()),
    "removed split": ("folders", lambda d: shutil.rmtree(d / "val")),
    "replaced image": ("cub", lambda d: photo(d / "images/disc/train_disc_0001.jpg")),
    "replaced quietly": ("folders", replace_keeping_size_and_date),
    "added table": ("folders", lambda d: (d / "b.csv").write_text("file,x,y,w,h\nval/disc/0000.jpg,1,1,9,9")),
    "edited table": ("csv", lambda d: edit(d / "boxes.csv", "train/burst/0000", "train/burst/0001")),
    "edited list": ("cub", lambda d: edit(d / "train_test_split.txt", " 1\n", " 0\n")),
    "edited voc": ("voc", lambda d: edit(d / "annotations/val/disc/0000.xml", "<ymin>", "<ymin>0.")),
    "edited training xml": ("ilsvrc", lambda d: write_voc(d / XML, (0, 0), [(wnid(0), (1, 1, 9, 9))])),
    "removed list": ("wsol_boxes", lambda d: (d / "metadata/Scenes/test/localization.txt").unlink()),
    "replaced mask": ("wsol_masks", lambda d: (d / "dataset/Scenes/val/disc/0000_mask.png").write_text("")),
    "replaced shard": ("webdataset", lambda d: write_tar(d / "scenes-train-0001.tar", {})),
}


@pytest.mark.parametrize("name", CHANGES)
def test_a_changed_data_set_is_noticed(scenes, tmp_path, name):
    layout, change = CHANGES[name]
    folder = write_layout(layout, scenes, tmp_path / "data")
    before = content(load_index(folder))
    change(folder)
    after = content(load_index(folder))
    assert after != before and after == content(load_index(folder, rebuild=True))


def test_lists_beside_a_linked_data_folder_are_watched(scenes, tmp_path):
    link = write_layout("wsol_boxes", scenes, tmp_path / "wsol") / "dataset/Scenes"
    link.symlink_to(link.rename(tmp_path / "disk"))
    assert len(load_index(link).splits["test"]) == 20
    edit(tmp_path / "wsol/metadata/Scenes/test/image_ids.txt", "test/burst/0000.jpg\n", "")
    assert len(load_index(link).splits["test"]) == 19


def test_a_large_split_notices_new_and_mended_images(scenes, tmp_path, monkeypatch):
    monkeypatch.setattr(indexing, "WATCH_LIMIT", 30)
    bad = write_layout("folders", scenes, tmp_path) / "train/disc/0001.jpg"
    bad.write_bytes(b"")
    assert len(load_index(tmp_path).problems) == 1
    photo(bad)
    assert load_index(tmp_path).problems == []
    photo(bad.with_name("new.jpg"))
    assert len(load_index(tmp_path).splits["train"]) == 61


def test_a_damaged_cache_is_built_again(scenes, tmp_path, builds):
    expected = content(load_index(scenes, cache=tmp_path))
    file = cache_file(scenes, tmp_path)
    whole = file.read_bytes()
    damaged = [b"", whole[:-1], whole[:500], bytes(len(whole)), whole.replace(b"0001.jpg", b"0002.jpg", 1)]
    for wreck in damaged:
        file.write_bytes(wreck)
        assert content(load_index(scenes, cache=tmp_path)) == expected
    assert builds.call_count == 1 + len(damaged)


def test_an_unusable_cache_folder_names_the_variable(scenes, tmp_path, command, monkeypatch):
    (tmp_path / "file").touch()
    monkeypatch.setenv("CCL_CACHE", str(tmp_path / "file"))
    assert command("check", "--data", scenes, "--out", tmp_path / "out").refused("CCL_CACHE")
