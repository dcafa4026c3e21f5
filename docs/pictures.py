"""Make the manual's pictures from real runs: `python docs/pictures.py [NAME]`. It needs torch and Chromium.

Set CHROMIUM to the browser's path if it is not `chromium`.
"""

import contextlib
import html
import os
import re
import runpy
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
from PIL import Image, ImageChops, ImageDraw, ImageOps
from scipy.ndimage import median_filter
from sklearn.datasets import load_sample_image

import fepipe as fe
from fepipe.datasets import NumpyDataset
from fepipe.errors import NonFiniteError
from fepipe.ops.numpyop import HueSaturationValue, LambdaOp, RandomResizedCrop, Rotate
from fepipe.traces import DiagnosticsTrace, MislabelTrace, NaNTrace, ProfileTrace, ReportTrace

DOCS = Path(__file__).resolve().parent
TERMINAL = """<body style="margin:16px"><pre style="display:inline-block;margin:0;padding:18px 22px;border-radius:10px;
background:#1d2329;color:#e6e9ec;font:13px/1.55 'DejaVu Sans Mono',monospace">{}</pre>"""


def script(page: str, name: str) -> dict:
    """Save a file that a page of the manual lists, and run it."""
    Path(name).write_text(re.search(f"```python\n(# {name}\n.*?)```", (DOCS / page).read_text(), re.S)[1])
    return runpy.run_path(name)


def keep(name: str, path: str = "shot.png") -> None:
    """Trim the margins, and store the picture with few colours, which keeps it small."""
    image = Image.open(path).convert("RGB")
    corner = image.getpixel((0, 0))
    image = image.crop(ImageChops.difference(image, Image.new("RGB", image.size, corner)).getbbox())
    image = ImageOps.expand(image, 16, corner)
    image.quantize(255, Image.Quantize.MAXCOVERAGE, kmeans=3).save(DOCS / "pictures" / f"{name}.png", optimize=True)


def photograph(name: str, page: str, width: int, height: int = 1400) -> None:
    Path("page.html").write_text(page, encoding="utf-8")
    flags = ["--headless", "--no-sandbox", "--hide-scrollbars", "--force-device-scale-factor=1.5", "--user-data-dir=."]
    flags += ["--disable-background-networking", f"--window-size={width},{height}", "--screenshot=shot.png"]
    subprocess.run([os.environ.get("CHROMIUM", "chromium"), *flags, "page.html"], check=True, capture_output=True)
    keep(name)


def only(section: str, page: str) -> str:
    """Hide all of a report but one section."""
    hidden = f"header, nav, footer, section:not(#{section}) {{ display: none }} body {{ background: #fff }}"
    return page.replace("</style>", hidden + "</style>")


def diagnosis() -> None:
    try:
        script("debugging.md", "blank.py")["get_estimator"]().fit()
    except NonFiniteError as error:
        headline, *lines = html.escape(str(error).replace(f"{Path.cwd()}/", "")).splitlines()
    lines = [re.sub(r"^  (\w+)", r'  <span style="color:#7fb8f0">\1</span>', line) for line in lines]
    lines = ["$ fepipe train blank.py", "...", f'<b style="color:#ff8f8f">NonFiniteError: {headline}</b>', *lines]
    photograph("diagnosis", TERMINAL.format("\n".join(lines)), 1100)


def inspect() -> None:
    ops = [
        RandomResizedCrop(224, 224, scale=(0.4, 0.6), image_in="x"),
        Rotate(40, image_in="x"),
        HueSaturationValue("x", "x", hue_shift_limit=(80, 100)),
    ]
    photos = NumpyDataset({"x": load_sample_image("china.jpg")[None]})
    fe.Pipeline(photos, batch_size=1, ops=ops, seed=1).inspect(0).show("shot.png")
    image = ImageOps.expand(Image.open("shot.png").convert("RGB"), (0, 0, 0, 16), "white")
    ImageDraw.Draw(image).text((12, image.height - 18), "Photo: danielbuechele on Flickr, CC BY 2.0", "gray")
    image.save("shot.png")
    keep("inspect")


def graph() -> None:
    picture = fe.debug.graph(get_estimator(), mode="eval")
    photograph("graph", picture.svg, 1400)


def profile() -> None:
    fast = get_estimator()
    ops = [*fast.pipeline.ops, LambdaOp(lambda x: median_filter(x, size=11), "x", "x")]
    slow = fe.Pipeline(fast.pipeline.data["train"][""], batch_size=32, ops=ops, num_process=0)
    estimator = fe.Estimator(slow, fast.network, epochs=1, traces=[ProfileTrace()])
    estimator.fit()
    photograph("profile", only("profile", fe.debug.report(estimator).html), 800)


def spike() -> None:
    estimator = script("debugging.md", "jump.py")["get_estimator"]()
    estimator.fit()
    photograph("spike", only("spikes", fe.debug.report(estimator).html), 900)


def labels() -> None:
    trace = MislabelTrace("y", "y_pred")
    estimator = get_estimator(epochs=4, traces=[trace])
    train = estimator.pipeline.data["train"][""]
    spoiled = np.array(train["y"])
    spoiled[::20] = (spoiled[::20] + 3) % 10
    train["y"] = spoiled
    estimator.fit()
    trace.ranking.show("shot.png", count=6)
    keep("labels")


def report() -> None:
    page = ReportTrace("run.html")
    estimator = get_estimator(epochs=6, traces=[NaNTrace(), DiagnosticsTrace(), ProfileTrace(start=8), page])
    estimator.system.log_steps = 10
    estimator.fit()
    photograph("report", page.report.html, 1100, 875)


PICTURES = {make.__name__: make for make in (diagnosis, inspect, graph, profile, spike, labels, report)}

if __name__ == "__main__" and len(sys.argv) == 2:
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        get_estimator = script("index.md", "train.py")["get_estimator"]
        PICTURES[sys.argv[1]]()
elif __name__ == "__main__":
    for name in PICTURES:  # In one process, the models would be named "model1", "model2" and so on.
        subprocess.run([sys.executable, __file__, name], check=True)
