"""Dose-response estimates, against worked values, statsmodels and SciPy."""

import pickle

import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
from scipy import integrate, optimize, special, stats

import jaxpkpd as pk

approx = pytest.approx
DOSES = np.array([1.0, 2, 4, 8, 16])
X = np.array([0, 0.01, 0.03, 0.1, 0.3, 1, 3, 10])
LINKS = {"logit": sm.families.links.Logit, "probit": sm.families.links.Probit, "cloglog": sm.families.links.CLogLog}


def fit(dose, y, n=None, group=None, **options):
    table = {"dose": dose, "y": y} | {name: it for name, it in (("n", n), ("g", group)) if it is not None}
    return pk.fit_dose_response(
        table, "dose", "y", None if n is None else "n", None if group is None else "g", **options
    )


def row(result, name, id=None):
    table = result.to_frame()
    return table[(table["parameter"] == name) & ((table["id"] == id) | (id is None))].iloc[0]


def log_logistic(dose, bottom, top, ed50, hill):
    with np.errstate(divide="ignore"):
        return bottom + (top - bottom) * special.expit(hill * np.log(dose / ed50))


def noisy_curve(seed=0, ed50=0.3, hill=-1.3, sd=3.0):
    dose = X.repeat(2)
    return dose, np.random.default_rng(seed).normal(log_logistic(dose, 10, 100, ed50, hill), sd)


def random_assays(seed, count):
    """Each with its own doses and totals."""
    rng = np.random.default_rng(seed)
    sizes = rng.integers(4, 10, count)
    group, dose, n = (
        np.arange(count).repeat(sizes),
        np.exp(rng.uniform(-2, 2, sizes.sum())),
        rng.integers(15, 60, sizes.sum()),
    )
    slope = (rng.uniform(0.6, 1.2, count) * rng.choice([-1, 1], count)).repeat(sizes)
    return pd.DataFrame(
        {"dose": dose, "y": rng.binomial(n, special.expit(slope * np.log(dose))), "n": n, "group": group}
    )


@pytest.mark.parametrize(
    ("estimator", "expected"),
    [("ml", (-1.991640, 1.042944)), ("berkson", (-1.953987, 1.020757)), ("pearson", (-1.956808, 1.023483))],
)
def test_three_estimators_on_a_worked_assay(estimator, expected):
    result = fit([1, 2, 3, 4, 5], [12, 31, 35, 44, 49], 50, dose_scale="linear", estimator=estimator)
    assert (result["intercept"][0], result["slope"][0]) == approx(expected, abs=1e-6)


def test_the_likelihood_has_its_binomial_coefficients():
    result = fit([1, 2, 3, 4, 5], [2, 5, 8, 12, 15], 20, dose_scale="linear", fixed={"LD50": 3, "slope": 1})
    assert result.totals()["log_likelihood"] == approx(-10.438202688532, abs=1e-11)


def test_two_doses_have_an_estimate_but_no_test_of_fit():
    result = fit([1, 10], [2, 8], 10)
    assert (result["slope"][0], result["ED50"][0]) == approx((2.772589, 3.162278), abs=1e-6)
    assert result["tolerance_sd"][0] == approx(np.pi / np.sqrt(3) / 2.772589)
    assert result.statistics()["p_pearson"].isna().all() and row(result, "ED50")["status"] == "ok"


@pytest.mark.parametrize("link", LINKS)
def test_random_assays_agree_with_statsmodels(link):
    table = random_assays(1, 30)
    result = fit(**table, link=link, heterogeneity=False)
    found, statistics = result.to_frame().set_index(["id", "parameter"]), result.statistics()
    for k, own in table.groupby("group"):
        counts, design = np.c_[own["y"], own["n"] - own["y"]], sm.add_constant(np.log10(own["dose"].to_numpy()))
        peer = sm.GLM(counts, design, sm.families.Binomial(LINKS[link]())).fit(tol=1e-14)
        ours = found.loc[str(k)].loc[["intercept", "slope"]]
        assert ours["estimate"].tolist() == approx(peer.params, abs=1e-5)
        assert ours["se"].tolist() == approx(peer.bse, rel=1e-5)
        figures = statistics.loc[k, ["log_likelihood", "deviance", "pearson"]].tolist()
        assert figures == approx([peer.llf, peer.deviance, peer.pearson_chi2], rel=1e-5)


