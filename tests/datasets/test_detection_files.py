import json
import pickle
import shutil

import numpy as np
import pytest
from PIL import Image
from pycocotools import mask as codes
from pycocotools.coco import COCO

import fepipe as fe
from fepipe.datasets import COCODataset, YOLODataset, mscoco
from fepipe.errors import DataError, FepipeWarning, LabelError
from fepipe.ops.numpyop import Batch, BboxParams, Crop, HorizontalFlip, KeypointParams, ReadImage, Resize

pytestmark = pytest.mark.filterwarnings("ignore:__array__ implementation:DeprecationWarning")
HEIGHT, WIDTH = 20, 40


def picture(path, size=(WIDTH, HEIGHT), orientation=None):
    path.parent.mkdir(parents=True, exist_ok=True)
    exif = Image.Exif()
    exif[274] = orientation or 1
    Image.new("RGB", size).save(path, **({"exif": exif} if orientation else {}))


def coco_content():
    """Image 7 has two polygons in one object, packed run lengths, and a crowd with plain ones. Image 3 has nothing."""
    square = np.zeros((HEIGHT, WIDTH), np.uint8, order="F")
    square[10:18, 30:38] = 1
    packed = {"size": [HEIGHT, WIDTH], "counts": codes.encode(square)["counts"].decode()}
    objects = [
        ([2.5, 2, 10, 8], 5, [[2.5, 2, 12.5, 2, 6, 6], [3, 8, 12, 8, 12, 10, 3, 10]], [3, 4, 2, 9, 4, 1], 0),
        ([30, 10, 8, 8], 1, packed, [31, 11, 2, 0, 0, 0], 0),
        ([0, 0, 2, 20], 1, {"size": [HEIGHT, WIDTH], "counts": [0, 40, 760]}, [0] * 6, 1),
    ]
    keys = ("bbox", "category_id", "segmentation", "keypoints", "iscrowd")
    return {
        "images": [{"id": n, "file_name": f"{n:012}.jpg", "height": HEIGHT, "width": WIDTH} for n in (7, 3)],
        "categories": [{"id": 1, "name": "cat"}, {"id": 5, "name": "café"}],
        "annotations": [
            dict(zip(keys, values, strict=True), id=n, image_id=7, area=33.0) for n, values in enumerate(objects, 1)
        ],
    }


def coco_file(folder, change=lambda content: None, encoding="utf-8"):
    content = coco_content()
    for image in content["images"]:
        picture(folder / image["file_name"])
    change(content)
    (folder / "all.json").write_text(json.dumps(content, ensure_ascii=False), encoding)
    return folder / "all.json"


def with_values(section, **values):
    return lambda content: content[section][0].update(values)


def test_coco_gives_what_pycocotools_gives(tmp_path):
    path = coco_file(tmp_path)
    data = pickle.loads(pickle.dumps(COCODataset(path, masks=True, keypoints=True, crowds="mark")))
    oracle = COCO(str(path))
    objects = oracle.loadAnns(oracle.getAnnIds(7))
    empty, full = data
    assert (empty["image_id"], full["image"]) == (3, str(tmp_path / "000000000007.jpg"))
    assert [empty[key].shape for key in ("bbox", "mask", "keypoint")] == [(0, 7), (0, HEIGHT, WIDTH), (0, 3)]
    assert full["bbox"].tolist() == [[*o["bbox"], o["category_id"], o["iscrowd"], o["area"]] for o in objects]
    np.testing.assert_array_equal(full["mask"], [oracle.annToMask(each) for each in objects])
    assert full["keypoint"].reshape(3, 6).tolist() == [each["keypoints"] for each in objects]
    assert data.class_names == {1: "cat", 5: "café"} and "bbox" in str(data)
    assert data.split([1])[0]["mask"].shape == (3, HEIGHT, WIDTH) and len(data) == 1
    assert COCODataset(path, crowds="keep")[1]["bbox"].shape == (3, 5)
    assert COCODataset(path, label_mapping={"café": 0, "cat": 1})[1]["bbox"][:, 4].tolist() == [0, 1]
    with pytest.raises(LabelError, match="no label for 'café'"):
        COCODataset(path, label_mapping={"cat": 0})


