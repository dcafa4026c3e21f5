"""Each reader, on a small archive of the published layout."""

import hashlib
import io
import os
import pickle
import struct
import tarfile
import zipfile
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import scipy.io
import tifffile
from numpy.testing import assert_array_equal

from fepipe import datasets
from fepipe.datasets._stock._table import SOURCES
from fepipe.errors import ConfigError, DataError, DownloadError, FepipeWarning

PHOTOS = np.random.default_rng(1).integers(0, 256, (12, 32, 32, 3), np.uint8)


def written(write):
    write(file := io.BytesIO())
    return file.getvalue()


def save(folder, files):
    """Write files. A dict stands for an archive."""
    for name, content in files.items():
        path = folder / name
        path.parent.mkdir(parents=True, exist_ok=True)
        if isinstance(content, bytes):
            path.write_bytes(content)
        elif name.endswith(".zip"):
            with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as archive:
                for member, data in content.items():
                    archive.writestr(member, data)
        else:
            with tarfile.open(path, "w:gz") as archive:
                for member, data in content.items():
                    (info := tarfile.TarInfo(member)).size = len(data)
                    archive.addfile(info, io.BytesIO(data))
    return folder


def cifar_batch(rows, protocol=2, **labels):
    planes = np.stack([np.concatenate([photo[..., c].ravel() for c in range(3)]) for photo in PHOTOS[rows]])
    return pickle.dumps({"data": planes, "filenames": ["a.png"] * len(planes), **labels}, protocol)


def cifar10_files():
    names = [*(f"data_batch_{number}" for number in range(1, 6)), "test_batch"]
    return {f"ciFAIR-10/{x}": cifar_batch(slice(2 * i, 2 * i + 2), labels=[i, 9]) for i, x in enumerate(names)}


def cifar100_files(top):
    return {
        f"{top}/train": cifar_batch(slice(3), 4, fine_labels=[99, 0, 5], coarse_labels=[19, 0, 1]),
        f"{top}/test": cifar_batch(slice(3, 4), 3, fine_labels=[np.int64(7)], coarse_labels=np.array([2])),
    }


def digit_struct(numbers):
    """MATLAB 7.3 keeps a struct array as references, and a field of one digit in place."""
    import h5py

    def write(target):
        with h5py.File(target, "w", userblock_size=512) as file:
            store = file.create_group("#refs#")

            def column(values):
                return np.array(values, h5py.ref_dtype)[:, None]

            def stored(value):
                return store.create_dataset(str(len(store)), data=value).ref

            boxes = []
            for digits in numbers:
                boxes.append((box := store.create_group(str(len(store)))).ref)
                for offset, field in enumerate(("label", "left", "top", "width", "height")):
                    values = [[[digit + 20.0 * offset]] for digit in digits]
                    box[field] = values[0] if len(digits) == 1 else column([stored(value) for value in values])
            names = [np.array([[ord(x)] for x in f"{n + 1}.png"], np.uint16) for n in range(len(numbers))]
            file["digitStruct/name"], file["digitStruct/bbox"] = column([stored(x) for x in names]), column(boxes)

    return written(write)


def imdb_file():
    rng, arrays = np.random.default_rng(0), {}
    for part in ("train", "test"):
        reviews = [rng.integers(1, 30, rng.integers(1, 12)).tolist() for _ in range(40)]
        arrays |= {f"x_{part}": np.array(reviews, object), f"y_{part}": rng.integers(0, 2, 40)}
    return written(lambda file: np.savez_compressed(file, **arrays))


def cropped(rows, labels):
    variables = {"X": np.stack(list(PHOTOS[rows]), -1), "y": np.array(labels, np.uint8)[:, None]}
    return written(lambda file: scipy.io.savemat(file, variables))


def ted_files(**changed):
    texts = {"az-tr.train": "bir\n\u2028iki\x85 üç\n", "en.train": "one\ntwo three", "az.dev": "a\n", "en.dev": "b\n"}
    texts |= {"az.test": "c\r\n", "en.test": "d\r\n"} | changed
    return {"qi18naacl-dataset.tar.gz": {f"datasets/az_tr_to_en/{x}": text.encode() for x, text in texts.items()}}


