"""The base of geometric ops: one coordinate map moves image, masks, boxes and keypoints together."""

import functools
import inspect
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import numpy as np

from fepipe._core.blame import did_you_mean
from fepipe._core.draws import Draws, Middle
from fepipe._core.keys import Names, parse_keys
from fepipe._core.values import facts_of
from fepipe._images.levels import FillValue, in_native_order
from fepipe.errors import ConfigError, DataError, ShapeError
from fepipe.ops.numpyop._annotations import kept_labels, settings_from, thinned
from fepipe.ops.numpyop._base import Kind
from fepipe.ops.numpyop._batched import BatchedOp
from fepipe.ops.numpyop._boxes import FORMATS, BboxParams, Boxes
from fepipe.ops.numpyop._collate import as_array
from fepipe.ops.numpyop._keypoints import KeypointParams, Keypoints, require_pairs
from fepipe.ops.numpyop._maps import CoordinateMap, Size, described, image_size
from fepipe.ops.numpyop._sampling import NEAREST, Sampling
from fepipe.ops.numpyop._stack import Column, Stack
from fepipe.ops.numpyop._steps import Shape, for_each
from fepipe.ops.numpyop._volumes import Plane, checked_plane, volumes_in

# How the names of the parameters for boxes and for keypoints begin.
BOXES_AND_KEYPOINTS = ("bbox", "keypoint")
_ADVICE = {
    **dict.fromkeys(("inputs", "outputs"), "Name each key by its role, as in image_in='x', mask_in='y'."),
    **dict.fromkeys(("p", "always_apply"), "It always applies. For a chance, use Sometimes(op, prob=0.5)."),
}


@dataclass(slots=True)
class Scene:
    """What a group of samples of one size holds, for ops that choose by content.

    Attributes:
        columns: by role ("image", "mask", "masks", "bbox", "keypoints"), and by key for any further input.
    """

    size: Size
    columns: dict[str, Column]
    boxes: list[Boxes]


