"""Pages from our templates. Whatever is put into one stays text."""

from pathlib import Path

import jinja2

from polu_export.api.reports.machine import MARK
from polu_export.util.files import write_text


def write_html(path: Path, template: str, **values: object) -> None:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader(__package__, "."),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
    )
    write_text(path, f"<!doctype html>{MARK}\n{environment.get_template(template).render(values)}")
