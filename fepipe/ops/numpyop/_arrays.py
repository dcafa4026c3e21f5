"""Ops that read files of numbers: NumPy's, MATLAB's, and TIFF stacks."""

import os
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from typing import IO, Any

import numpy as np

from fepipe._core.blame import did_you_mean, quoted
from fepipe._core.extras import require_extra
from fepipe._core.keys import Names, to_list
from fepipe.errors import ConfigError, DataError
from fepipe.ops._common import pair_keys
from fepipe.ops._op import State
from fepipe.ops.numpyop._reading import FileReader, advice_on_missing

_MATLAB_NUMBERS = ("double", "single", *(f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)))


@contextmanager
def _opened(path: str) -> Iterator[IO[bytes]]:
    try:
        with open(path, "rb") as file:
            yield file
    except FileNotFoundError:
        raise DataError(f"Cannot read {path!r}: there is no such file.{advice_on_missing(path)}") from None
    except ImportError:
        raise
    except Exception as error:  # Parsers of damaged files raise errors of almost any type.
        raise DataError(f"Cannot read {path!r}: {str(error) or type(error).__name__}") from error


def _native(array: np.ndarray) -> np.ndarray:
    return np.asarray(array, array.dtype.newbyteorder("="), order="C")


def _require_names(names: Sequence[str], held: Collection[str], argument: str) -> None:
    if absent := [name for name in names if name not in held]:
        raise DataError(f"it holds {quoted(held)}. Name one as {argument}=.{did_you_mean(absent[0], held)}")


class ReadArray(FileReader):
    """Read the `.npy`, `.npz` or TIFF file `parent_path/value`, with its stored shape, dtype and values.

    A TIFF's pages make the first axis, as in (depth, H, W). An ImageJ or OME file keeps its own axes, less those of
    length 1. Missing pages raise an error. So do arrays of Python objects, since loading them can run code.

    Args:
        name: the array to take from an `.npz` file that holds several.
    """

    def __init__(
        self,
        inputs: Names,
        outputs: Names,
        mode: Names = None,
        ds_id: Names = None,
        parent_path: str | os.PathLike[str] = "",
        *,
        name: str | None = None,
    ) -> None:
        super().__init__(inputs, outputs, mode, ds_id, parent_path)
        pair_keys(self)
        self.name = name

    def forward(self, data: Sequence[object], state: State) -> list[np.ndarray]:
        return [_native(self._read(self._path(key, value))) for key, value in zip(self.inputs, data, strict=True)]

    def _read(self, path: str) -> Any:
        with _opened(path) as file:
            start = file.read(6)
            file.seek(0)
            if start.startswith((b"II", b"MM")):
                return _tiff_stack(file)
            if start == b"\x93NUMPY":
                return np.load(file)
            if not start.startswith(b"PK"):
                raise DataError("it is not .npy, .npz or TIFF. Use ReadImage for pictures, and ReadMat for .mat files.")
            with np.load(file) as arrays:
                name = arrays.files[0] if self.name is None and len(arrays.files) == 1 else self.name or ""
                _require_names([name], arrays.files, "name")
                return arrays[name]


def _tiff_stack(file: IO[bytes]) -> np.ndarray:
    """tifffile reads what it can of a stack that is cut short, so the file's own counts are checked first."""
    import tifffile

    with tifffile.TiffFile(file) as tiff:
        series, pages = tiff.series, [page for part in tiff.series for page in part]
        file.seek(tiff.pages.next_page_offset or 0)
        has_ended = file.read(tiff.tiff.offsetsize) == bytes(tiff.tiff.offsetsize)
        ends = [max(np.add(page.dataoffsets, page.databytecounts)) if page else np.inf for page in pages]
        if not has_ended or max(ends) > tiff.filehandle.size or (tiff.is_imagej and series[0].kind == "generic"):
            raise DataError("some of its pages are missing, or lie in other files.")
        if len(kinds := dict.fromkeys(f"{part.dtype} {part.shape}" for part in series)) > 1:
            raise DataError(f"its pages do not make one stack: they are {', '.join(kinds)}.")
        arrays = [part.asarray(maxworkers=1) for part in series]
        return np.stack(arrays) if len(arrays) > 1 else arrays[0]


class ReadMat(FileReader):
    """Read variables of the MATLAB file `parent_path/value`, with the shape and class that MATLAB shows.

    Logical arrays come as uint8, sparse ones dense, and structs and cells as `scipy.io.loadmat` gives them. Files of
    version 7.3 need the extra `hdf5`, and only their plain arrays are read.

    Args:
        mat_keys: the variable for each output. By default it has the output's name.
    """

    def __init__(
        self,
        inputs: str,
        outputs: Names,
        mat_keys: Names = None,
        mode: Names = None,
        ds_id: Names = None,
        parent_path: str | os.PathLike[str] = "",
    ) -> None:
        super().__init__(inputs, outputs, mode, ds_id, parent_path)
        self.in_list, self.out_list = False, True
        self.mat_keys = list(self.outputs) if mat_keys is None else to_list(mat_keys)
        if len(self.inputs) != 1 or len(self.mat_keys) != len(self.outputs):
            raise ConfigError(f"ReadMat takes one input, and as many mat_keys as it has outputs: {self.outputs}.")

    def forward(self, data: object, state: State) -> list[np.ndarray]:
        from scipy import io, sparse

        with _opened(self._path(self.inputs[0], data)) as file:
            if io.matlab.matfile_version(file)[0] == 2:
                return self._from_hdf5(file)
            classes = {name: kind for name, _, kind in io.whosmat(file)}
            _require_names(self.mat_keys, classes, "mat_keys")
            values, arrays = io.loadmat(file, variable_names=self.mat_keys), []
            for name in self.mat_keys:
                array = values[name].toarray() if sparse.issparse(values[name]) else values[name]
                # MATLAB stores whole numbers in the smallest type that holds them, which would differ between files.
                is_narrowed = classes[name] in _MATLAB_NUMBERS and array.dtype.kind in "iu"
                arrays.append(_native(array.astype(classes[name]) if is_narrowed else array))
            return arrays

    def _from_hdf5(self, file: IO[bytes]) -> list[np.ndarray]:
        require_extra("h5py", "hdf5", "A MATLAB file of version 7.3")
        import h5py

        with h5py.File(file) as variables:
            _require_names(self.mat_keys, [name for name in variables if name[0] != "#"], "mat_keys")
            for name in self.mat_keys:
                value = variables[name]
                is_plain = getattr(value, "dtype", np.dtype(object)).kind in "iuf" and "MATLAB_empty" not in value.attrs
                if not is_plain or value.attrs["MATLAB_class"].decode() not in (*_MATLAB_NUMBERS, "logical"):
                    raise DataError(f"{name!r} is not a plain array of real numbers. Save the file with -v7.")
            return [_native(variables[name][()].T) for name in self.mat_keys]