class GeometricOp(BatchedOp):
    """An op that only chooses a coordinate map. Each `*_out` key defaults to its `*_in`.

    A subclass in this package takes `**keys` after its own parameters, and callers see this class's in their place.
    """

    _sets_form = False
    _kind = Kind.WARP
    _image_sampling = Sampling()
    _mask_sampling = Sampling(NEAREST)
    # True where the output size is drawn, so that `_map` is given one sample at a time.
    _one_at_a_time = False
    _boxes_as_ellipses = False
    # True where left can become right.
    _mirrors = False
    # True where `_map` is cheap, and may leave rows out.
    _crops = False
    # Shared parameters that begin with one of these are keyword-only, or are not there at all.
    _keyword_only: tuple[str, ...] = ()
    _refused: tuple[str, ...] = ()

    def __init_subclass__(cls) -> None:
        if cls.__module__.startswith("fepipe."):
            cls.__init__ = _with_shared_parameters(cls.__init__, cls._keyword_only, cls._refused)  # type: ignore[method-assign]

    def __init__(
        self,
        mode: Names = None,
        ds_id: Names = None,
        image_in: str | None = None,
        mask_in: str | None = None,
        masks_in: str | None = None,
        bbox_in: str | None = None,
        keypoints_in: str | None = None,
        image_out: str | None = None,
        mask_out: str | None = None,
        masks_out: str | None = None,
        bbox_out: str | None = None,
        keypoints_out: str | None = None,
        bbox_params: BboxParams | str | None = None,
        keypoint_params: KeypointParams | str | None = None,
        *,
        plane: Plane | None = None,
    ) -> None:
        pairs = {
            "image": (image_in, image_out),
            "mask": (mask_in, mask_out),
            "masks": (masks_in, masks_out),
            "bbox": (bbox_in, bbox_out),
            "keypoints": (keypoints_in, keypoints_out),
        }
        self._keys = _given_keys(type(self).__name__, pairs)
        self.plane = None if plane is None else checked_plane(plane)
        if plane is not None and self._keys.keys() - {"image", "mask"}:
            raise ConfigError(
                "plane moves image_in and mask_in alone. Work out boxes or keypoints from a mask after it."
            )
        if bbox_in is not None and bbox_params is None:
            raise ConfigError(f"bbox_in needs the boxes' format. Set bbox_params to one of {list(FORMATS)}.")
        self.bbox_params: Any = None if bbox_params is None else settings_from("bbox_params", bbox_params, BboxParams)
        self.keypoint_params = settings_from("keypoint_params", keypoint_params or "xy", KeypointParams)
        if self._mirrors and keypoints_in is not None:
            require_pairs(type(self).__name__, self.keypoint_params)
        outputs = [pairs[role][1] or key for role, key in self._keys.items()]
        settings: dict[str, Any] = {"bbox": self.bbox_params, "keypoints": self.keypoint_params}
        self._label_fields = [
            (role, key) for role in settings if role in self._keys for key in parse_keys(settings[role].label_fields)
        ]
        for role, key in self._label_fields:
            if pairs[role][1] not in (None, pairs[role][0]):
                raise ConfigError(
                    f"label_fields changes {key!r} in place, so it would no longer match {pairs[role][0]!r}. "
                    f"Leave out {role}_out, or put the labels after the coordinates."
                )
            self._read_also(key)
            outputs.append(key)
        if len(set(outputs)) < len(outputs):
            raise ConfigError(f"{type(self).__name__} would write one key twice: its outputs are {outputs}.")
        super().__init__(list(self._keys.values()), outputs, mode, ds_id)

    def _read_also(self, key: str) -> None:
        """Add an input with no role. It appears in a Scene as ":key"."""
        self._keys[f":{key}"] = key
        self.inputs = parse_keys(self._keys.values())

    def _require(self, *roles: str) -> None:
        if self._keys.keys().isdisjoint(roles):
            raise ConfigError(f"{type(self).__name__} needs {' or '.join(f'{role}_in' for role in roles)} to guide it.")

    def _sample_with(
        self, interpolation: int, border: int = Sampling.border, value: FillValue = None, mask_value: FillValue = None
    ) -> None:
        self._image_sampling = Sampling(interpolation, border, value)
        self._mask_sampling = Sampling(NEAREST, border, mask_value)

    def _map(self, size: Size, draws: Draws) -> CoordinateMap:
        raise NotImplementedError

    def _map_for(self, scene: Scene, draws: Draws) -> CoordinateMap:
        """Override this in place of `_map` to choose by what the samples hold."""
        return self._map(scene.size, draws)

    def only_crops(self, key: str) -> bool:
        """Tell whether the op replaces this image with a part of it that depends on its size alone."""
        return self._crops and self._keys == {"image": key} and self.outputs == [key] and self.plane is None

    def rows_read(self, rng_keys: np.ndarray, mode: str) -> Callable[[int, Size], int]:
        """Return what tells how many rows such a crop will need of a sample, before its image is there."""
        draws = (Middle if self.skips_draws(mode) else Draws)(rng_keys)

        def count(sample: int, size: Size) -> int:
            with suppress(ShapeError):  # The op raises it in its turn.
                return self._map(size, draws.of(slice(sample, sample + 1))).rows_read() or size[0]
            return size[0]

        return count

    def _samplings(self, draws: Draws) -> tuple[Sampling, Sampling]:
        return self._image_sampling, self._mask_sampling

    def _array_inputs(self) -> Sequence[bool]:
        return [role in ("image", "mask") for role in self._keys]

    def _channels_last_inputs(self) -> Sequence[str]:
        return [key for role, key in self._keys.items() if role in ("image", "mask") and self.plane is None]

    def _varies_size(self, shape: Shape) -> bool:
        # A sample's masks are moved as a batch of their own, which needs the map of that sample alone.
        return self._one_at_a_time or "masks" in self._keys or self.plane is not None

    def _apply(self, columns: list[Any], draws: Draws) -> Sequence[Column]:
        given = dict(zip(self._keys, columns, strict=True))
        if "masks" in given:
            given["masks"] = [_read_masks(self._keys["masks"], given["masks"][0])]
        volumes = volumes_in({role: given[role] for role in ("image", "mask") if role in given}, self._keys, self.plane)
        given |= {role: each.images for role, each in volumes.items()}
        size = self._common_size(given)
        boxes = [Boxes(self._keys["bbox"], value, self.bbox_params, size) for value in given.get("bbox", ())]
        scene = Scene(size, given, boxes)
        chosen = self._map_for(scene, draws)
        for_image, for_mask = self._samplings(draws)
        moved: dict[str, Column] = {}
        if "image" in given:
            moved["image"] = chosen.move(given["image"], for_image)
        if "mask" in given:
            moved["mask"] = chosen.move(given["mask"], for_mask)
        moved |= {role: each.restored(moved[role]) for role, each in volumes.items()}
        if "bbox" in given or "keypoints" in given:
            moved |= self._move_objects(scene, chosen, len(draws))
        if "masks" in given:
            moved["masks"] = [_move_masks(moved.get("masks", given["masks"])[0], chosen, for_mask)]
        return [moved[role] for role in self._keys if role in moved]

    def _common_size(self, given: dict[str, Any]) -> Size:
        shapes = [(self._keys[role], given[role].shape) for role in ("image", "mask") if role in given]
        if self.plane is not None:  # The axes are known, so a thin volume is not taken for channels that come first.
            shapes = [(key, shape[:2]) for key, shape in shapes]
        for masks in given.get("masks", ()):
            found = [masks.shape[1:]] if isinstance(masks, np.ndarray) else [mask.shape for mask in masks]
            shapes += [(self._keys["masks"], shape) for shape in found]
        if not shapes:
            raise DataError(f"{self._keys['masks']!r} is empty, so nothing tells the image's size. Add image_in.")
        size = image_size(*shapes[0])
        for key, shape in shapes[1:]:
            if image_size(key, shape) != size:
                turned = " One is turned: was it made before an EXIF rotation?" if shape[1::-1] == size else ""
                raise ShapeError(
                    f"{shapes[0][0]!r} is {described(size)}, but {key!r} is {described(shape)}. They are moved "
                    f"together, so they must be of one size, with any channels last.{turned}"
                )
        return size

    def _move_objects(self, scene: Scene, chosen: CoordinateMap, count: int) -> dict[str, Column]:
        """Move boxes and keypoints, and thin out the labels and instance masks of those that leave the frame."""
        keys = self._keys
        whole = self._kind is Kind.INDEX_MAP
        matrices = for_each(chosen.matrices(), count)
        results = {}
        if "bbox" in keys:
            results["bbox"] = [
                boxes.moved(matrix, chosen.size, whole, self._boxes_as_ellipses)
                for boxes, matrix in zip(scene.boxes, matrices, strict=True)
            ]
        if "keypoints" in keys:
            results["keypoints"] = [
                Keypoints(keys["keypoints"], value, self.keypoint_params, scene.size).moved(matrix, chosen.size, whole)
                for value, matrix in zip(scene.columns["keypoints"], matrices, strict=True)
            ]
        moved: dict[str, Column] = {role: [rows for rows, _ in found] for role, found in results.items()}
        for role, key in self._label_fields:
            pairs = zip(scene.columns[f":{key}"], results[role], strict=True)
            moved[f":{key}"] = [kept_labels(key, labels, kept, keys[role]) for labels, (_, kept) in pairs]
        if "bbox" in keys and "masks" in keys and self.bbox_params.instance_masks:
            [masks] = scene.columns["masks"]
            [(_, kept)] = results["bbox"]
            if len(masks) != kept.given:
                raise ShapeError(
                    f"{keys['masks']!r} must hold one mask for each box of {keys['bbox']!r}, but has {len(masks)} for "
                    f"{kept.given}. If they do not belong together, say so with BboxParams(..., instance_masks=False)."
                )
            moved["masks"] = [thinned(masks, kept)]
        return moved


