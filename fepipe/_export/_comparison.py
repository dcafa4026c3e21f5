"""Hold an export's results against the model's own."""

from collections.abc import Mapping, Sequence

import numpy as np

from fepipe._core import checks
from fepipe._core.values import batch_length, leaves
from fepipe.backends._built import built, is_built
from fepipe.backends._protocol import Backend, Model
from fepipe.errors import ExportError

_USUAL_TOLERANCE = 1e-4
_COARSE_TOLERANCE = 3e-2


def tolerance_for(given: float | None, backend: Backend, models: Sequence[Model]) -> float:
    """A GPU rounds the factors of a product to 10 bits, much as mixed precision does."""

    def is_coarse(model: Model) -> bool:
        device = built(model).device if is_built(model) else backend.devices.device_of(model)
        is_mixed = is_built(model) and built(model).precision is not None
        return is_mixed or "16" in backend.models.float_dtype(model) or bool(device and backend.devices.is_gpu(device))

    if given is not None:
        return checks.number("tolerance", given, 0, 1)
    return _COARSE_TOLERANCE if any(map(is_coarse, models)) else _USUAL_TOLERANCE


def _difference(own: np.ndarray, exported: np.ndarray, tolerance: float) -> str | None:
    if own.shape != exported.shape:
        return f"has the shape {exported.shape}, not {own.shape}"
    if own.dtype.kind != "f":
        count = np.count_nonzero(own != exported)  # Rounding may tip a near tie, in a large mask of classes.
        return f"differs in {count} of {own.size} values" if count > tolerance * own.size else None
    largest = float(np.abs(own[np.isfinite(own)]).max(initial=0))
    far = ~np.isclose(exported, own, rtol=0, atol=tolerance * largest)
    if not far.any():
        return None
    if np.isnan(own).any():
        return "cannot be checked, since the model itself gives NaN"
    return f"is off by {np.abs(exported[far] - own[far]).max():.3g}, in values of up to {largest:.3g}"


def require_same(own: Mapping[str, object], exported: Mapping[str, object], tolerance: float) -> None:
    for key, value in own.items():
        for pair in zip(leaves(value), leaves(exported[key]), strict=True):
            if found := _difference(np.asarray(pair[0]), np.asarray(pair[1]), tolerance):
                raise ExportError(
                    f"The export does not give the model's own results: on a batch of {batch_length(own)}, {key!r} "
                    f"{found}. Nothing was written. Look for randomness outside training, Python that depends on "
                    "a tensor's size or on earlier calls, or an op whose settings were changed after it was made. "
                    f"If it is only rounding, raise tolerance= from {tolerance:g}."
                )
