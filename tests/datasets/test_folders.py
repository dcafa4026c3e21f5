import itertools
import json
import os
import re
import unicodedata
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from fepipe.datasets import CSVDataset, DirDataset, LabeledDirDataset, SiameseDirDataset
from fepipe.errors import ConfigError, DataError, FepipeWarning, LabelError


def make(root, *names):
    for name in names:
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).touch()
    return root


def found(dataset, root):
    return [Path(path).relative_to(root).as_posix() for path in dataset["x"]]


def test_extensions_count_in_any_case_and_other_files_are_counted(tmp_path):
    dataset = DirDataset(make(tmp_path, "c.png", "a.JPG", "notes.txt", "b.Jpeg"))
    assert found(dataset, tmp_path) == ["a.JPG", "b.Jpeg", "c.png"]
    assert dataset.ignored == dataset.summary().ignored_files == {".txt": 1}
    assert found(DirDataset(tmp_path, file_extension=[".jpg", "PNG", ".JPG"]), tmp_path) == ["a.JPG", "c.png"]
    assert found(DirDataset(tmp_path, file_extension=".txt"), tmp_path) == ["notes.txt"]


def test_litter_is_neither_a_sample_nor_a_class(tmp_path):
    litter = [".DS_Store", "cat/._a.png", "cat/Thumbs.db", "cat/Desktop.ini", "cat/a.png~", "cat/a.png.bak"]
    litter += ["__MACOSX/cat/a.png", ".ipynb_checkpoints/a.png", "cat/@eaDir/a.png/t.jpg", "README.md", "labels.csv"]
    dataset = LabeledDirDataset(make(tmp_path, "cat/a.png", "dog/b.png", *litter))
    assert found(dataset, tmp_path) == ["cat/a.png", "dog/b.png"]
    assert dataset.mapping == {"cat": 0, "dog": 1}
    assert sum(dataset.ignored.values()) == len(litter)


def test_samples_need_not_be_images_and_a_doubtful_choice_is_refused(tmp_path):
    assert len(DirDataset(make(tmp_path / "texts", "a.txt", "b.txt"))) == 2
    assert len(DirDataset(make(tmp_path / "sounds", "a.wav", "b.flac", "a.json", "b.json"))) == 2
    with pytest.raises(DataError, match=r"2 \(image\), 1 \(\.heic\).*file_extension="):
        DirDataset(make(tmp_path / "mixed", "a.png", "b.jpg", "c.heic"))
    assert len(DirDataset(tmp_path / "mixed", file_extension=[".png", ".jpg", ".heic"])) == 3
    with pytest.raises(DataError, match=r"4 \(\.txt\), 1 \(image\)"):
        DirDataset(make(tmp_path / "texts", "c.txt", "d.txt", "logo.png"))


def test_files_beside_the_class_folders_have_no_say_in_the_kind(tmp_path):
    dataset = LabeledDirDataset(make(tmp_path, "cat/a.png", "dog/b.png", "dog/get.py", "model.pt", "paper.pdf"))
    assert (len(dataset), dataset.ignored) == (2, {".pdf": 1, ".pt": 1, ".py": 1})


def test_an_image_without_an_extension_is_known_by_its_content(tmp_path):
    Image.new("RGB", (2, 2)).save(make(tmp_path, "a.png") / "download", "JPEG")
    assert found(DirDataset(tmp_path), tmp_path) == ["a.png", "download"]


def test_non_ascii_paths_open_from_a_folder_and_from_a_csv_column(tmp_path):
    path = make(tmp_path, "données/猫/größe 1.png") / "données/猫/größe 1.png"
    path.write_bytes(b"content")
    (tmp_path / "list.csv").write_text("x,y\ndonnées\\猫\\größe 1.png,0\n", encoding="utf-8")
    folder, table = LabeledDirDataset(tmp_path / "données"), CSVDataset(tmp_path / "list.csv")
    assert folder.mapping == {"猫": 0}
    assert Path(folder[0]["x"]).read_bytes() == Path(table.parent_path, table[0]["x"]).read_bytes() == b"content"


