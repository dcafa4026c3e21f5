import os

import numpy as np
import pytest
import scipy.io
import scipy.sparse
import tifffile
from numpy.testing import assert_array_equal
from PIL import Image

import fepipe as fe
from fepipe.datasets import NumpyDataset
from fepipe.errors import ConfigError, DataError
from fepipe.ops.numpyop import Cache, ReadArray, ReadMat

VOLUME = np.random.default_rng(0).integers(0, 2**16, (5, 12, 9), np.uint16)


def page_by_page(path, pages=VOLUME, **options):
    for page in pages:
        tifffile.imwrite(path, page, append=True, **options)


def by_pillow(path):
    first, *others = map(Image.fromarray, VOLUME)
    first.save(path, save_all=True, append_images=others, compression="tiff_lzw")


WRITERS = {
    "plain.npy": lambda path: np.save(path, VOLUME),
    "fortran big-endian.npy": lambda path: np.save(path, np.asfortranarray(VOLUME.astype(">u2"))),
    "one.npz": lambda path: np.savez_compressed(path, VOLUME),
    "shaped.tif": lambda path: tifffile.imwrite(path, VOLUME),
    "big.TIFF": lambda path: tifffile.imwrite(path, VOLUME, bigtiff=True, byteorder=">", compression="zlib"),
    "imagej.tif": lambda path: tifffile.imwrite(path, VOLUME, imagej=True, metadata={"axes": "ZYX"}),
    "imagej of one directory.tif": lambda path: tifffile.imwrite(path, VOLUME, imagej=True, truncate=True),
    "scan.ome.tif": lambda path: tifffile.imwrite(path, VOLUME, metadata={"axes": "ZYX"}),
    "appended.tif": page_by_page,
    "bare.tif": lambda path: page_by_page(path, metadata=None),
    "pillow.tif": by_pillow,
}


def read(path, **options):
    return ReadArray("x", "x", parent_path=path.parent, **options).transform({"x": path.name})["x"]


def read_mat(path, *names):
    return [ReadMat("x", "out", name).transform({"x": path})["out"] for name in names]


@pytest.mark.parametrize("name", WRITERS)
def test_a_volume_is_read_whole_or_refused(name, tmp_path):
    WRITERS[name](path := tmp_path / name)
    assert_array_equal(volume := read(path), VOLUME, strict=True)
    assert volume.flags.c_contiguous and volume.flags.writeable
    for size in range(path.stat().st_size - 1, -1, -23):
        os.truncate(path, size)
        try:
            assert_array_equal(read(path), VOLUME, f"cut to {size} bytes", strict=True)
        except DataError as error:
            assert name in str(error)


def test_what_is_not_one_array_is_refused(tmp_path):
    np.savez(tmp_path / "two.npz", image=VOLUME, mask=VOLUME > 9)
    assert read(tmp_path / "two.npz", name="mask").dtype == bool
    np.save(tmp_path / "objects.npy", np.array([{}]))
    page_by_page(tmp_path / "mixed.tif", [VOLUME[0], VOLUME[1, :5]])
    Image.new("L", (2, 2)).save(tmp_path / "a.png")
    refusals = {
        "two.npz": "'mask'.*name=",
        "objects.npy": "Object arrays",
        "mixed.tif": "one stack",
        "a.png": "ReadImage",
    }
    for name, message in (refusals | {"two.npy": "no such file.*two.npz"}).items():
        with pytest.raises(DataError, match=f"{name}.*{message}"):
            read(tmp_path / name)


def test_a_cache_notices_a_changed_file(tmp_path):
    ops = [ReadArray("x", "x", parent_path=tmp_path), Cache(directory=tmp_path / "cache")]
    for length in (2, 3):
        np.save(tmp_path / "a.npy", np.arange(length))
        pipeline = fe.Pipeline(NumpyDataset({"x": ["a.npy"]}), batch_size=1, ops=ops, num_process=0)
        assert pipeline.get_results()["x"].shape == (1, length)


@pytest.mark.parametrize("compressed", [False, True])
def test_matlab_variables(compressed, tmp_path):
    variables = {
        "seg": VOLUME > 9999,
        "scan": VOLUME,
        "links": scipy.sparse.eye(3).tocsc(),
        "box": {"left": 4},
        "z": 1j,
    }
    scipy.io.savemat(path := tmp_path / "a.mat", variables, do_compression=compressed)
    sample = ReadMat("x", ["seg", "scan"], parent_path=tmp_path).transform({"x": "a.mat"})
    assert_array_equal(sample["seg"], np.uint8(VOLUME > 9999), strict=True)
    assert_array_equal(sample["scan"], VOLUME, strict=True)
    links, box, z = read_mat(path, "links", "box", "z")
    assert (links.tolist(), box["left"][0, 0].item(), z.item()) == (np.eye(3).tolist(), 4, 1j)
    with pytest.raises(DataError, match="a.mat.*mat_keys=.*Did you mean 'scan'"):
        read_mat(path, "scans")
    os.truncate(path, 300)
    with pytest.raises(DataError, match="a.mat"):
        read_mat(path, "scan")
    with pytest.raises(ConfigError, match="as many mat_keys"):
        ReadMat("x", ["a", "b"], "c")


def test_doubles_that_matlab_stored_as_bytes_are_doubles(tmp_path):
    scipy.io.savemat(path := tmp_path / "a.mat", {"v": np.uint8([[1, 200]])})
    content = bytearray(path.read_bytes())
    assert content[144] == 9
    content[144] = 6  # The array's class, from uint8 to double.
    path.write_bytes(content)
    assert_array_equal(read_mat(path, "v")[0], np.float64([[1, 200]]), strict=True)


def test_matlab_7_3(tmp_path):
    import h5py

    with h5py.File(path := tmp_path / "a.mat", "w", userblock_size=512) as file:
        file.create_dataset("scan", data=VOLUME.T).attrs["MATLAB_class"] = np.bytes_("uint16")
        file.create_dataset("name", data=np.uint16([[97]])).attrs["MATLAB_class"] = np.bytes_("char")
    with path.open("r+b") as file:
        file.write(b"MATLAB 7.3 MAT-file".ljust(124) + b"\0\2IM")
    assert_array_equal(read_mat(path, "scan")[0], VOLUME, strict=True)
    with pytest.raises(DataError, match="'name' is not a plain array"):
        read_mat(path, "name")
