"""Matplotlib figures as images in the page. They hold no text of the user's."""

import io
from xml.etree.ElementTree import Element

import numpy as np
from jaxtyping import Float
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from bestrq_jax.report.markup import embedded, tag


def figure(width: float = 4.2, height: float = 2.7) -> Figure:
    return Figure((width, height), layout="constrained")


def chart(xlabel: str, ylabel: str = "") -> tuple[Figure, Axes]:
    axes = (drawn := figure()).add_subplot(xlabel=xlabel, ylabel=ylabel)
    axes.spines[["top", "right"]].set_visible(False)
    axes.grid(alpha=0.25)
    return drawn, axes


def spectrogram(
    axes: Axes, values: Float[np.ndarray, "frames bins"], seconds: float, **scale: float
) -> None:
    extent = (0, seconds, 0, values.shape[1])
    axes.imshow(values.T, "magma", aspect="auto", origin="lower", extent=extent, **scale)  # type: ignore[arg-type]
    axes.set_yticks([])


def picture(drawn: Figure, caption: str) -> Element:
    drawn.savefig(content := io.BytesIO(), format="png", dpi=150)
    width = str(round(90 * drawn.get_figwidth()))
    image = tag("img", src=embedded("image/png", content.getvalue()), alt=caption, width=width)
    return tag("figure", tag("figcaption", caption), image)