def test_samples_go_through_geometric_ops_and_padding(tmp_path):
    keys = {
        "image_in": "image",
        "masks_in": "mask",
        "bbox_in": "bbox",
        "keypoints_in": "keypoint",
        "bbox_params": BboxParams("coco", label_fields="skeleton"),
        "keypoint_params": KeypointParams("xy", flip_pairs=[(0, 1)], skeleton_size=2),
    }
    ops = [ReadImage("image", "image"), Crop(20, 0, 40, 20, **keys), HorizontalFlip(**keys), Resize(40, 40, **keys)]
    data = COCODataset(coco_file(tmp_path), masks=True, keypoints=True)
    batch = fe.Pipeline(eval_data=data, ops=[*ops, Batch(2, pad_value=0)], num_process=0).get_results("eval")
    boxes, masks, points, skeletons = (np.asarray(batch[key]) for key in ("bbox", "mask", "keypoint", "skeleton"))
    assert boxes.tolist() == [[[0] * 5], [[4, 20, 16, 16, 1]]]
    assert masks[1, 0, 20:36, 4:20].all() and masks.sum() == 256
    assert points[1].reshape(-1, 2, 3)[skeletons[1, 0], 1].tolist() == [16.5, 22.5, 2]


def as_text(content):
    content["annotations"][1]["segmentation"]["size"] = [str(HEIGHT), str(WIDTH)]
    for entry in content["annotations"]:
        entry.update(image_id="7", category_id=str(entry["category_id"]), bbox=list(map(str, entry["bbox"])))


@pytest.mark.parametrize(
    ("change", "encoding"),
    [
        (as_text, "utf-8-sig"),
        (with_values("images", file_name="C:\\Users\\me\\000000000007.jpg", id=7.0), "utf-16"),
        (with_values("images", file_name=None, coco_url="https://example.org/val/000000000007.jpg"), "utf-8"),
        (with_values("images", height=0, width=None), "utf-8"),
        (with_values("annotations", iscrowd=False, area=None), "utf-8"),
        (lambda content: content["annotations"][0]["segmentation"].insert(0, [1, 1, 30, 15]), "utf-8"),
    ],
)
def test_coco_as_other_tools_write_it_reads_the_same(tmp_path, change, encoding):
    expected = list(COCODataset(coco_file(tmp_path), masks=True))
    np.testing.assert_equal(list(COCODataset(coco_file(tmp_path, change, encoding), masks=True)), expected)


@pytest.mark.parametrize(
    ("change", "words"),
    [
        (lambda content: content.pop("images"), "has no images"),
        (lambda content: content["annotations"][1].pop("bbox"), "Entry 1 of 'annotations'.*no 'bbox'"),
        (lambda content: [entry.update(bbox=[0.1, 0.1, 0.5, 0.5]) for entry in content["annotations"]], "in pixels"),
        (with_values("images", id=3), "same id"),
        (with_values("categories", id=5), "category has the same id"),
        (with_values("images", file_name="other.jpg"), "image_dir"),
        (with_values("images", file_name="elsewhere/000000000003.jpg"), "both lead to"),
        (with_values("images", height=40, width=80), "resized"),
        (with_values("annotations", image_id=8), "no image has"),
        (with_values("annotations", category_id=2), "no category has"),
        (with_values("annotations", bbox=[9, 9, -3, 3]), "negative"),
        (with_values("annotations", bbox=[9, 9, 3, float("nan")]), "list of numbers"),
        (with_values("annotations", segmentation=[]), "no segmentation"),
        (with_values("annotations", segmentation=[[0, 0, 1e9, 0, 5, 5]]), "far outside"),
        (with_values("annotations", segmentation={"size": [HEIGHT, WIDTH], "counts": [5, 5]}), "run lengths"),
        (with_values("annotations", segmentation={"size": [WIDTH, HEIGHT], "counts": "55"}), "run lengths"),
        (with_values("annotations", segmentation={"size": [HEIGHT, WIDTH], "counts": "55"}), "damaged"),
    ],
)
def test_a_faulty_coco_file_is_refused(tmp_path, change, words):
    with pytest.raises(DataError, match=words):
        list(COCODataset(coco_file(tmp_path, change), masks=True))


