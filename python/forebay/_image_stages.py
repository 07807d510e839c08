"""The methods of `Pipeline` that move and augment pixels."""

from collections.abc import Sequence
from typing import Any, Self

Size = int | Sequence[int]
"""One number, or `(height, width)`."""
Bounds = Sequence[float]
"""The lowest and the highest value."""
Fields = Sequence[str] | None


class ImageStages:
    """A base of `Pipeline`. Each stage also takes a clip, and draws once for all its frames.

    The stages that move pixels move the fields in `masks` and `boxes` alike. A mask's values are
    never blended, and padding gives it `mask_fill`. Boxes count pixels, in the `box_format` "xyxy",
    "xywh" or "cxcywh".
    """

    __slots__ = ()

    def _add(self, kind: str, /, **arguments: Any) -> Self:
        raise NotImplementedError

    # Geometry

    def resize(
        self,
        field: str,
        size: Size,
        *,
        interpolation: str = "bilinear",
        max_size: int | None = None,
        masks: Fields = None,
        boxes: Fields = None,
        box_format: str = "xyxy",
        mask_fill: float = 0,
    ) -> Self:
        """Resize as Pillow does, by "bilinear", "bicubic", "lanczos" or "nearest" interpolation.

        One number is the length of the shorter side, unless the longer would pass `max_size`.
        """
        own = {"size": size, "interpolation": interpolation, "max_size": max_size}
        return self._add(
            "resize", field=field, **own, **_moved(masks, boxes, box_format, mask_fill)
        )

    def center_crop(
        self,
        field: str,
        size: Size,
        *,
        masks: Fields = None,
        boxes: Fields = None,
        box_format: str = "xyxy",
        mask_fill: float = 0,
    ) -> Self:
        """Crop the middle, padding with zeros if the image is smaller."""
        moved = _moved(masks, boxes, box_format, mask_fill)
        return self._add("center_crop", field=field, size=size, **moved)

    def random_crop(
        self,
        field: str,
        size: Size,
        *,
        padding: int | Sequence[int] = 0,
        pad_if_needed: bool = False,
        masks: Fields = None,
        boxes: Fields = None,
        box_format: str = "xyxy",
        mask_fill: float = 0,
    ) -> Self:
        """Pad each side with zeros, then crop at a random position."""
        pads = {"padding": padding, "pad_if_needed": pad_if_needed or None}
        moved = _moved(masks, boxes, box_format, mask_fill)
        return self._add("random_crop", field=field, size=size, **pads, **moved)

    def random_resized_crop(
        self,
        field: str,
        size: Size,
        *,
        scale: Bounds = (0.08, 1.0),
        ratio: Bounds = (3 / 4, 4 / 3),
        interpolation: str = "bilinear",
        masks: Fields = None,
        boxes: Fields = None,
        box_format: str = "xyxy",
        mask_fill: float = 0,
    ) -> Self:
        """Crop a random share of the area at a random aspect ratio, and resize it."""
        own = {"size": size, "scale": scale, "ratio": ratio, "interpolation": interpolation}
        moved = _moved(masks, boxes, box_format, mask_fill)
        return self._add("random_resized_crop", field=field, **own, **moved)

    def random_flip(
        self,
        field: str,
        p: float = 0.5,
        *,
        masks: Fields = None,
        boxes: Fields = None,
        box_format: str = "xyxy",
        mask_fill: float = 0,
    ) -> Self:
        """Mirror left to right with probability `p`."""
        moved = _moved(masks, boxes, box_format, mask_fill)
        return self._add("random_flip", field=field, p=p, **moved)

    def sanitize_boxes(
        self,
        field: str,
        *,
        labels: Sequence[str] = (),
        min_size: float = 1,
        box_format: str | None = None,
    ) -> Self:
        """Drop the boxes under `min_size` wide or high, with their entries in the fields `labels`.

        `box_format` is by default that of the last stage that moved the boxes, or else "xyxy".
        """
        return self._add(
            "sanitize_boxes", field=field, labels=labels, min_size=min_size, box_format=box_format
        )

    # Augmentation

    def color_jitter(
        self,
        field: str,
        brightness: float | Bounds = 0,
        contrast: float | Bounds = 0,
        saturation: float | Bounds = 0,
        hue: float | Bounds = 0,
        *,
        p: float = 1,
    ) -> Self:
        """With probability `p`, change the colours as torchvision's `ColorJitter` does."""
        amounts = {"brightness": brightness, "contrast": contrast, "saturation": saturation}
        return self._add("color_jitter", field=field, **amounts, hue=hue, p=p)

    def rand_augment(
        self,
        field: str,
        num_ops: int = 2,
        magnitude: int = 9,
        num_magnitude_bins: int = 31,
        *,
        p: float = 1,
        masks: Fields = None,
        boxes: Fields = None,
        box_format: str = "xyxy",
        mask_fill: float = 0,
    ) -> Self:
        """With probability `p`, apply `num_ops` operations as torchvision's `RandAugment` does."""
        strength = {"magnitude": magnitude, "num_magnitude_bins": num_magnitude_bins}
        moved = _moved(masks, boxes, box_format, mask_fill)
        return self._add("rand_augment", field=field, num_ops=num_ops, **strength, p=p, **moved)

    def random_grayscale(self, field: str, p: float = 0.1) -> Self:
        """With probability `p`, give every channel the pixel's grey."""
        return self._add("random_grayscale", field=field, p=p)

    def gaussian_blur(
        self,
        field: str,
        kernel_size: int | Sequence[int],
        sigma: float | Bounds = (0.1, 2),
        *,
        p: float = 1,
    ) -> Self:
        """With probability `p`, blur as torchvision's `GaussianBlur` does.

        `kernel_size` is an odd number, or `(width, height)`. `sigma` is a number or a range.
        """
        return self._add("gaussian_blur", field=field, kernel_size=kernel_size, sigma=sigma, p=p)

    def random_solarize(self, field: str, threshold: float = 128, p: float = 0.5) -> Self:
        """With probability `p`, invert the values from `threshold` up to 255."""
        return self._add("random_solarize", field=field, threshold=threshold, p=p)

    def random_erasing(
        self,
        field: str,
        p: float = 0.5,
        scale: Bounds = (0.02, 0.33),
        ratio: Bounds = (0.3, 3.3),
        value: float | Sequence[float] | str = 0,
    ) -> Self:
        """Fill a random rectangle with probability `p`, as torchvision's `RandomErasing` does."""
        return self._add("random_erasing", field=field, p=p, scale=scale, ratio=ratio, value=value)

    def mixup(
        self, field: str, label: str, classes: int, *, alpha: float = 0.2, cutmix_alpha: float = 0
    ) -> Self:
        """After `batch`, mix each record with the one before. `label` becomes float32 `[classes]`.

        `alpha` turns on MixUp and `cutmix_alpha` CutMix. With both, each batch gets one of the two.
        Put `normalize` after this stage, so that workers send uint8.
        """
        alphas = {"alpha": alpha, "cutmix_alpha": cutmix_alpha}
        return self._add("mixup", field=field, label=label, classes=classes, **alphas)


def _moved(masks: Fields, boxes: Fields, box_format: str, mask_fill: float) -> dict[str, Any]:
    return {"masks": masks, "boxes": boxes, "box_format": box_format, "mask_fill": mask_fill}
