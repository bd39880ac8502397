"""The Jinja environment of the HTML reports. A report embeds all of its assets, so it is one portable file."""

import base64
import io

import jinja2
import matplotlib
from matplotlib.figure import Figure

from steerclone.evaluation.formatting import format_position


def create_template_environment() -> jinja2.Environment:
    """Return an environment with the filters `svg` and `data_url`, in which an undefined name is an error."""
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("steerclone.reporting"),
        autoescape=True,
        trim_blocks=True,
        undefined=jinja2.StrictUndefined,
    )
    environment.filters |= {"svg": _encode_svg_url, "data_url": _encode_data_url}
    environment.globals["format_position"] = format_position
    return environment


def _encode_data_url(data: bytes, media_type: str) -> str:
    return f"data:{media_type};base64,{base64.b64encode(data).decode()}"


def _encode_svg_url(figure: Figure) -> str:
    buffer = io.BytesIO()
    with matplotlib.rc_context({"svg.fonttype": "none"}):  # text takes a tenth of the space of its outlines
        figure.savefig(buffer, format="svg", metadata=dict.fromkeys(("Date", "Creator", "Format", "Type")))
    return _encode_data_url(buffer.getvalue(), "image/svg+xml")