def test_proportions_are_fitted_by_quasi_likelihood():
    p = np.array([0.07, 0.22, 0.61, 0.78, 0.97])
    peer = sm.GLM(p, sm.add_constant(np.log10(DOSES)), sm.families.Binomial()).fit(scale="X2", use_t=True, tol=1e-14)
    slope = row(fit(DOSES, p, link="logit"), "slope")
    assert slope[["estimate", "se", "lower", "upper"]].tolist() == approx(
        [peer.params[1], peer.bse[1], *peer.conf_int()[1]], rel=1e-5
    )


def test_berksons_rule_for_groups_at_0_and_100_percent():
    x, n, p = np.log10(DOSES), 10, np.array([0, 0.2, 0.5, 0.9, 1])

    def regress(x, p):
        return sm.WLS(special.logit(p), sm.add_constant(x), n * p * (1 - p)).fit()

    first = special.expit(regress(x[1:4], p[1:4]).predict(sm.add_constant(x)))
    second, slope = (
        regress(x, np.where(p % 1 == 0, (p + first) / 2, p)),
        row(fit(DOSES, p * n, n, estimator="berkson"), "slope"),
    )
    assert (slope["estimate"], slope["se"]) == approx((second.params[1], second.normalized_cov_params[1, 1] ** 0.5))


def test_unweighted_regression_is_ordinary_least_squares():
    y = np.array([1, 3, 4, 8, 9])
    peer = sm.OLS(special.logit(y / 10), sm.add_constant(np.log10(DOSES))).fit()
    slope = row(fit(DOSES, y, 10, estimator="unweighted"), "slope")
    assert (slope["estimate"], slope["se"]) == approx((peer.params[1], peer.bse[1]))


def test_firths_estimate_is_finite_under_separation():
    design, y = sm.add_constant(np.log10(DOSES)), np.array([0, 0, 0, 10, 10])

    def loss(beta):
        p = special.expit(design @ beta)
        return -stats.binom.logpmf(y, 10, p).sum() - np.linalg.slogdet(design.T * p * (1 - p) @ design)[1] / 2

    result, peer = (
        fit(DOSES, y, 10, estimator="firth"),
        optimize.minimize(loss, [-5, 7], method="Nelder-Mead", tol=1e-12),
    )
    assert [result["intercept"][0], result["slope"][0]] == approx(peer.x, rel=1e-5)
    assert "between 4 and 8" in row(result, "ED50")["status"]


def test_controls_set_the_natural_response_or_the_plateau():
    dose, y = np.r_[0, DOSES], np.array([4, 6, 9, 21, 33, 39])

    def loss(theta):
        return -stats.binom.logpmf(y, 40, log_logistic(dose, theta[0], 1, *theta[1:])).sum()

    natural, ed50, hill = optimize.minimize(loss, [0.1, 4, 2], method="Nelder-Mead", tol=1e-12).x
    dead, alive = fit(dose, y, 40), fit(dose, 40 - y, 40)
    assert [dead[name][0] for name in ("natural_response", "ED50", "slope")] == approx(
        [natural, ed50, hill * np.log(10)], rel=1e-5
    )
    assert [alive[name][0] for name in ("plateau", "ED50")] == approx([1 - natural, ed50], rel=1e-5)
    assert "natural response" in str(dead) and "plateau" in alive.notes[0]
    without = fit(dose, y, 40, natural_response=False)
    assert without["ED50"] == approx(fit(DOSES, y[1:], 40)["ED50"]) and "controls are left out" in without.warnings[0]


