"""Each warning is raised where it should be, and not otherwise; and the report keeps users' text as text."""

import html.parser

import matplotlib as mpl
import numpy as np
import pytest

import jaxpkpd as pk

mpl.use("Agg")
T = np.linspace(0, 10, 60)
CURVE = 100 * np.exp(-0.3 * T)
NOISE = np.random.default_rng(0).standard_normal(len(T))
TEXT = "y = a * exp(-k * t)"


def warnings(values, observation=None, text=TEXT, times=T, **parameters):
    model = pk.from_equations(text, **{"a": 50.0, "k": 0.5} | parameters)
    return pk.fit(
        model, pk.read_data({"TIME": times, "DV": values}), observe={"y": observation or pk.Normal(additive=1)}
    ).warnings


def with_outlier():
    return CURVE + NOISE + 9 * (np.arange(len(T)) == 20)


# a phrase -> a fit that should draw it, and the remedy that should not
CASES = {
    "at its upper bound": (
        lambda: warnings(CURVE + NOISE, a=pk.Parameter(50, upper=99)),
        lambda: warnings(CURVE + NOISE),
    ),
    "a, b, subject 1: the fit is flat": (
        lambda: warnings(CURVE + NOISE, text=TEXT + " * b", b=1.0),
        lambda: warnings(CURVE + NOISE, text=TEXT + " * b", b=pk.Parameter(1.0, omega=0.1)),
    ),
    "no maximum above 0": (
        lambda: warnings(CURVE + NOISE - 5, text=TEXT + " + c", c=1.0),
        lambda: warnings(CURVE + NOISE - 5, text=TEXT + " + c", c=pk.Parameter(1.0, lower=-np.inf)),
    ),
    "improves without end": (
        lambda: warnings(CURVE + NOISE - 5, text=TEXT + " + 1 / c", c=1.0),
        lambda: warnings(CURVE + NOISE + 5, text=TEXT + " + 1 / c", c=1.0),
    ),
    "grows with the prediction": (
        lambda: warnings(CURVE * (1 + 0.1 * NOISE)),
        lambda: warnings(CURVE * (1 + 0.1 * NOISE), pk.Normal(proportional=0.2)),
    ),
    "shrinks with the prediction": (
        lambda: warnings(CURVE + NOISE, pk.LogNormal(0.2)),
        lambda: warnings(CURVE + NOISE),
    ),
    "go together": (
        lambda: warnings(CURVE + np.convolve(NOISE, 0.7 ** np.arange(20))[:60]),
        lambda: warnings(
            CURVE + np.convolve(NOISE, 0.7 ** np.arange(20))[:60], pk.Normal(additive=1, correlation_time=1)
        ),
    ),
    "outliers: subject 1 at time 3.38983": (
        lambda: warnings(with_outlier()),
        lambda: warnings(with_outlier(), pk.StudentT(additive=1)),
    ),
    "times as large": (
        lambda: warnings(CURVE + NOISE, pk.Normal(additive=pk.Parameter(0.5, fixed=True))),
        lambda: warnings(CURVE + NOISE, pk.Normal(additive=pk.Parameter(1.0, fixed=True))),
    ),
    "too few observations": (
        lambda: warnings((CURVE + NOISE)[::15], times=T[::15]),
        lambda: warnings((CURVE + NOISE)[::6], times=T[::6]),
    ),
}


@pytest.mark.parametrize("phrase", CASES)
def test_a_warning_is_raised_and_its_remedy_draws_none(phrase):
    faulty, mended = CASES[phrase]
    assert any(phrase in warning for warning in faulty())
    assert mended() == []


class Page(html.parser.HTMLParser):
    def __init__(self, text):
        super().__init__()
        self.tags, self.text = [], ""
        self.feed(text)

    def handle_starttag(self, tag, attrs):
        self.tags.append(tag)

    def handle_data(self, data):
        self.text += data


def fit_of(ids, method="individual"):
    values = CURVE[::6] + np.random.default_rng(0).standard_normal((len(ids), 10))
    values[len(ids) // 2, 2:] *= np.nan if len(ids) > 1 else 1
    data = pk.read_data({"ID": np.repeat(ids, 10), "TIME": np.tile(T[::6], len(ids)), "DV": values.ravel()})
    return pk.fit(
        pk.from_equations(TEXT, a=50.0, k=0.5), data, observe={"y": pk.Normal(additive=1)}, method=method, starts=1
    )


def test_ids_stay_text_in_the_report_the_notebook_and_the_plot():
    ids = ["<script>x</script>", "<img src=x>", "$a_$ & b"]
    fit = fit_of(ids)
    for page, shown in ((Page(fit.report()), ids), (Page(fit._repr_html_()), ids[1:2])):
        assert not {"script", "img"} & set(page.tags) and all(name in page.text for name in shown)
    figure = fit.plot()
    figure.canvas.draw()
    assert figure.axes[2].get_title() == "Subject $a_$ & b: y"
    assert len(pk.profile(fit).plot().axes) == 3


@pytest.mark.parametrize(("subjects", "method"), [(1, "individual"), (10_000, "individual"), (50, "pooled")])
def test_the_report_and_the_printout_stay_small(subjects, method):
    fit = fit_of(list(range(subjects)), method)
    report = fit.report()
    assert len(report) < 2_000_000 and "nan" not in report.split("<h2>Data")[1].split("<details>")[0]
    assert "Profile likelihood" in report and len(str(fit).splitlines()) < 15
    assert ("50 subjects like" in report) == (method == "pooled")