def test_a_doubtful_coco_file_gets_a_warning(tmp_path):
    with pytest.warns(FepipeWarning, match="1 of the 2 boxes.*not as corners"):
        COCODataset(coco_file(tmp_path, with_values("annotations", bbox=[30, 10, 38, 18])))
    with pytest.warns(FepipeWarning, match="background"):
        COCODataset(coco_file(tmp_path, lambda content: content.pop("annotations")))


def test_mscoco_reads_the_published_archives_as_lists(tmp_path):
    instances, people, captions = coco_content(), coco_content(), coco_content()
    instances["annotations"].append(instances["annotations"][0] | {"bbox": [1, 1, 0.5, 2]})
    for entry, points in zip(people["annotations"], ([3, 4, 2] * 17, [0] * 51, [0] * 51), strict=True):
        entry["keypoints"] = points
    captions["annotations"] = [{"id": 1, "image_id": 7, "caption": "Two cafés."}]
    made, root = tmp_path / "made", tmp_path / "MSCOCO2017"
    (made / "annotations").mkdir(parents=True)
    for part in ("train2017", "val2017"):
        for image in instances["images"]:
            picture(made / part / image["file_name"])
        shutil.make_archive(root / part, "zip", made, part)
        for kind, content in (("instances", instances), ("person_keypoints", people), ("captions", captions)):
            (made / "annotations" / f"{kind}_{part}.json").write_text(json.dumps(content))
    shutil.make_archive(root / "annotations_trainval2017", "zip", made, "annotations")

    train, validation = mscoco.load_data(tmp_path, True, True, True, True)
    [sample] = pickle.loads(pickle.dumps(validation))
    assert train.root_dir == str(root / "train2017") and train.class_names[5] == "café"
    expected = {
        "image": str(root / "val2017" / "000000000007.jpg"),
        "image_id": 7,
        "bbox": [(2.5, 2, 10, 8, 5), (30, 10, 8, 8, 1)],
        "mask": list(COCODataset(coco_file(tmp_path), masks=True)[1]["mask"]),
        "caption": ["Two cafés."],
        "keypoint": [np.tile([3, 4, 2], (17, 1))],
        "keypoint_bbox": [(2.5, 2, 10, 8)],
    }
    np.testing.assert_equal(sample, expected)
    assert sample["bbox"] == expected["bbox"] and isinstance(sample["mask"], list)
    assert [len(each["bbox"]) for each in mscoco.load_data(root, replacement=False, crowds="keep")[0]] == [0, 3]
    assert [set(each) for each in mscoco.load_data(root, load_bboxes=False)[0]] == [{"image", "image_id"}] * 2
    (root / "val2017" / "000000000003.jpg").unlink()
    with pytest.warns(FepipeWarning, match="lacks 1 of the 2 images"):
        mscoco.load_data(root)


LINES = "1 0.5 0.25 0.25 0.5\n0 0.1 0.5 0.2 1\n"
BOXES = [[15, 0, 10, 10, 1], [0, 0, 8, 20, 0]]


def yolo(folder, text=LINES, encoding="utf-8", **settings):
    for name in ("a.1.jpg", "b.PNG"):
        picture(folder / "images" / "train" / name)
    (folder / "labels" / "train").mkdir(parents=True, exist_ok=True)
    (folder / "labels" / "train" / "a.1.txt").write_text(text, encoding, newline="")
    return YOLODataset(folder / "images" / "train", **settings)


@pytest.mark.parametrize(
    ("text", "encoding"),
    [
        (LINES, "utf-8"),
        (LINES.replace("\n", " \r\n\r\n"), "utf-8-sig"),
        (LINES.replace(" ", "\t").rstrip(), "utf-16"),
        (LINES.replace(".", ","), "utf-8"),
        (LINES.replace(" ", ","), "utf-8"),
        (LINES.replace(" ", ", "), "utf-8"),
        ("# exported\n1.000e+00 5e-1 .25 0.25 0.5\n0 0.1 0.5 0.2 1", "utf-8"),
    ],
)
def test_yolo_boxes_come_in_pixels_however_the_text_is_saved(tmp_path, text, encoding):
    labelled, background = yolo(tmp_path, text, encoding)
    np.testing.assert_allclose(labelled["bbox"], BOXES, atol=1e-5)
    assert background["bbox"].shape == (0, 5)


