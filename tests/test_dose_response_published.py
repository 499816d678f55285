"""Dose-response analyses of real data, against the values that other programs give."""

import numpy as np
import pandas as pd
import pytest

import jaxpkpd as pk

approx = pytest.approx
LIMITS = ["estimate", "lower", "upper"]


@pytest.fixture
def fit(shared):
    folder = shared / "reference" / "dose_response"
    return lambda name, *columns, **options: pk.fit_dose_response(folder / f"{name}.csv", *columns, **options)


def values(result, names, columns=("estimate", "se")):
    return result.to_frame().set_index("parameter").loc[names, list(columns)].to_numpy().ravel()


@pytest.mark.parametrize(
    ("link", "line", "deviance", "ld50"),
    [
        ("logit", (-60.71745, 5.18071, 34.27033, 2.91214), 11.2322, (1.77172, 0.00386, 1.76386, 1.77920)),
        ("probit", (-34.93526, 2.64792, 19.72793, 1.48724), 10.1198, (1.77085, 0.00380, 1.76311, 1.77819)),
        ("cloglog", (-39.57231, 3.24027, 22.04117, 1.79936), 3.4464, (1.77875, 0.00401, 1.77021, 1.78616)),
    ],
)
def test_blisss_beetles(fit, link, line, deviance, ld50):
    result = fit("bliss_beetles", "log10_dose", "died", "n", link=link, already_log=True, heterogeneity=False)
    assert values(result, ["intercept", "slope"]) == approx(line, abs=2e-5)
    assert values(result, ["log10(ED50)"], ("estimate", "se", "lower", "upper")) == approx(ld50, abs=6e-6)
    assert result.statistics()["deviance"][0] == approx(deviance, abs=6e-5)


@pytest.mark.parametrize(
    ("link", "line", "pearson", "doses"),
    [
        ("probit", (-2.88746, 0.35104, 4.21320, 0.48056), 1.7289, (4.8455, 4.3645, 5.3544, 9.7614, 8.3991, 12.1553)),
        ("logit", (-4.88691, 0.64293, 7.14618, 0.89275), 1.4218, (4.8289, 4.3410, 5.3501, 9.8021, 8.3398, 12.5590)),
    ],
)
def test_finneys_rotenone(fit, link, line, pearson, doses):
    result = fit("finney71", "dose", "affected", "total", link=link, ed=90)
    assert values(result, ["intercept", "slope"]) == approx(line, abs=1e-5)
    assert values(result, ["ED50", "ED90"], LIMITS) == approx(doses, abs=6e-5)
    assert result.statistics().loc[0, ["pearson", "df"]].tolist() == approx([pearson, 3], abs=6e-5)


@pytest.mark.parametrize(
    ("link", "doses", "errors"),
    [
        ("logit", [2.231265, 3.263587, 4.295910], [0.2499089, 0.2297539, 0.2746874]),
        ("probit", [2.191229, 3.257703, 4.324177], [0.2384478, 0.2240685, 0.2668745]),
    ],
)
def test_budworms_with_one_slope(fit, link, doses, errors):
    result = fit("budworm", "dose", "dead", "n", "sex", link=link, shared="slope", ed=[25, 75])
    females = result.to_frame().query('id == "F"').set_index("parameter").loc[["ED25", "ED50", "ED75"]]
    assert np.log2(females["estimate"]).tolist() == approx(doses, abs=2e-6)
    assert (females["se"] / females["estimate"] / np.log(2)).tolist() == approx(errors, abs=2e-6)
    assert link != "logit" or result.statistics()["deviance"].sum() == approx(6.75706, abs=1e-5)


def test_lampreys_with_heterogeneity(fit):
    result = fit("lamprey", "dose", "response", "total", "month", link="probit", where="nominal_dose > 0")
    published = [1.250, 1.184, 1.306, 2.659, 2.590, 2.737, 4.009, 3.651, 4.348, 2.120, 1.981, 2.233]
    assert values(result, ["ED50"], LIMITS) == approx(published, abs=1e-3)
    assert result.statistics()["pearson"].tolist() == approx([14.113, 22.537, 21.274, 7.163], abs=1e-3)
    assert result.warnings[0].startswith("June, August: heterogeneity")


