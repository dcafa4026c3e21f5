import gzip
import hashlib
import struct
import tarfile
from dataclasses import replace

import numpy as np
import pytest
from PIL import Image

from fepipe.datasets import cifar10, digits, fashion_mnist, mnist
from fepipe.datasets._stock._table import SOURCES
from fepipe.errors import DataError, DownloadError

IMAGES = np.random.default_rng(0).integers(0, 256, (6, 28, 28), np.uint8)
PHOTOS = np.random.default_rng(1).integers(0, 256, (6, 32, 32, 3), np.uint8)


def write_idx(folder, ending=".gz"):
    for part, rows in (("train", slice(4)), ("t10k", slice(4, 6))):
        for name, array in (("images-idx3", IMAGES[rows]), ("labels-idx1", np.arange(6, dtype=np.uint8)[rows])):
            content = struct.pack(f">{1 + array.ndim}I", 0x800 + array.ndim, *array.shape) + array.tobytes()
            (folder / f"{part}-{name}-ubyte{ending}").write_bytes(gzip.compress(content) if ending else content)


def write_batches(folder):
    folder.mkdir()
    for label, name in enumerate([*(f"data_batch_{number}" for number in range(1, 6)), "test_batch"]):
        planes = b"".join(PHOTOS[label, :, :, channel].tobytes() for channel in range(3))
        (folder / f"{name}.bin").write_bytes(bytes([label]) + planes)


def trust(module, folder, monkeypatch):
    source = SOURCES[module.__name__.rpartition(".")[2]]
    checksums = {name: hashlib.sha256((folder / name).read_bytes()).hexdigest() for name in source.checksums}
    monkeypatch.setitem(SOURCES, source.name, replace(source, checksums=checksums))


def check(parts, images):
    np.testing.assert_array_equal(np.concatenate([part["x"] for part in parts]), images, strict=True)
    np.testing.assert_array_equal(np.concatenate([part["y"] for part in parts]), np.arange(6, dtype="u1"), strict=True)


def test_an_idx_file_that_claims_too_much_is_refused_from_its_header(served):
    write_idx(served)
    (served / "train-images-idx3-ubyte.gz").write_bytes(gzip.compress(struct.pack(">4I", 0x803, 2**31, 28, 28)))
    with pytest.raises(DataError, match="claims .* limit"):
        mnist.load_data(served)


def test_digits_have_a_fixed_stratified_split():
    train, evaluation = digits.load_data()
    assert (train["x"].shape, train["x"].dtype, train["x"].max(), train["y"].dtype) == ((1437, 8, 8), "u1", 16, "i8")
    assert set(np.bincount(evaluation["y"])) <= {35, 36, 37}
    np.testing.assert_array_equal(digits.load_data()[1]["x"], evaluation["x"])


@pytest.mark.parametrize("module", [mnist, fashion_mnist])
def test_a_download_is_kept_in_the_cache(module, served, mirror, monkeypatch, tmp_path):
    write_idx(served)
    trust(module, served, monkeypatch)
    check(module.load_data(mirror=mirror), IMAGES)
    served.rename(tmp_path / "gone")
    check(module.load_data(mirror=mirror), IMAGES)


@pytest.mark.parametrize("ending", [".gz", ""])
def test_a_named_folder_is_only_read(ending, tmp_path, mirror):
    (folder := tmp_path / "mine").mkdir()
    write_idx(folder, ending)
    folder.chmod(0o555)
    check(mnist.load_data(folder, mirror=mirror), IMAGES)
    folder.chmod(0o755)
    assert len(list(folder.iterdir())) == 4


@pytest.mark.parametrize("wrong_content", [False, True])
def test_a_failed_download_says_what_to_fetch_and_leaves_nothing(wrong_content, served, mirror, tmp_path):
    if wrong_content:
        write_idx(served)
    with pytest.raises(DownloadError) as caught:
        mnist.load_data(tmp_path / "mine", mirror=mirror)
    assert f"{mirror}/t10k-labels-idx1-ubyte.gz" in str(caught.value)
    assert f"into {tmp_path / 'mine'}" in str(caught.value)
    assert not list((tmp_path / "mine").iterdir())


@pytest.mark.parametrize("ending", [".gz", ""])
def test_a_file_that_is_cut_short_is_named(ending, served, mirror):
    write_idx(served, ending)
    path = served / f"t10k-images-idx3-ubyte{ending}"
    path.write_bytes(path.read_bytes()[:-30])
    with pytest.raises(DataError, match="t10k-images.*Delete it"):
        mnist.load_data(served, mirror=mirror)


def test_cifar10_from_unpacked_files_and_from_the_archive(served, mirror, tmp_path, monkeypatch):
    write_batches(tmp_path / "cifar-10-batches-bin")
    check(cifar10.load_data(tmp_path, mirror=mirror), PHOTOS)
    with tarfile.open(served / "cifar-10-binary.tar.gz", "w:gz") as archive:
        archive.add(tmp_path / "cifar-10-batches-bin", "cifar-10-batches-bin")
    trust(cifar10, served, monkeypatch)
    check(cifar10.load_data(mirror=mirror), PHOTOS)


def test_cifar10_from_class_folders(tmp_path, mirror):
    for part, labels in (("train", range(6)), ("test", [4])):
        for label in labels:
            (tmp_path / part / "abcdef"[label]).mkdir(parents=True)
            Image.fromarray(PHOTOS[label]).save(tmp_path / part / "abcdef"[label] / "0.png")
    train, evaluation = cifar10.load_data(tmp_path, mirror=mirror)
    check([train], PHOTOS)
    assert evaluation["y"].tolist() == [4]