LUNGS = ("CXR_png", "ManualMask/leftMask", "ManualMask/rightMask")
BIRDS = ("002.Laysan_Albatross/Laysan_0001", "001.Black_footed_Albatross/images_jpg_0001")
# For each dataset: its published files, the arguments that it needs, and the lengths of what it returns.
PUBLISHED = {
    "cifair10": (lambda: {"ciFAIR-10.zip": cifar10_files()}, {}, [10, 2]),
    "cifair100": (lambda: {"ciFAIR-100.zip": cifar100_files("ciFAIR-100")}, {}, [3, 1]),
    "cifar100": (lambda: {"cifar-100-python.tar.gz": cifar100_files("cifar-100-python")}, {}, [3, 1]),
    "cub200": (
        lambda: {
            "images.tgz": {f"images/{x}.jpg": b"" for x in (*BIRDS, "002.Laysan_Albatross/._Laysan_0001")},
            "annotations.tgz": {f"annotations-mat/{x}.mat": b"" for x in BIRDS},
        },
        {},
        [2],
    ),
    "horse2zebra": (
        lambda: {
            "horse2zebra.zip": {
                f"horse2zebra/{part}{side}/{n}.jpg": b""
                for part, count in (("train", 4), ("test", 2))
                for side in "AB"
                for n in range(count)
            }
        },
        {"batch_size": 2},
        [2, 1],
    ),
    "imdb_review": (lambda: {"imdb.npz": imdb_file()}, {"max_len": 13, "vocab_size": 20}, [40, 40]),
    "montgomery": (
        lambda: {
            "NLM-MontgomeryCXRSet.zip": {f"MontgomerySet/{x}/MCUCXR_000{n}_0.png": b"" for x in LUNGS for n in (2, 1)}
            | {"MontgomerySet/CXR_png/Thumbs.db": b"", "__MACOSX/._MontgomerySet": b""}
        },
        {},
        [2],
    ),
    "nih_chestxray": (
        lambda: {f"images_{n:03}.tar.gz": {f"images/{n:08}_000.png": b""} for n in range(1, 13)},
        {},
        [12],
    ),
    "omniglot": (
        lambda: {
            f"{part}.zip": {f"{part}/{x}/character0{n // 2}/{n}.png": b"" for x in alphabets for n in range(4)}
            for part, alphabets in (("images_background", ["Greek", "Latin"]), ("images_evaluation", ["Tengwar"]))
        },
        {},
        [8, 4],
    ),
    "penn_treebank": (
        lambda: {
            "ptb.train.txt": b" b a \n \n c a \n\n\n\n",
            "ptb.valid.txt": b" a b c \n",
            "ptb.test.txt": b" c c \n",
        },
        {"seq_length": 3},
        [2, 1, 1, 4],
    ),
    "svhn": (
        lambda: {
            f"{part}.tar.gz": {f"{part}/digitStruct.mat": digit_struct(x), f"{part}/1.png": b"", f"{part}/2.png": b""}
            for part, x in (("train", [[1, 10], [7]]), ("test", [[5]]))
        },
        {},
        [2, 1],
    ),
    "svhn_cropped": (
        lambda: {"train_32x32.mat": cropped(slice(3), [1, 10, 9]), "test_32x32.mat": cropped(slice(3, 5), [10, 2])},
        {},
        [3, 2],
    ),
    "tednmt": (ted_files, {"translate_option": "az_tr_to_en"}, [2, 1, 1]),
}


@pytest.fixture
def load(tmp_path):
    def load(name, files=None, **options):
        make, needed, _ = PUBLISHED.get(name, (None, {}, None))
        return getattr(datasets, name).load_data(root_dir=save(tmp_path / name, files or make()), **needed | options)

    return load


def lengths(result):
    return [len(part) for part in (result if isinstance(result, tuple) else [result])]