def _with_shared_parameters(
    init: Callable[..., None], keyword_only: tuple[str, ...], refused: tuple[str, ...]
) -> Callable[..., None]:
    """Put GeometricOp's parameters in place of the `**keys` of `init`, both for callers and for `inspect.signature`."""
    _, *shared = inspect.signature(GeometricOp.__init__).parameters.values()
    given = inspect.signature(init).parameters.values()
    parameters = [p for p in given if p.kind != p.VAR_KEYWORD and p.name not in [other.name for other in shared]]
    advice = dict(_ADVICE)
    for p in shared:
        if p.name.startswith(refused):
            advice[p.name] = "It moves only images and masks. Work out boxes or keypoints from a mask after it."
        else:
            parameters.append(p.replace(kind=p.KEYWORD_ONLY) if p.name.startswith(keyword_only) else p)
    signature = inspect.Signature(sorted(parameters, key=lambda p: p.kind), return_annotation=None)
    _, *names = signature.parameters

    @functools.wraps(init)
    def construct(self: GeometricOp, *args: object, **keywords: object) -> None:
        for name in keywords:
            if name not in names:
                way_out = advice.get(name) or f"It takes {', '.join(names)}.{did_you_mean(name, names)}"
                raise ConfigError(f"{type(self).__name__} has no argument {name!r}. {way_out}")
        try:
            arguments = signature.bind(self, *args, **keywords).arguments
        except TypeError as error:
            raise ConfigError(f"{type(self).__name__}: {error}. It takes {', '.join(names)}.") from None
        init(**arguments)

    construct.__signature__ = signature  # type: ignore[attr-defined]
    return construct