def test_a_natural_response_is_not_taken_for_the_foot_of_a_shallow_curve():
    doses = np.r_[0, 2.0 ** np.arange(6)]

    def loss(x, dead):
        share = np.r_[0, special.expit(x[2] * (np.log(doses[1:]) - x[1]))]
        return -stats.binom.logpmf(dead, 11, x[0] + (1 - x[0]) * share).sum()

    for dead in (np.array([0, 3, 2, 1, 3, 8, 9]), np.array([0, 3, 2, 0, 1, 4, 7])):
        best = optimize.differential_evolution(loss, [(0, 0.9), (-2, 6), (0.1, 30)], (dead,), seed=0, tol=1e-6).x
        assert fit(doses, dead, [11] * 7, natural_response=True)["ED50"] == approx(np.exp(best[1]), rel=1e-3)
        assert fit(doses, 11 - dead, [11] * 7, plateau=True)["ED50"] == approx(np.exp(best[1]), rel=1e-3)


def test_limits_meet_their_definitions():
    y, design = np.array([1, 3, 4, 8, 9]), sm.add_constant(np.log10(DOSES))
    peer, family = sm.GLM(np.c_[y, 10 - y], design, sm.families.Binomial()).fit(tol=1e-14), sm.families.Binomial()
    limits = np.log10(
        fit(DOSES, y, 10, ed=90).intervals().set_index(["parameter", "interval"]).loc["ED90"][["lower", "upper"]]
    )
    for x in limits.loc["fieller"]:
        assert abs(peer.t_test(([1, x], np.log(9))).tvalue.item()) == approx(1.959964, rel=1e-5)
    for x in limits.loc["profile"]:
        pinned = sm.GLM(np.c_[y, 10 - y], design[:, 1] - x, family, offset=np.full(5, np.log(9))).fit(tol=1e-14)
        assert pinned.deviance - peer.deviance == approx(3.841459, rel=1e-4)


def test_parallelism_and_potency():
    y, second = np.array([2, 6, 11, 17, 19, 1, 2, 6, 10, 16]), np.repeat([0, 1], 5)
    x, result = np.log10(np.tile(DOSES, 2)), fit(np.tile(DOSES, 2), y, 20, np.array(["a", "b"])[second])
    designs = np.c_[np.ones(10), x, second], np.c_[np.ones(10), x, second, x * second]
    parallel, apart = (sm.GLM(np.c_[y, 20 - y], it, sm.families.Binomial()).fit(tol=1e-14) for it in designs)
    found = result.compare_groups()
    assert found.tests["chi2"][0] == approx(parallel.deviance - apart.deviance, rel=1e-6)
    assert found.potency["potency"][0] == approx(10 ** (parallel.params[2] / parallel.params[1]), rel=1e-6)
    for limit in np.log10(found.potency.loc[0, ["lower", "upper"]].tolist()):
        assert abs(parallel.t_test([0, -limit, 1]).tvalue.item()) == approx(1.959964, rel=1e-5)
    assert result.compare_links()["link"].tolist() == ["logit", "probit"] * 2


@pytest.mark.parametrize(
    ("dose", "y", "words", "limits"),
    [
        ([1, 2, 4, 8], [0, 0, 10, 10], "separation", (2, 4)),
        ([1, 2, 4, 8], [10, 10, 3, 0], "separation", (2, 8)),
        ([1, 2, 4, 8], [0, 0, 0, 6], "above 4", (4, np.inf)),
        ([0, 1, 2, 4, 8], [1, 1, 1, 10, 10], "separation", (2, 4)),
        ([0, 1, 2, 4, 8], [0, 9, 10, 9, 10], "below 1", (0, 1)),
        ([0, 1, 2, 4, 8], [0, 10, 8, 6, 4], "not monotone", (np.nan, np.nan)),
        ([0, 1, 2, 4, 8], [10, 0, 2, 4, 6], "not monotone", (np.nan, np.nan)),
        ([1, 2, 4, 8], [3, 3, 3, 3], "flat", (np.nan, np.nan)),
        ([1, 2, 4, 8], [0, 0, 0, 0], "flat", (np.nan, np.nan)),
        ([0, 1, 2, 4, 8], [1, 0, 0, 0, 0], "flat", (np.nan, np.nan)),
    ],
)
def test_a_degenerate_assay_has_no_ld50(dose, y, words, limits):
    found = row(result := fit(dose, y, 10), "ED50")
    assert np.isnan(found["estimate"]) and words in found["status"] and words in " ".join(result.warnings)
    assert (found["lower"], found["upper"]) == approx(limits, nan_ok=True) and result.status[0] != 0