@pytest.mark.parametrize("name", PUBLISHED)
def test_a_download_is_checked_kept_and_found_again(name, served, mirror, tmp_path, monkeypatch):
    make, options, expected = PUBLISHED[name]
    load_data, source, root = getattr(datasets, name).load_data, SOURCES[name], tmp_path / "root"
    save(served, make())
    with pytest.raises(DownloadError, match="hash"):
        load_data(root_dir=root, mirror=mirror, **options)
    assert not [path for path in root.rglob("*") if path.is_file()]
    checksums = {
        file: hashlib.new({32: "md5", 64: "sha256"}[len(digest)], (served / file).read_bytes()).hexdigest()
        for file, digest in source.checksums.items()
    }
    monkeypatch.setitem(SOURCES, name, replace(source, checksums=checksums))
    assert lengths(load_data(root_dir=root, mirror=mirror, **options)) == expected
    served.rename(tmp_path / "gone")
    assert lengths(load_data(root_dir=root, **options)) == expected
    assert lengths(load_data(root_dir=root / source.subfolder, **options)) == expected


@pytest.mark.parametrize("name", PUBLISHED)
def test_unpacked_data_is_only_read(name, tmp_path):
    make, options, expected = PUBLISHED[name]
    for file, content in make().items():
        save(tmp_path / "mine", content if isinstance(content, dict) else {file: content})
    before = sorted(tmp_path.rglob("*"))
    assert lengths(getattr(datasets, name).load_data(root_dir=tmp_path / "mine", **options)) == expected
    assert sorted(tmp_path.rglob("*")) == before