def _given_keys(owner: str, pairs: dict[str, tuple[str | None, str | None]]) -> dict[str, str]:
    for role, pair in pairs.items():
        for name, key in zip((f"{role}_in", f"{role}_out"), pair, strict=True):
            if key is not None and not (key and isinstance(key, str)):
                raise ConfigError(f"{name} must be one key, such as 'x', but is {key!r}.")
        if pair[0] is None and pair[1] is not None:
            raise ConfigError(f"{owner} has {role}_out={pair[1]!r}, but no {role}_in to make it from.")
    keys = {role: key for role, (key, _) in pairs.items() if key is not None}
    if keys.keys().isdisjoint(("image", "mask", "masks")):
        reason = "to tell the size of the frame" if keys else "to work on"
        raise ConfigError(f"{owner} needs an image or a mask {reason}, as in image_in='x'.")
    return keys


def _read_masks(key: str, value: object) -> np.ndarray | list[np.ndarray]:
    if isinstance(value, list | tuple):
        masks = [in_native_order(mask) for entry in value if (mask := as_array(entry)) is not None]
        if len(masks) == len(value):
            return masks
    elif (stacked := as_array(value)) is not None and (stacked.ndim in (3, 4) or stacked.shape == (0,)):
        return in_native_order(stacked) if stacked.ndim > 1 else []
    raise ShapeError(
        f"{key!r} must be a list of masks, or an array of shape (masks, height, width), but is {facts_of(value)}. "
        "A single mask goes in mask_in."
    )


def _move_masks(masks: Column, chosen: CoordinateMap, sampling: Sampling) -> Column:
    moved = [chosen.move(Stack([mask]), sampling)[0] for mask in masks]
    if not isinstance(masks, np.ndarray):
        return moved
    return np.array(moved, masks.dtype).reshape(len(masks), *chosen.size, *masks.shape[3:])