@pytest.mark.parametrize(
    ("y", "words", "limits"),
    [
        ([7] * 8, "flat", (np.nan, np.nan)),
        ([100, 103, 98, 101, 99, 102, 97, 101], "flat", (np.nan, np.nan)),
        ([100, 101, 99, 100, 0, 1, -1, 0], "a step", (0.1, 0.3)),
        ([100, 101, 99, 100, 100, 101, 99, 20], "above 3", (3, np.inf)),
        (100 - X**1.5, "outside the tested range", (10, np.inf)),
    ],
)
def test_a_degenerate_curve_says_so(y, words, limits):
    found = row(fit(X, y), "ED50")
    assert words in found["status"] and (found["lower"], found["upper"]) == approx(limits, nan_ok=True)
    assert np.isnan(found["se"]) and np.isnan(found["estimate"]) == (words != "a step")


def test_an_ec50_beyond_the_doses_is_marked():
    found = row(fit(X, log_logistic(X, 0, 100, 30, -1)), "ED50")
    assert found["estimate"] == approx(30) and found["status"] == "outside the tested range: above the highest dose"


def test_a_curve_and_what_follows_from_it_agree_with_scipy():
    dose, y = noisy_curve()
    theta, covariance = optimize.curve_fit(log_logistic, dose, y, [10, 100, 0.3, -1], xtol=1e-14, ftol=1e-14)
    result = fit(dose, y, ed=90)
    found = result.to_frame().set_index("parameter").loc[["bottom", "top", "ED50", "hill"]]
    assert found["estimate"].tolist() == approx(theta, rel=1e-5)
    assert found["se"].tolist() == approx(np.diag(covariance) ** 0.5, rel=1e-4)
    levels = result.predict([result["ED90"][0], result["absolute_ED50"][0]])[0]
    assert levels == approx([theta[1] - 0.9 * (theta[1] - theta[0]), theta[1] / 2], rel=1e-5)
    area = integrate.quad(lambda x: log_logistic(np.exp(x), *theta), np.log(0.01), np.log(10))[0]
    assert result["AUC"][0] == approx(area / np.log(1000), rel=1e-6)
    squares = np.sum((y - log_logistic(dose, *theta)) ** 2)
    assert result.statistics()["p_flat"][0] == approx(
        stats.f.sf((16 * y.var() / squares - 1) * 12 / 3, 3, 12), rel=1e-5
    )
    for limit in result.intervals().set_index(["parameter", "interval"]).loc["ED50", "profile"][["lower", "upper"]]:
        pinned = fit(dose, y, fixed={"EC50": limit}).statistics()["rss"][0]
        assert (pinned / squares - 1) * 12 == approx(stats.t.ppf(0.975, 12) ** 2, rel=1e-4)


def test_sandwich_errors():
    dose, y = noisy_curve()
    result, names = fit(dose, y, information="sandwich"), ["bottom", "top", "ED50", "hill"]
    theta = np.array([result[name][0] for name in names])
    jacobian = optimize.approx_fprime(theta, lambda it: log_logistic(dose, *it), 1e-7)
    peer = sm.OLS(y - log_logistic(dose, *theta), jacobian).fit(cov_type="HC1")
    assert [row(result, name)["se"] for name in names] == approx(peer.bse, rel=1e-4)


@pytest.mark.parametrize(
    ("options", "share"),
    [
        ({"parameters": 3}, lambda x: 1 / (1 + (x / 0.3) ** 1.2)),
        ({"parameters": 5}, lambda x: (1 + (2 ** (1 / 0.4) - 1) * (x / 0.3) ** 1.2) ** -0.4),
        ({"model": "log-normal"}, lambda x: special.ndtr(-1.2 * np.log(x / 0.3))),
        ({"model": "weibull"}, lambda x: 2 ** -((x / 0.3) ** 1.2)),
    ],
)
def test_each_model_recovers_its_own_curve(options, share):
    with np.errstate(divide="ignore"):
        result = fit(X, 80 * share(X), **options)
    assert [result[name][0] for name in ("bottom", "top", "hill", "ED50")] == approx([0, 80, -1.2, 0.3], abs=1e-6)
    area = integrate.quad(lambda x: 80 * share(np.exp(x)), np.log(0.01), np.log(10))[0]
    assert result["AUC"][0] == approx(area / np.log(1000), rel=1e-6)