def test_earthworms_with_a_plateau(fit):
    result = fit("earthworms", "dose", "number", "total", information="observed", heterogeneity=False)
    assert result.totals()["log_likelihood"] == approx(-36.15518, abs=1e-5)
    assert values(result, ["slope"]) / np.log(10) == approx([-1.50557, 0.33897], abs=1e-5)
    assert values(result, ["plateau", "ED50"]) == approx([0.60490, 0.08580, 0.29244, 0.08390], abs=1e-5)


def test_four_kinds_of_selenium(fit):
    result = fit("selenium", "conc", "dead", "total", "type", natural_response=False)
    assert result["ED50"] == approx([252.256, 378.459, 119.713, 88.805], abs=1e-3)
    assert result.compare_groups().tests["chi2"].tolist() == approx([48.6544, 123.5588], abs=1e-4)


def test_ryegrass(fit):
    result = fit("ryegrass", "conc", "rootl", ed=[10, 90], information="observed", interval="symmetric")
    published = [-2.98222, 0.46506, 0.48141, 0.21219, 7.79296, 0.18857, 3.05795, 0.18573]
    assert values(result, ["hill", "bottom", "top", "ED50"]) == approx(published, abs=2e-5)
    assert values(result, ["ED10", "ED90"], LIMITS) == approx(
        [1.46371, 1.07411, 1.8533, 6.38864, 4.6258, 8.15148], abs=3e-5
    )
    assert result.statistics().loc[0, ["sd", "log_likelihood"]].tolist() == approx([0.5196256, -16.15514], abs=1e-5)
    expected = values(fit("ryegrass", "conc", "rootl"), ["hill", "bottom", "top", "ED50"], ["se"])
    assert expected == approx([0.45843, 0.20951, 0.18973, 0.18583], abs=1e-5)


def test_lettuce_with_hormesis(fit):
    result = fit("lettuce", "conc", "weight", model="brain-cousens", parameters=4, information="observed")
    names = ["hill", "top", "midpoint", "hormesis", "ED50"]
    assert values(result, names, ["estimate"]) == approx([-1.282718, 0.967177, 0.845934, 1.624528, 35.052], rel=2e-5)
    assert values(result, names, ["se"]) == approx([0.049346, 0.077123, 0.436093, 0.979711, 15.427], rel=5e-3)


@pytest.mark.parametrize(
    ("name", "options", "top", "squares"),
    [
        ("rat42", {"dose_scale": "linear", "parameters": 3}, (72.462237576, 1.7340283401), 8.0565229338),
        ("rat43", {"dose_scale": "linear", "parameters": 5}, (699.6415127, 16.302297817), 8786.404908),
        ("boxbod", {"model": "weibull", "fixed": {"bottom": 0, "hill": 1}}, (213.80940889, 12.354515176), 1168.0088766),
    ],
)
def test_nists_certified_values(fit, name, options, top, squares):
    result = fit(f"nist_{name}", "x", "y", **{"fixed": {"bottom": 0}} | options)
    assert values(result, ["top"]) == approx(top, rel=1e-6) and result.statistics()["rss"][0] == approx(
        squares, rel=1e-9
    )


def test_a_real_screen_fits_as_closely_as_published(fit, shared):
    bounds = {"hill": (-10, 10), "bottom": (1e-4, None), "top": (1e-4, None), "EC50": (10**-4.93, 10**3.61)}
    result = fit("ctrp_viability", bounds=bounds)
    published = pd.read_csv(shared / "reference" / "dose_response" / "ctrp_curvecurator_fits.csv", index_col="curve")
    ratio = result.statistics().set_index("id")["rmse"] / published["rmse"]
    assert len(ratio) == 1211 and (ratio <= 1 + 1e-7).mean() > 0.99
    assert len(str(result).splitlines()) < 40 and len(result.report()) < 500_000
