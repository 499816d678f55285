"""Estimates, standard errors and statuses, against SciPy and closed forms."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from reference import ORAL, TIMES, TURNOVER, TYPICAL, differences, integrate, minimum, oral
from scipy import optimize, stats

import jaxpkpd as pk
from jaxpkpd.config.load import load

CURVE = "y = a * exp(-k * t)"
T = np.array([0.25, 0.5, 1, 2, 3, 4, 6, 8, 12, 16])


def fixed(value):
    return pk.Parameter(value, fixed=True)


def table_of(values, times=T):
    values = np.atleast_2d(values)
    return pk.read_data(
        {"ID": np.repeat(np.arange(len(values)), len(times)), "TIME": np.tile(times, len(values)), "DV": values.ravel()}
    )


def noisy_curves(seed, subjects=1, spread=0.0):
    rng = np.random.default_rng(seed)
    curves = 10 * np.exp(spread * rng.standard_normal((subjects, 1)) - 0.2 * T)
    return curves + np.hypot(0.05, 0.08 * curves) * rng.standard_normal(curves.shape)


ERRORS = {
    "additive": (lambda: pk.Normal(additive=1.0), 1, lambda f, s: stats.norm(f, s[0])),
    "proportional": (lambda: pk.Normal(proportional=0.3), 1, lambda f, s: stats.norm(f, s[0] * f)),
    "combined": (
        lambda: pk.Normal(additive=0.2, proportional=0.3),
        2,
        lambda f, s: stats.norm(f, np.hypot(s[0], s[1] * f)),
    ),
    "lognormal": (lambda: pk.LogNormal(0.3), 1, lambda f, s: stats.lognorm(s[0], scale=f)),
}


@pytest.mark.parametrize("optimiser", [pk.LevenbergMarquardt(), pk.LBFGS()], ids=["lm", "lbfgs"])
@pytest.mark.parametrize("error", ERRORS)
def test_each_error_model_reaches_scipys_maximum(error, optimiser):
    observation, count, distribution = ERRORS[error]
    y = noisy_curves(3)[0]
    best = minimum(
        lambda u: -distribution(np.exp(u[0] - np.exp(u[1]) * T), np.exp(u[2:])).logpdf(y).sum(), [2, -1, *[-2] * count]
    )
    fit = pk.fit(pk.from_equations(CURVE, a=3.0, k=0.5), table_of(y), observe={"y": observation()}, optimiser=optimiser)
    assert fit.status[0] == pk.Status.OK
    assert fit.log_likelihood[0] == pytest.approx(-best.fun, abs=1e-8)
    assert fit.ofv[0] == pytest.approx(2 * best.fun - len(T) * np.log(2 * np.pi))
    np.testing.assert_allclose(fit.to_frame()["estimate"], np.exp(best.x), rtol=1e-4)


def test_censored_values_reach_scipys_maximum():
    y = noisy_curves(3)[0]
    rows = {
        "TIME": T,
        "DV": np.clip(y, 1.5, 9),
        "CENS": (y < 1.5).astype(int) - (y > 9),
        "LIMIT": np.where(y < 1.5, 0, np.nan),
    }

    def loss(u):
        d = stats.norm(np.exp(u[0] - np.exp(u[1]) * T), np.exp(u[2]))
        return -np.select([y < 1.5, y > 9], [np.log(d.cdf(1.5) - d.cdf(0) + 1e-300), d.logsf(9)], d.logpdf(y)).sum()

    fit = pk.fit(pk.from_equations(CURVE, a=3.0, k=0.5), pk.read_data(rows), observe={"y": pk.Normal(additive=1.0)})
    assert fit.log_likelihood[0] == pytest.approx(-minimum(loss, [2, -1, 0]).fun, abs=1e-8)
    assert list(fit.predictions()["censored"]) == list(rows["CENS"])


def test_errors_use_n_minus_p_and_students_t_where_the_sd_was_estimated():
    y = noisy_curves(0)[0]
    model = pk.from_equations("y = a + b * t; crossing = -a / b", a=0.0, b=-1.0)
    line, frame = stats.linregress(T, y), pk.fit(model, table_of(y), observe={"y": pk.Normal(additive=1)}).to_frame()
    np.testing.assert_allclose(frame["estimate"][:2], [line.intercept, line.slope])
    np.testing.assert_allclose(frame["se"][:2], [line.intercept_stderr, line.stderr])
    np.testing.assert_allclose((frame["upper"] - frame["estimate"])[:2], stats.t.ppf(0.975, 8) * frame["se"][:2])
    assert frame["estimate"][2] == pytest.approx(np.std(y - line.intercept - line.slope * T))

    known = pk.fit(model, table_of(y), observe={"y": pk.Normal(additive=fixed(2.0))}).to_frame()
    covariance = 4 * np.linalg.inv(np.vander(T, 2, True).T @ np.vander(T, 2, True))
    delta = np.array([-1 / line.slope, line.intercept / line.slope**2])
    assert list(known["parameter"]) == ["a", "b", "crossing"]
    np.testing.assert_allclose(known["se"], np.sqrt([*np.diag(covariance), delta @ covariance @ delta]))
    np.testing.assert_allclose(known["upper"] - known["estimate"], stats.norm.ppf(0.975) * known["se"])


def test_observed_and_expected_information_of_an_ode_model():
    y = oral(T) + 0.4 * np.random.default_rng(0).standard_normal(len(T))
    data = pk.read_data({"TIME": T, "DV": y}, doses=[pk.Dose(100)])
    model, observe = pk.from_equations(ORAL, ka=2.0, CL=2.0, V=5.0), {"cp": pk.Normal(additive=fixed(0.4))}
    expected, observed = (
        pk.fit(model, data, observe=observe, information=kind, solver=pk.Solver("fused"))
        for kind in ("expected", "observed")
    )
    x = expected.entries[0]
    slopes = differences(lambda x: oral(T, *x), x) / 0.4
    hessian = differences(lambda x: differences(lambda x: np.sum((oral(T, *x) - y) ** 2) / 0.32, x, 1e-4), x, 1e-4)
    np.testing.assert_allclose(expected.covariance[0], np.linalg.inv(slopes.T @ slopes), rtol=1e-4)
    np.testing.assert_allclose(observed.covariance[0], np.linalg.inv(hessian), rtol=1e-4)


@pytest.mark.parametrize("optimiser", [pk.LevenbergMarquardt(), pk.LBFGS()], ids=["lm", "lbfgs"])
def test_shared_parameters_match_one_big_least_squares_fit(optimiser):
    y = noisy_curves(1, 5, 0.4)
    model = pk.from_equations(CURVE, a=3.0, k=pk.Parameter(0.6, shared=True))
    fit = pk.fit(
        model, table_of(y), observe={"y": pk.Normal(additive=pk.Parameter(1.0, shared=True))}, optimiser=optimiser
    )
    x, covariance = optimize.curve_fit(
        lambda _, k, *a: np.outer(a, np.exp(-k * T)).ravel(), None, y.ravel(), [0.2, *[10] * 5], ftol=1e-14
    )
    frame = fit.to_frame().drop(index=1)
    assert list(frame["id"]) == ["", "0", "1", "2", "3", "4"] and set(frame["status"]) == {"ok"}
    np.testing.assert_allclose(frame["estimate"], x, rtol=1e-6)
    np.testing.assert_allclose(frame["se"], np.sqrt(np.diag(covariance)), rtol=1e-5)


def test_a_pooled_fit_counts_a_prior_once():
    y = noisy_curves(1, 4)
    model = pk.from_equations(CURVE, a=pk.Parameter(3.0, prior=pk.NormalPrior(8, 0.2)), k=pk.Parameter(0.6, omega=0.01))
    fit = pk.fit(model, table_of(y), observe={"y": pk.Normal(additive=fixed(0.5))}, method="pooled")
    best = optimize.least_squares(
        lambda x: np.r_[(x[0] * np.exp(-x[1] * T) - y).ravel() / 0.5, (x[0] - 8) / 0.2], [9, 0.2], ftol=1e-14
    )
    np.testing.assert_allclose(fit.to_frame()["estimate"], best.x, rtol=1e-6)
    np.testing.assert_allclose(fit.covariance[0], np.linalg.inv(best.jac.T @ best.jac), rtol=1e-4)
    assert "omega was not used" in fit.warnings[0]
    np.testing.assert_allclose(
        pk.simulate(fit.model, pk.study([1]))["y"], [[best.x[0] * np.exp(-best.x[1])]], rtol=1e-6
    )


@pytest.mark.parametrize("optimiser", [pk.LevenbergMarquardt(), pk.LBFGS()], ids=["lm", "lbfgs"])
def test_a_closed_bound_is_reached_exactly_and_flagged(optimiser):
    def response(top, half):
        return 100 * (1 - top * T / (half + T))

    y = [response(1.1, 3.0) + np.sin(7 * T), response(0.7, 3.0) + np.sin(7 * T)]
    model = pk.from_equations(
        "y = 100 * (1 - Imax * t / (IC50 + t))", Imax=pk.Parameter(0.9, lower=0, upper=1), IC50=1.0
    )
    fit = pk.fit(model, table_of(y), observe={"y": pk.Normal(additive=fixed(1.0))}, optimiser=optimiser)
    assert fit["Imax"][0] == 1 and fit["Imax"][1] < 1
    assert list(fit.entry_status.ravel()) == [pk.Status.AT_UPPER_BOUND, 0, 0, 0]
    assert fit["IC50"][0] == pytest.approx(
        optimize.curve_fit(lambda _, half: response(1, half), None, y[0], [3], ftol=1e-14)[0][0]
    )
    assert fit.warnings[0].startswith("Imax, subject 0: at its upper bound")


def test_a_lag_can_leave_its_bound_at_zero():
    data = pk.read_data({"TIME": T, "DV": oral(T - 0.2)}, doses=[pk.Dose(100)])
    model = pk.from_equations(ORAL + "; alag(depot) = lag", ka=2.0, CL=2.0, V=5.0, lag=pk.Parameter(0.0, lower=0))
    fit = pk.fit(model, data, observe={"cp": pk.Normal(additive=fixed(0.1))})
    np.testing.assert_allclose(fit.entries[0], [1, 1, 10, 0.2], rtol=1e-6)


def test_failures_are_named_and_change_no_other_subject():
    y = noisy_curves(2, 5)
    model, observe = (
        pk.from_equations(CURVE, a=pk.per_subject([3, 3, 3, 3, 3.0]), k=0.5),
        {"y": pk.Normal(additive=1.0)},
    )
    sound = pk.fit(model, table_of(y), observe=observe)
    y[1], y[2, 2:], y[3] = 10 * np.exp(-0.2 * T), np.nan, np.nan
    broken = pk.fit(
        pk.from_equations(CURVE, a=pk.per_subject([3, 3, 3, 3, np.nan]), k=0.5), table_of(y), observe=observe
    )
    S = pk.Status
    assert list(broken.status) == [S.OK, S.SD_COLLAPSED, S.TOO_FEW_OBSERVATIONS, S.NO_OBSERVATIONS, S.BAD_PARAMETER]
    assert np.isnan(broken.entries[1:]).all() and np.isnan(broken.log_likelihood[1:]).all()
    assert broken.iterations[4] == 1
    np.testing.assert_array_equal(broken.entries[0], sound.entries[0])
    np.testing.assert_array_equal(broken.entry_se[0], sound.entry_se[0])


def test_a_joint_fit_fails_with_a_subject_and_names_it():
    model = pk.from_equations(CURVE, a=pk.per_subject([3, np.nan, 3]), k=pk.Parameter(0.5, shared=True))
    fit = pk.fit(model, table_of(noisy_curves(0, 3)), observe={"y": pk.Normal(additive=1.0)})
    assert np.isnan(fit["k"]).all()
    assert fit.warnings[0].startswith("subject 1: failed: a parameter")


def test_an_sd_collapses_on_a_predose_zero_and_proportional_error_refuses_it():
    data = pk.read_data({"TIME": [0, *T], "DV": [0, *oral(T) * (1 + 0.1 * np.sin(9 * T))]}, doses=[pk.Dose(100)])
    model = pk.from_equations(ORAL, ka=2.0, CL=2.0, V=5.0)
    assert (
        pk.fit(model, data, observe={"cp": pk.Normal(additive=0.1, proportional=0.1)}).status[0]
        == pk.Status.SD_COLLAPSED
    )
    assert pk.fit(model, data, observe={"cp": pk.Normal(proportional=0.1)}).status[0] == pk.Status.ZERO_LIKELIHOOD


def test_parameters_that_trade_off_get_no_standard_error():
    model = pk.from_equations("y = F / V * exp(-k * t) + 0 * idle", F=5.0, V=1.0, k=0.5, idle=1.0)
    y, observe = noisy_curves(0), {"y": pk.Normal(additive=fixed(0.3))}
    fit = pk.fit(model, table_of(y), observe=observe)
    assert list(fit.entry_status[0] == pk.Status.NOT_DETERMINED) == [True, True, False, True]
    plain = pk.fit(pk.from_equations(CURVE, a=5.0, k=0.5), table_of(y), observe=observe)
    np.testing.assert_allclose(fit.entry_se[0], [np.nan, np.nan, plain.se["k"][0], np.nan], rtol=1e-5)


def test_an_iteration_limit_is_not_passed_off_as_an_optimum():
    observe, optimiser = {"y": pk.Normal(additive=1.0)}, pk.LevenbergMarquardt(max_iterations=2)
    fit = pk.fit(
        pk.from_equations(CURVE, a=3.0, k=0.5), table_of(noisy_curves(0)), observe=observe, optimiser=optimiser
    )
    assert all(status.startswith("not converged") for status in fit.to_frame()["status"])


def test_a_fit_that_starts_stiff_moves_to_the_stiff_way():
    text = "d/dt(a) = -k * a^2; d/dt(y) = fast * (a - y)"
    data = pk.read_data({"TIME": T, "DV": 10 / (1 + 0.5 * T)}, doses=[pk.Dose(10)])
    fit = pk.fit(pk.from_equations(text, fast=fixed(1e7), k=0.2), data, observe={"y": pk.Normal(additive=fixed(0.1))})
    assert fit.way == "fused, then stiff for 1 subject"
    assert fit["k"][0] == pytest.approx(0.05, rel=1e-5)


def test_a_virtual_study_is_recovered_with_honest_intervals():
    """Enough subjects for the driver to regroup the slow ones."""
    model = pk.from_equations(TURNOVER, **{name: pk.Parameter(value, omega=0.3) for name, value in TYPICAL.items()})
    observe = {"cp": pk.LogNormal(fixed(0.1)), "R": pk.Normal(additive=fixed(3.0))}
    truth = pk.virtual_population(model, 600, seed=1)
    data = pk.simulate(truth, pk.study(TIMES, pk.Dose(100), subjects=600), observe=observe, seed=1).to_data()
    fit = pk.fit(model, data, observe=observe)
    assert fit.way == "fused" and not fit.status.any()
    lower, upper = fit.intervals()
    values = np.stack([getattr(truth, name) for name in TYPICAL], axis=1)
    np.testing.assert_allclose(np.mean((lower < values) & (values < upper), axis=0), 0.95, atol=0.03)
    np.testing.assert_array_equal(pk.fit(model, data, observe=observe, cores=1).entries, fit.entries)
    assert pk.objective(fit.model, data, observe=observe) == pytest.approx(fit.objective.sum(), rel=1e-5)


def test_each_real_warfarin_subject_is_fitted_as_well_as_by_scipy(shared):
    path = shared / "reference/population/warfarin.csv"
    config = load(Path(__file__).parents[1] / "configs/warfarin.toml", path)
    fit = pk.fit(config.model(), config.data(), observe=config.observe(), **config.fit_options())
    assert fit.way == "fused" and not fit.status.any()
    settings = config.settings["parameters"]
    is_logit, omega = np.array([name == "Imax" for name in settings]), np.array([p["omega"] for p in settings.values()])

    def own_scale(x):
        return np.log(x / np.where(is_logit, 1 - x, 1))

    centre = own_scale(np.array([p["value"] for p in settings.values()]))

    def residuals(u, rows):
        """Their squares sum to twice the objective, plus a constant."""
        ktr, ka, CL, V, Imax, IC50, kout, R0 = np.exp(u) / (1 + is_logit * np.exp(u))

        def rates(t, y):
            cp = y[2] / V
            return [
                -ktr * y[0],
                ktr * y[0] - ka * y[1],
                ka * y[1] - CL * cp,
                kout * (R0 * (1 - Imax * cp / (IC50 + cp)) - y[3]),
            ]

        samples = rows[rows["evid"] == 0]
        y = integrate(rates, [rows["amt"].sum(), 0, 0, R0], list(samples["time"]), method="LSODA", rtol=1e-9)
        f = np.where(samples["dvid"] == "cp", y[:, 2] / V, y[:, 3])
        sd = np.where(samples["dvid"] == "cp", np.hypot(0.533, 0.0986 * f), 3.79)
        return np.r_[(samples["dv"] - f) / sd, (u - centre) / omega, np.sqrt(2 * np.log(sd) + np.log(2 * np.pi))]

    for i, (_, rows) in enumerate(pd.read_csv(path).groupby("id", sort=False)):
        best = optimize.least_squares(residuals, centre, args=(rows,), x_scale=omega, diff_step=1e-5, ftol=1e-7)
        ours = np.sum(residuals(own_scale(fit.entries[i]), rows) ** 2) / 2
        assert ours <= best.cost + 1e-5
        assert fit.objective[i] == pytest.approx(ours, abs=1e-4)


def test_a_lag_of_zero_is_not_held_there_by_a_sample_at_the_dose():
    rows = {"TIME": [0, 0, *T], "AMT": [100] + [0] * 11, "DV": [None, 3.0, *oral(T - 0.1)]}
    model = pk.from_equations(ORAL + "; alag(depot) = lag", ka=1.0, CL=1.0, V=10.0, lag=0.0)
    fit = pk.fit(model, pk.read_data(rows), observe={"cp": pk.Normal(additive=fixed(0.1))}, starts=1)
    assert fit["lag"][0] == pytest.approx(0.1) and fit.space.low[0, 3] == 0


def test_a_parameter_that_runs_to_zero_leaves_the_others_their_errors():
    y = 5 - 0.2 * T
    fit = pk.fit(
        pk.from_equations("y = a + b * t", a=1.0, b=1.0), table_of(y), observe={"y": pk.Normal(additive=fixed(1.0))}
    )
    assert list(fit.entry_status[0]) == [pk.Status.OK, pk.Status.RUNS_TO_ZERO]
    np.testing.assert_allclose([fit["a"][0], fit.se["a"][0]], [y.mean(), 1 / np.sqrt(len(T))], rtol=1e-6)


def test_a_fit_with_nothing_to_estimate_gives_the_likelihood():
    y, model = noisy_curves(0)[0], pk.from_equations(CURVE, a=fixed(10.0), k=fixed(0.2))
    fit = pk.fit(model, table_of(y), observe={"y": pk.Normal(additive=fixed(0.5))})
    assert fit.totals()["log_likelihood"] == pytest.approx(stats.norm.logpdf(y, 10 * np.exp(-0.2 * T), 0.5).sum())
    assert fit.to_frame().empty and "Goodness of fit" in fit.report() and "1 of 1" in str(fit)


def test_a_log_normal_value_far_below_the_absolute_tolerance_is_resolved():
    times = np.array([1.0, 5, 20, 60])
    data = pk.read_data({"TIME": times, "DV": 100 * np.exp(-times)})
    model = pk.from_equations("d/dt(y) = -k * y; y(0) = 100", k=0.8)
    error = {"y": pk.LogNormal(pk.Parameter(0.1, fixed=True))}
    assert pk.fit(model, data, observe=error, starts=1, solver=pk.Solver("fused"))["k"] == pytest.approx(1, abs=1e-5)