def test_robust_errors_pass_over_an_outlier():
    dose, y = noisy_curve()
    clean = fit(dose, y)["ED50"][0]
    y[9] += 150
    result = fit(dose, y, robust=True)
    assert result["ED50"][0] == approx(clean, rel=0.1) and fit(dose, y)["ED50"][0] != approx(clean, rel=0.3)
    residual, (statistics,) = result.predictions()["residual"], result.statistics().itertuples()
    assert statistics.log_likelihood == approx(stats.t.logpdf(residual, 4, scale=statistics.sd).sum())


def test_a_bound_is_not_evaded_by_swapping_the_plateaus():
    result = fit(X, [100, 101, 99, 100, 97, 90, 70, 5], bounds={"bottom": (0, None)})
    assert (
        result["bottom"][0] == 0 and result["top"][0] > 90 and row(result, "bottom")["status"] == "at its lower bound"
    )


def test_shared_parameters_agree_with_one_large_fit():
    (dose, first), (_, second) = noisy_curve(1), noisy_curve(2, ed50=1.0)
    y, group = np.r_[first, second], np.repeat([0, 1], 16)

    def both(dose, bottom, top, hill, *ed50):
        return log_logistic(dose, bottom, top, np.array(ed50)[group], hill)

    theta, covariance = optimize.curve_fit(both, np.tile(dose, 2), y, [10, 100, -1, 0.3, 1], xtol=1e-14, ftol=1e-14)
    table = fit(np.tile(dose, 2), y, group=group, shared=["bottom", "top", "hill"]).to_frame()
    found = table[table["parameter"].isin(["bottom", "top", "hill", "ED50"])]
    assert found["id"].tolist() == ["", "", "", "0", "1"] and found["estimate"].tolist() == approx(theta, rel=1e-5)
    assert found["se"].tolist() == approx(np.diag(covariance) ** 0.5, rel=1e-4)
    assert fit(np.tile(dose, 2), y, group=group).compare_groups().potency["potency"][0] == approx(
        theta[3] / theta[4], rel=1e-5
    )


@pytest.mark.parametrize("quantal", [True, False])
def test_results_do_not_depend_on_units_or_order(quantal):
    rng, table, scale = np.random.default_rng(3), random_assays(2, 40), 1.0 if quantal else 1e6
    if not quantal:
        curves = [
            noisy_curve(k, 10 ** rng.uniform(-1.3, 0.2), rng.choice([-1, 1]) * rng.uniform(0.8, 1.5)) for k in range(40)
        ]
        table = pd.DataFrame(dict(zip(("dose", "y"), np.hstack(curves))) | {"group": np.arange(40).repeat(16)})
    other = table.assign(dose=table["dose"] * 1e-9, y=table["y"] * scale).sample(frac=1, random_state=0)
    one, two = (fit(**it).to_frame().set_index(["parameter", "id"]).sort_index() for it in (table, other))
    assert one["status"].tolist() == two["status"].tolist() and (one["status"] == "ok").mean() > 0.7
    for name, factor in (
        {"ED50": 1e-9, "slope": 1}.items() if quantal else {"ED50": 1e-9, "hill": 1, "top": scale}.items()
    ):
        np.testing.assert_allclose(two.loc[name].iloc[:, :4] / factor, one.loc[name].iloc[:, :4], rtol=1e-6)


def test_a_screen_with_bad_curves_leaves_the_others_alone():
    dose, y = noisy_curve()
    groups = [*["good"] * 16, *["short"] * 2, *["empty"] * 5]
    result = fit(np.r_[dose, 1, 2, DOSES], np.r_[y, 5, 6, [np.nan] * 5], group=groups)
    assert result["ED50"] == approx([fit(dose, y)["ED50"][0], np.nan, np.nan], nan_ok=True)
    assert result.statistics()["status"].str[:6].tolist() == ["ok", "failed", "failed"]
    assert len(result.predictions()) == 18 and "short" in pickle.loads(pickle.dumps(result)).report()