@pytest.mark.parametrize("name", sorted(set(PUBLISHED) - {"penn_treebank"}))
def test_a_file_that_is_cut_short_is_named_and_leaves_no_half_folder(name, tmp_path):
    make, options, _ = PUBLISHED[name]
    path = save(tmp_path / "mine", files := make()) / list(files)[-1]
    os.truncate(path, path.stat().st_size // 2)
    for _ in range(2):
        with pytest.raises(DataError, match=f"{path.name}.*Delete it"):
            getattr(datasets, name).load_data(root_dir=path.parent, **options)
    assert not list(path.parent.glob(".*"))


def test_fastestimators_folder_and_the_unpacked_folder_itself_are_found(tmp_path):
    folder = save(tmp_path / "home/fastestimator_data/ciFAIR10", cifar10_files())
    for root in (None, folder.parent, folder, folder / "ciFAIR-10"):
        assert lengths(datasets.cifair10.load_data(root)) == [10, 2]


@pytest.mark.parametrize(
    "member", ["MontgomerySet/../../out.png", "/MontgomerySet/a.png", r"MontgomerySet/..\..\a.png"]
)
def test_an_archive_writes_nothing_outside_its_folder(member, load, tmp_path):
    with pytest.raises(DataError, match="outside its folder"):
        load("montgomery", {"NLM-MontgomeryCXRSet.zip": {member: b""}})
    assert not list(tmp_path.rglob("*.png"))


@pytest.mark.parametrize("name", ["em_3d", "mitmovie_ner"])
def test_a_file_with_no_checksum_is_not_downloaded(name, served, mirror, tmp_path):
    save(served, dict.fromkeys(SOURCES[name].checksums, b""))
    with pytest.raises(DownloadError, match=f"(?s)no checksum.*{mirror}.*into {tmp_path}"):
        getattr(datasets, name).load_data(tmp_path / "mine")
    assert not (tmp_path / "mine").exists()


def test_cifar_pixels_and_labels(load):
    train, test = load("cifair10", image_key="a", label_key="b")
    assert_array_equal(np.concatenate([train["a"], test["a"]]), PHOTOS, strict=True)
    assert_array_equal(test["b"], np.uint8([5, 9]), strict=True)
    assert [part["y"].tolist() for part in load("cifair100")] == [[99, 0, 5], [7]]
    train, test = load("cifar100", label_mode="coarse", channels_last=False)
    assert_array_equal(train["x"], PHOTOS[:3].transpose(0, 3, 1, 2), strict=True)
    assert_array_equal(test["y"], np.int64([2]), strict=True)
    with pytest.raises(ConfigError, match="label_mode"):
        load("cifair100", label_mode="rough")


def test_a_pickle_of_python_2_is_read(load):
    def text(value):
        return b"T" + struct.pack("<I", len(value)) + value

    dtype = (
        b"cnumpy\ndtype\n"
        + text(b"u1")
        + b"K\0K\1\x87R(K\3"
        + text(b"|")
        + b"NNNJ\xff\xff\xff\xffJ\xff\xff\xff\xffK\0tb"
    )
    array = b"cnumpy.core.multiarray\n_reconstruct\ncnumpy\nndarray\nK\0\x85" + text(b"b") + b"\x87R"
    array += b"(K\1K\1M\0\x0c\x86" + dtype + b"\x89" + text(PHOTOS[0].transpose(2, 0, 1).tobytes()) + b"tb"
    content = b"\x80\2}(" + text(b"data") + array + text(b"fine_labels") + b"]K\x2aau."
    assert pickle.loads(content, encoding="latin1")["data"].shape == (1, 3072)
    train, _ = load("cifair100", {"ciFAIR-100/train": content, "ciFAIR-100/test": content})
    assert_array_equal(train[0]["x"], PHOTOS[0])
    assert train[0]["y"] == 42


def test_a_pickle_runs_nothing(load, tmp_path):
    class Call:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    with pytest.raises(DataError, match="test_batch.*mkdir, but only plain data"):
        load("cifair10", cifar10_files() | {"ciFAIR-10/test_batch": pickle.dumps({"data": Call()})})
    with pytest.raises(DataError, match="mkdir, but only plain data"):
        load("imdb_review", {"imdb.npz": written(lambda file: np.savez(file, x_train=np.array([Call()])))})
    assert not (tmp_path / "ran").exists()


@pytest.mark.slow
@pytest.mark.parametrize("max_len", [7, 13])
def test_imdb_equals_keras(max_len, load, tmp_path, monkeypatch):
    import keras

    parts = load("imdb_review", max_len=max_len)
    monkeypatch.setattr("keras.src.datasets.imdb.get_file", lambda *_, **__: str(tmp_path / "imdb_review/imdb.npz"))
    for part, (x, y) in zip(parts, keras.datasets.imdb.load_data(maxlen=max_len, num_words=20), strict=True):
        assert_array_equal(part["x"], keras.utils.pad_sequences(x, max_len, "int64", "post"), strict=True)
        assert_array_equal(part["y"], y)


def test_svhn(load):
    train, test = load("svhn_cropped")
    assert_array_equal(train["x"], PHOTOS[:3], strict=True)
    assert_array_equal(test["y"], np.uint8([[0], [2]]), strict=True)
    train, _ = load("svhn")
    first = {"label": [1, 10], "x1": [21, 30], "y1": [41, 50], "width": [61, 70], "height": [81, 90]}
    assert {key: np.asarray(x).tolist() for key, x in train[0].items()} == {"image": "train/1.png", **first}
    assert list(train[1]["label"]) == [7]


def test_files_are_paired_with_their_masks(load):
    lungs = load("montgomery")
    assert list(lungs[0].values()) == [f"MontgomerySet/{place}/MCUCXR_0001_0.png" for place in LUNGS]
    birds = load("cub200")
    assert birds[0] == {"image": f"images/{BIRDS[1]}.jpg", "annotation": f"annotations-mat/{BIRDS[1]}.mat", "label": 0}
    Path(lungs.split(1).parent_path, lungs[0]["mask_right"]).unlink()
    with pytest.raises(DataError, match="lacks 1 file.*rightMask"):
        load("montgomery")
    batch = load("horse2zebra")[0][0]
    assert [(Path(x["A"]).parent.name, Path(x["B"]).parent.name) for x in batch] == [("trainA", "trainB")] * 2


def test_penn_treebank(load):
    train, evaluation, _, words = load("penn_treebank")
    assert words == ["<eos>", "a", "b", "c"]
    assert (train["x"].tolist(), evaluation["x"].tolist()) == ([[2, 1, 0], [3, 1, 0]], [[1, 2, 3]])
    assert Path(load("penn_treebank", return_text_path=True)[1]).name == "ptb.valid.txt"
    with pytest.raises(DataError, match="ptb.test.txt has the word 'z'"):
        load("penn_treebank", {"ptb.test.txt": b"a z a\n"})


def test_wikitext_gives_paths_in_order(load):
    names = ["train-00000-of-00002.parquet", "validation-00000-of-00001.parquet", "test-00000-of-00001.parquet"]
    assert [Path(path).name for path in load("wikitext_103", dict.fromkeys(names, b""))] == names


def test_mit_movie_keeps_the_last_sentence_and_orders_its_sets(load):
    files = {"engtrain.bio": b"O\tfilms\nB-ACTOR\tbruce\n\n\nO\tany\n", "engtest.bio": b"B-YEAR\t1990\r\n\r\n"}
    train, evaluation, words, tags = load("mitmovie_ner", files)
    assert [(x["x"], list(x["y"])) for x in train[:]] == [("films bruce", ["O", "B-ACTOR"]), ("any", ["O"])]
    assert (list(evaluation[0]["y"]), list(words)) == (["B-YEAR"], ["1990", "any", "bruce", "films"])
    assert pickle.loads(pickle.dumps(tags)) == {"O", "B-ACTOR", "B-YEAR"}
    with pytest.raises(DataError, match="Line 2 of .*engtest.bio"):
        load("mitmovie_ner", {"engtest.bio": b"O\ta\nb\n"})
    with pytest.raises(DataError, match="engtest.bio holds no sentence"):
        load("mitmovie_ner", {"engtest.bio": b""})


def test_translations_stay_in_step(load):
    train, _, test = load("tednmt")
    assert (train[1], test[0]) == ({"source": "iki\x85 üç", "target": "two three"}, {"source": "c", "target": "d"})
    with pytest.warns(FepipeWarning, match="2 line"):
        assert load("tednmt", ted_files(**{"az.dev": "\nb\nc\n", "en.dev": "A\n\nC\n"}))[1][:] == [
            {"source": "c", "target": "C"}
        ]
    with pytest.raises(DataError, match="az.dev has 2 lines, but its translation has 1"):
        load("tednmt", ted_files(**{"az.dev": "a\nb\n"}))


@pytest.mark.slow
def test_em_3d_tiles_and_masks(load):
    palette = np.uint8([[0, 0, 0, 0], [0, 40, 255, 255], [124, 255, 121, 255], [255, 229, 0, 255]])
    codes = np.random.default_rng(0).integers(0, 4, (37, 256, 390), np.uint8)
    volumes = {"50": codes, "24": codes[:24, :, :256]}
    files = {f"images/{name}-images.tif": x.astype(np.uint16) for name, x in volumes.items()}
    files |= {f"labels-semantic/{name}-semantic.tif": palette[x] for name, x in volumes.items()}
    files = {f"platelet-em/{name}": written(lambda f, x=x: tifffile.imwrite(f, x)) for name, x in files.items()}
    train, evaluation = load("em_3d", files)
    assert (len(train), len(evaluation)) == (4, 1)
    tile = codes[13:, :, 128:384].transpose(1, 2, 0)
    assert_array_equal(train[3]["image"], tile.astype(np.uint16), strict=True)
    assert_array_equal(train[3]["label"], np.eye(7, dtype=np.float32)[[0, 1, 3, 6]][tile][..., 1:], strict=True)
    assert load("em_3d", files, tile=False)[0]["label"].shape == (1, 256, 390, 37, 6)


def test_a_dataset_with_no_file_of_its_own_is_imported_like_any_module():
    import fepipe.datasets.svhn
    from fepipe.datasets.svhn import load_data

    assert fepipe.datasets.svhn.load_data is load_data is pickle.loads(pickle.dumps(load_data))
    assert not hasattr(fepipe.datasets.svhn, "load")