def test_a_yolo_export_that_came_out_empty_is_noticed(tmp_path):
    with pytest.warns(FepipeWarning, match="background"):
        yolo(tmp_path, "")
    with pytest.raises(DataError, match="names of the classes"):
        yolo(tmp_path, class_names=tmp_path / "labels" / "train" / "a.1.txt", text="")


def test_yolo_outlines_and_keypoints(tmp_path):
    sample = yolo(tmp_path, "2 0.25 0.25 0.75 0.25 0.75 0.5 0.25 0.5", masks=True)[0]
    assert sample["bbox"].tolist() == [[10, 5, 20, 5, 2]]
    assert sample["mask"][0, 5:10, 10:30].all() and sample["mask"].sum() == 100
    for width, points in ((3, "0.25 0.5 2 0 0 0"), (2, "0.25 0.5 0 0")):
        sample = yolo(tmp_path, f"0 0.5 0.5 1 1 {points}", keypoint_shape=(2, width))[0]
        assert sample["keypoint"].tolist() == [[10, 10, 2], [0, 0, 0]]


def test_yolo_finds_labels_and_names_in_the_usual_places(tmp_path):
    (tmp_path / "data.yaml").write_text("nc: 2\nnames:\n  0: no\n  1: 1.10\n")
    assert yolo(tmp_path, class_names=tmp_path / "data.yaml").class_names == {0: "no", 1: "1.10"}
    np.testing.assert_allclose(YOLODataset(tmp_path)[0]["bbox"], BOXES, atol=1e-5)
    # A photograph is labelled as it is seen, whichever way it is stored.
    picture(tmp_path / "flat" / "a.1.jpg", (HEIGHT, WIDTH), orientation=6)
    with pytest.raises(DataError, match="label_dir"):
        YOLODataset(tmp_path / "flat")
    apart = YOLODataset(tmp_path / "flat", tmp_path / "labels" / "train")
    (tmp_path / "flat" / "a.1.TXT").write_text(LINES)
    (tmp_path / "flat" / "classes.txt").write_text("traffic light\r\ndog\r\n\r\n")
    beside = YOLODataset(tmp_path / "flat", class_names=tmp_path / "flat" / "classes.txt")
    assert beside.class_names == {0: "traffic light", 1: "dog"}
    np.testing.assert_allclose([apart[0]["bbox"], beside[0]["bbox"]], [BOXES] * 2, atol=1e-5)
    (tmp_path / "flat" / "b.jpg.txt").write_text(LINES)
    with pytest.warns(FepipeWarning, match="b.jpg.txt"):
        YOLODataset(tmp_path / "flat")
    picture(tmp_path / "images" / "val" / "c.jpg")
    with pytest.raises(DataError, match="splits"):
        YOLODataset(tmp_path)


@pytest.mark.parametrize(
    ("line", "settings", "words"),
    [
        ("0 20 10 5 5", {}, "not pixels"),
        ("0 0.5 0.5 0.2 0.2 0.93", {}, "confidence"),
        ("0 0.1 0.1 0.5 0.1 0.5 0.5", {}, "polygons=True.*keypoint_shape"),
        ("0 0.5 0.5 0.2 0.2", {"masks": True}, "no outline"),
        ("dog 0.5 0.5 0.2 0.2", {}, "dog"),
        ("0.5 0.5 0.2 0.2 1", {}, "whole number"),
        ("0 0.5 nan 0.2 0.2", {}, "finite"),
        ("0 0.5 0.5 -0.2 0.2", {}, "negative"),
        ("2 0.5 0.5 0.2 0.2", {"class_names": ["a", "b"]}, "up to 1"),
    ],
)
def test_a_faulty_yolo_line_is_refused_by_its_place(tmp_path, line, settings, words):
    with pytest.raises(DataError, match=f"Line 2 of .*a.1.txt.*{words}"):
        yolo(tmp_path, f"\n{line}", **settings)