def test_the_comparison_of_estimators_matches_large_sample_theory():
    found = pk.compare_estimators(DOSES, ed50=4, slope=4, sizes=[5, 400], noise=[0, 0.5], replicates=1500)
    table, x = found.to_frame().set_index(["parameter", "size", "noise", "estimator"]).sort_index(), np.log10(DOSES / 4)
    weight = 400 * special.expit(4 * x) * special.expit(-4 * x)
    large, small = table.loc["slope", 400, 0], table.loc["slope", 5, 0]
    assert large["mse"].drop("unweighted").tolist() == approx([1 / (weight @ x**2)] * 4, rel=0.1)
    assert large["coverage"].drop("unweighted").between(0.93, 0.98).all()
    assert (
        small["bias"]["ml"] > 3 * abs(small["bias"]["firth"]) and small["estimable"]["ml"] < small["estimable"]["firth"]
    )
    assert table.loc["slope", 400, 0.5, "ml"]["mse"] > 10 * large["mse"]["ml"] and len(found.plot().axes) == 16


def test_the_posterior_of_a_separated_assay_matches_quadrature():
    y, priors = np.array([0, 0, 4, 10, 10]), {"LD50": pk.LogNormalPrior(3, 1), "slope": pk.LogNormalPrior(5, 0.7)}
    draws = fit(DOSES, y, 10).sample(priors, ess=2000).draws
    middle, steepness = np.meshgrid(np.linspace(0, 3, 300), np.linspace(0, 6, 300))
    p = special.expit(np.exp(steepness)[..., None] * (np.log(DOSES) - middle[..., None]) / np.log(10))
    weight = (
        stats.binom.pmf(y, 10, p).prod(axis=2)
        * stats.norm.pdf(middle, np.log(3))
        * stats.norm.pdf(steepness, np.log(5), 0.7)
    )
    for name, grid in (("ED50", middle), ("slope", steepness)):
        mean = np.average(grid, weights=weight)
        sd = np.sqrt(np.average((grid - mean) ** 2, weights=weight))
        assert (np.log(draws[name]).mean(), np.log(draws[name]).std()) == approx((mean, sd), abs=0.1 * sd)


def test_the_posterior_is_as_wide_as_the_fit_under_heterogeneity():
    result = fit(DOSES, [60, 300, 440, 800, 900], 1000)
    assert result.statistics()["heterogeneity"][0] > 10
    draws = result.sample(ess=2000).draws
    assert np.log10(draws["ED50"]).std() == approx(row(result, "log10(ED50)")["se"], rel=0.1)


def test_the_table_has_a_row_for_each_curve_and_marks_any_effective_dose():
    result = fit(np.tile(DOSES, 2), [1, 6, 11, 17, 20, 1, 2, 6, 9, 14], 20, list("aaaaabbbbb"), ed=90)
    table, ed90 = result.table(), row(result, "ED90", "b")
    assert table.loc[1, ["ED90", "ED90_lower", "ED90_upper"]].tolist() == ed90[["estimate", "lower", "upper"]].tolist()
    assert table["status"].tolist() == ["ok", f"ED90: {ed90['status']}"] and "above the highest" in ed90["status"]
    assert table[["exposed", "df"]].to_csv(index=False, header=False).split() == ["100,3"] * 2
    assert row(result, "tolerance_mean")["lower"] == row(result, "log10(ED50)")["lower"]


def test_a_shared_plateau_is_found_among_inactive_curves():
    curves = [noisy_curve(k, ed50) for k, ed50 in enumerate([0.05, 0.2, 0.5, 1e6, 1e6, 1e6, 1e6])]
    result = fit(*np.hstack(curves), group=np.arange(7).repeat(16), shared=["bottom", "top", "hill"])
    assert result["ED50"] == approx([0.05, 0.2, 0.5, *[np.nan] * 4], rel=0.15, nan_ok=True)
    assert row(result, "bottom")["status"] == "ok" and result["bottom"][0] == approx(10, abs=3)
