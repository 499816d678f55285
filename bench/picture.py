"""Draw docs/picture.svg, the README's picture: a chart from the report of each analysis in the tutorials.

python bench/picture.py
"""

import contextlib
import re
import runpy
import tempfile
from pathlib import Path

import numpy as np

from jaxpkpd.cli.examples import copy_example
from jaxpkpd.doseresponse.plots import overlay_chart
from jaxpkpd.individual.plots import fit_charts
from jaxpkpd.inputs.plots import subject_charts
from jaxpkpd.report.charts import SERIES
from jaxpkpd.report.svg import CHART_STYLE, to_svg

DOCS = Path(__file__).resolve().parents[1] / "docs"
WIDTH, HEIGHT = 300, 236


def run_tutorial(name):
    """Returns its variables."""
    text = (DOCS / "tutorials" / f"{name}.md").read_text("utf-8")
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        copy_example(re.search(r"jaxpkpd example (\w+)", text)[1])
        Path("tutorial.py").write_text("\n".join(re.findall(r"```python\n(.*?)```", text, re.S)), "utf-8")
        return runpy.run_path("tutorial.py")


@np.errstate(all="ignore")  # as in a report
def charts():
    dogs, volunteers, insects = map(run_tutorial, ("bioavailability", "warfarin", "ld50"))
    routes = tuple(zip(("intravenous", "oral"), SERIES))
    (check,) = (it for it in volunteers["fit"].vpc().charts() if it.title == "R")
    labelled = [
        (fit_charts(dogs["fit"])[0]._replace(legend=routes), "A subject's fit", "hours", "concentration, mg/L"),
        (check, "A population's predictive check", "hours", "prothrombin activity, %"),
        (subject_charts(dogs["found"])[0], "An unknown input", "hours", "absorption, mg/h"),
        (overlay_chart(insects["fit"]._rows())[0], "Dose-response", "dose, mg/L", "proportion dead"),
    ]
    return [chart._replace(title=title, x_label=x, y_label=y) for chart, title, x, y in labelled]


def main():
    place = '<svg x="{}" width="{}" height="{}" preserveAspectRatio="xMinYMin" '
    panels = [to_svg(it).replace("<svg ", place.format(WIDTH * i, WIDTH, HEIGHT), 1) for i, it in enumerate(charts())]
    (DOCS / "picture.svg").write_text(
        f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {WIDTH * len(panels)} {HEIGHT}">'
        f"<style>text {{ font-family: sans-serif }}{CHART_STYLE}</style>"
        f'<rect width="100%" height="100%" fill="white"/>{"".join(panels)}</svg>\n',
        "utf-8",
    )


if __name__ == "__main__":
    main()
