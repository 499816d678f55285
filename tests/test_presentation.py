"""What charts and summaries show, apart from any analysis."""

import numpy as np
import pandas as pd
import pytest

import jaxpkpd as pk
from jaxpkpd.individual.bands import BAND_COLUMNS
from jaxpkpd.individual.plots import curve_chart
from jaxpkpd.report.charts import Chart
from jaxpkpd.report.figure import to_figure
from jaxpkpd.report.page import as_text, overview


@pytest.mark.parametrize("limits", [(0.4, 9.0), (1.1, 1.3), (1e-5, 3e4)])
def test_the_labels_of_a_logarithmic_axis_do_not_overlap(limits):
    pyplot = pytest.importorskip("matplotlib.pyplot")
    figure = to_figure([Chart("title", "x", "y", [], limits, limits, True, True)])
    figure.draw_without_rendering()
    boxes = [it.get_window_extent() for it in figure.axes[0].get_xticklabels(which="both") if it.get_text()]
    pyplot.close(figure)
    assert len(boxes) >= 2 and not any(box.overlaps(other) for i, box in enumerate(boxes) for other in boxes[:i])
    assert figure.axes[0].get_xlim() == pytest.approx(limits)


@pytest.mark.parametrize(("times", "colours"), [([0, 1, 0, 1], 2), ([0, 1, 2, 3], 1)])
def test_periods_are_told_apart_where_their_clocks_overlap(times, colours):
    curve = pd.DataFrame({"period": [1, 1, 2, 2], "time": times, **dict.fromkeys(BAND_COLUMNS, 1.0)})
    chart = curve_chart("title", "cp", pk.Normal(additive=1.0), curve, np.ones(1), np.ones(1), np.zeros(1, bool))
    assert len({layer.colour for layer in chart.layers if layer.kind == "line"}) == colours
    assert [name for name, _ in chart.legend] == ["period 1", "period 2"] * (colours > 1)


def test_a_summary_gives_advice_once_and_never_loses_it():
    table = pd.DataFrame({"status": ["stuck: try again", "stuck: try again", "odd: look closer"]})
    for shown in as_text("", [table], ["subject 1: stuck: try again"]), overview("", ["stuck: try again"], [table]):
        assert (shown.count("stuck"), shown.count("try again"), shown.count("odd: look closer")) == (3, 1, 1)
