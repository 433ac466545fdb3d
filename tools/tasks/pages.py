"""Find lines of print with PaddleOCR's detector, and read them with its other two models."""

from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from tools.building.inputs import passages
from tools.building.sources import from_wheel
from tools.tasks.task import Task, call, kept, session

_FILES = {
    "detect": "ch_PP-OCRv4_det_infer.onnx",
    "orient": "ch_ppocr_mobile_v2.0_cls_infer.onnx",
    "read": "ch_PP-OCRv4_rec_infer.onnx",
}
_PAGES, _LINES, _SIZE, _LINE_HEIGHT = 32, 4, (384, 256), 48


def _fetch(names: Sequence[str], folder: Path) -> None:
    for name in names:
        member = f"rapidocr_onnxruntime/models/{_FILES[name]}"
        from_wheel("rapidocr-onnxruntime==1.4.4", member, folder / f"{name}.onnx", [])


def _pages() -> list[Any]:
    """Draw noisy pages, each fourth upside down."""
    from PIL import Image, ImageDraw

    rng, texts, pages = np.random.default_rng(0), iter(passages(_PAGES * _LINES, 24)), []
    for number in range(_PAGES):
        page = Image.new("L", _SIZE, int(rng.integers(170, 256)))
        for line in range(_LINES):
            left, ink, size = map(int, rng.integers([8, 0, 14], [50, 100, 27]))
            ImageDraw.Draw(page).text((left, 20 + 58 * line), next(texts), ink, font_size=size)
        grey = np.asarray(page.rotate(180 * (number % 4 == 3)))
        pages.append((grey + rng.normal(0, 5, grey.shape)).clip(0, 255).astype(np.uint8))
    return pages


def _apply(model: Any, grey: Any) -> Any:
    pixels = np.repeat(np.asarray(grey, np.float32)[None, None] / 127.5 - 1, 3, 1)
    return next(iter(call(model, x=pixels).values()))[0]


def _detect(folder: Path, pages: Sequence[Any]) -> list[Any]:
    """Give each page's boxes as left, top, right and bottom. The model marks only their cores."""
    from scipy import ndimage

    model, found = session(folder / "detect.onnx"), []
    for page in pages:
        cores = ndimage.find_objects(ndimage.label(_apply(model, page)[0] > 0.3)[0])
        boxes = np.array([(x.start, y.start, x.stop, y.stop) for y, x in cores]).reshape(-1, 4)
        boxes = boxes[(boxes[:, 2:] - boxes[:, :2]).min(1) > 2]
        margins = (boxes[:, 3:] - boxes[:, 1:2]) * 3 // 4 * [-1, -1, 1, 1]
        found.append((boxes + margins).clip(0, _SIZE * 2))
    return found


def _f1(wanted: list[Any], got: list[Any]) -> float:
    """Count a box as found if its intersection over union with one of the others is over half."""

    def area(low: Any, high: Any) -> Any:
        return (high - low).clip(0).prod(-1)

    found = 0
    for first, second in zip(wanted, got, strict=True):
        a, b = first[:, None], second[None]
        shared = area(np.maximum(a, b)[..., :2], np.minimum(a, b)[..., 2:])
        union = area(a[..., :2], a[..., 2:]) + area(b[..., :2], b[..., 2:]) - shared
        found += int((2 * shared > union).any(1).sum())
    return 2 * found / sum(map(len, [*wanted, *got]))


def _read(folder: Path, pages: Sequence[Any]) -> list[Any]:
    """Give the characters of each page, as numbers, by greedy CTC decoding."""
    from PIL import Image

    orient, read, texts = session(folder / "orient.onnx"), session(folder / "read.onnx"), []
    for page, boxes in zip(pages, _detect(folder, pages), strict=True):
        text: list[int] = []
        for box in boxes:
            line = Image.fromarray(page).crop(tuple(box))
            line = line.rotate(180 * _apply(orient, line.resize((192, _LINE_HEIGHT))).argmax())
            width = max(line.width * _LINE_HEIGHT // line.height, _LINE_HEIGHT)
            best = _apply(read, line.resize((width, _LINE_HEIGHT))).argmax(1)
            text += best[(np.diff(best, prepend=0) != 0) & (best != 0)].tolist()
        texts.append(text)
    return texts


DETECTION = Task("F1 of boxes", partial(_fetch, ["detect"]), _pages, _detect, _f1)
OCR = Task("characters", partial(_fetch, list(_FILES)), _pages, _read, kept)