def test_accents_give_one_class_name_however_they_are_stored(tmp_path):
    dataset = LabeledDirDataset(make(tmp_path, unicodedata.normalize("NFD", "été/a.png"), "f/b.png"))
    assert dataset.mapping == {"f": 0, "été": 1}
    assert all(map(os.path.exists, dataset["x"]))


def test_folders_named_by_number_get_labels_in_numeric_order(tmp_path):
    dataset = LabeledDirDataset(make(tmp_path / "plain", *(f"{label}/a.png" for label in range(12))))
    assert [int(Path(path).parent.name) for path in dataset["x"]] == dataset["y"].tolist()
    with pytest.warns(FepipeWarning, match="text order, so 'c10' comes before 'c2'"):
        LabeledDirDataset(make(tmp_path / "named", "c2/a.png", "c10/a.png"))


def test_a_mapping_keeps_labels_alike_across_splits(tmp_path):
    train = LabeledDirDataset(make(tmp_path / "train", "ant/a.png", "bee/wild/a.png", "cat/a.png"))
    test = LabeledDirDataset(make(tmp_path / "test", "cat/a.png"), label_mapping=train.mapping)
    assert test.mapping == train.split(1).mapping == {"ant": 0, "bee/wild": 1, "cat": 2}
    assert test[0]["y"] == 2
    assert (test.summary().num_classes, test.summary().class_key) == (3, "y")
    assert LabeledDirDataset(tmp_path / "test", label_mapping={"cat": "pet"})["y"] == ["pet"]
    with pytest.raises(LabelError, match="'cat'.*Did you mean 'Cat'"):
        LabeledDirDataset(tmp_path / "test", label_mapping={"Cat": 0})


def test_files_without_a_class_and_classes_without_files_warn(tmp_path):
    with pytest.warns(FepipeWarning, match="'loose.png'"):
        assert len(LabeledDirDataset(make(tmp_path / "one", "cat/a.png", "loose.png"))) == 1
    with pytest.warns(FepipeWarning, match="get no label: 'bee'"):
        LabeledDirDataset(make(tmp_path / "two", "cat/a.png", "bee/.DS_Store"))


def test_links_are_followed_but_not_in_circles(tmp_path):
    make(tmp_path, "data/cat/a.png", "elsewhere/b.png")
    (tmp_path / "data/dog").symlink_to(tmp_path / "elsewhere")
    (tmp_path / "data/cat/up").symlink_to(tmp_path / "data")
    assert found(LabeledDirDataset(tmp_path / "data"), tmp_path) == ["data/cat/a.png", "data/dog/b.png"]


def test_finding_nothing_is_an_error(tmp_path):
    make(tmp_path, "train/a.png")
    with pytest.raises(DataError, match=r"'\.jpg'.*only 1 \(\.png\)"):
        DirDataset(tmp_path, file_extension=".jpg")
    with pytest.raises(DataError, match="recursive_search"):
        DirDataset(tmp_path, recursive_search=False)
    with pytest.raises(DataError, match="Did you mean 'train'"):
        DirDataset(tmp_path / "trian")
    with pytest.raises(DataError, match="no class folders.*DirDataset"):
        LabeledDirDataset(tmp_path / "train")
    with pytest.raises(ConfigError, match="differ"):
        LabeledDirDataset(tmp_path, label_key="x")


def test_a_fingerprint_survives_a_move_but_not_another_file(tmp_path):
    before = DirDataset(make(tmp_path / "old", "a.png")).content_fingerprint()
    assert DirDataset(make(tmp_path / "new", "a.png")).content_fingerprint() == before
    assert DirDataset(make(tmp_path / "other", "b.png")).content_fingerprint() != before


def test_siamese_pairs_are_labelled_truly_and_stay_within_their_split(tmp_path):
    make(tmp_path, *(f"{name}/{number}.png" for name in "abc" for number in range(6)))
    rest = SiameseDirDataset(tmp_path, percent_matching_data=0.25)
    part = rest.split(0.5, seed=0, stratify="y")
    np.random.seed(0)
    pairs = [pair for _ in range(100) for pair in part[:]]
    assert all(pair["y"] == (Path(pair["x_a"]).parent == Path(pair["x_b"]).parent) for pair in pairs)
    assert all(pair["x_a"] != pair["x_b"] for pair in pairs)
    assert {pair["x_b"] for pair in pairs} == {pair["x_a"] for pair in pairs}
    assert not {pair["x_b"] for pair in pairs} & {pair["x_a"] for pair in rest[:]}
    assert np.mean([pair["y"] for pair in pairs]) == pytest.approx(0.25, abs=0.05)
    with pytest.raises(DataError, match="two classes"):
        rest.split([0, 1])
    assert len(rest) == rest.summary().num_instances == 9


def test_a_class_may_be_named_like_a_file_of_notes(tmp_path):
    dataset = LabeledDirDataset(make(tmp_path, "invoice/a.png", "license/b.png", "license/LICENSE"))
    assert found(dataset, tmp_path) == ["invoice/a.png", "license/b.png"]


@pytest.mark.parametrize(
    "folders",
    [
        ["train/cat", "test/cat"],
        ["train/cat", "train/dog", "test"],
        ["train/cat", "val/dog", "extra"],
        ["seg_train/cat", "seg_test/cat"],
        ["cat/Training", "cat/Validation"],
        ["cat", "dog", "test/cat"],
        ["train2017", "val2017"],
    ],
)
def test_splits_are_not_taken_for_classes(tmp_path, folders):
    make(tmp_path, *(f"{folder}/a.png" for folder in folders))
    with pytest.raises(DataError, match="look like splits.*label_mapping="):
        LabeledDirDataset(tmp_path)
    assert len(LabeledDirDataset(tmp_path, label_mapping=dict.fromkeys(folders, 0))) == len(folders)


@pytest.mark.parametrize(
    "folders", [["bus", "train"], ["valid", "invalid"], ["freight_train", "toy_train"], ["rail/train", "road/bus"]]
)
def test_a_class_may_be_named_like_a_split(tmp_path, folders):
    assert set(LabeledDirDataset(make(tmp_path, *(f"{folder}/a.png" for folder in folders))).mapping) == set(folders)


def test_folders_that_link_to_one_another_are_listed_once_under_their_own_names(tmp_path):
    names = "abcdefghijkl"
    root = make(tmp_path / "train", *(f"{name}/1.png" for name in names))
    make(tmp_path, "test/a/held_out.png")
    for name, other in itertools.permutations(names, 2):
        (root / name / f"see_{other}").symlink_to(f"../{other}")
    (root / "a/up").symlink_to(tmp_path)
    dataset = LabeledDirDataset(root)
    assert found(dataset, root) == [f"{name}/1.png" for name in names]
    assert sum(dataset.ignored.values()) == 12 * 11 + 1


def test_two_links_to_one_folder_give_no_file_two_classes(tmp_path):
    make(tmp_path, "data/ant/a.png", "elsewhere/b.png")
    for name in ("cat", "dog"):
        (tmp_path / "data" / name).symlink_to(tmp_path / "elsewhere")
    assert len(DirDataset(tmp_path / "data")) == 2
    with pytest.raises(DataError, match="'cat' and 'dog' .* two classes"):
        LabeledDirDataset(tmp_path / "data")


def test_a_summary_spells_out_control_codes_and_stays_json(tmp_path):
    name = "é\x1b[31m\x9b\u202e\nred"
    text = str(LabeledDirDataset(make(tmp_path, f"{name}/a.png")))
    assert text.isprintable()
    assert json.loads(text)["class_key_mapping"] == {name: 0}


def test_a_phone_folder_is_told_the_endings_that_keep_every_photo(tmp_path):
    photos = ["a.JPG", "b.jpeg", "c.png", "d.webp", "e.bmp", "f.gif", "g.tif"]
    (tmp_path / "cat").mkdir()
    for name in [*photos, "clip.MOV"]:
        (tmp_path / "cat" / name).touch()
    with pytest.raises(DataError, match=r"video files is 'cat.clip\.MOV'") as caught:
        LabeledDirDataset(tmp_path)
    endings = re.findall(r"'(\.\w+)'", str(caught.value))
    assert len(LabeledDirDataset(tmp_path, file_extension=endings)) == len(photos)
    with pytest.raises(DataError, match=r"It has only .* and 2 of other kinds"):
        LabeledDirDataset(tmp_path, file_extension="image")
