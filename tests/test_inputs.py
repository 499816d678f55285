"""Unknown inputs against closed forms, SciPy, known truths and a real study."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from scipy import integrate, interpolate, optimize, signal, stats

import jaxpkpd as pk
from jaxpkpd.cli import delivery, main
from jaxpkpd.config.load import load

CONFIGS = Path(__file__).parents[1] / "configs"
TIMES, K, SD, WEIGHT = np.r_[np.arange(1, 9) / 2, 5, 6, 7, 8], 0.7, 0.05, 2.0
VALUES = np.array([0.34, 0.87, 1.37, 1.24, 1.16, 0.79, 0.64, 0.38, 0.29, 0.07, 0.11, 0.01])
KNOTS = np.r_[[0] * 4, TIMES, [8] * 3]
SPLINES = interpolate.BSpline(KNOTS, np.eye(len(KNOTS) - 4), 3)
TIGHT = pk.Solver(rtol=1e-8, atol=1e-10)


def fixed(value):
    return pk.Parameter(value, fixed=True)


def linear(values=VALUES, uncertainty="quadratic", options=None, **settings):
    settings = {"scale": "linear", "prior": "second-derivative", "weight": WEIGHT, "start": 1.0} | settings
    return pk.estimate_input(
        pk.from_equations("d/dt(y) = u - k * y", k=fixed(K)),
        pk.read_data({"TIME": TIMES, "DV": values}),
        observe={"y": pk.Normal(additive=fixed(SD))},
        inputs={"u": pk.Input(**settings)},
        uncertainty=uncertainty,
        **{"solver": TIGHT} | (options or {}),
    )


def integral(function, end):
    return integrate.quad_vec(function, 0, end, points=TIMES[end > TIMES], epsabs=1e-13)[0]


RESPONSE = np.array([integral(lambda s, t=t: SPLINES(s) * np.exp(-K * (t - s)), t) for t in TIMES])
ROUGHNESS = integral(lambda s: np.outer(SPLINES(s, 2), SPLINES(s, 2)), 8)
AREA = integral(SPLINES, 8)


def gaussian(weight):
    """The posterior's mean and covariance in the B-spline basis, and the log evidence up to a constant."""
    precision = RESPONSE.T @ RESPONSE / SD**2 + weight * ROUGHNESS
    mean = np.linalg.solve(precision, RESPONSE.T @ VALUES / SD**2)
    misfit = np.sum((RESPONSE @ mean - VALUES) ** 2) / SD**2 + weight * mean @ ROUGHNESS @ mean
    return (
        mean,
        np.linalg.inv(precision),
        ((len(mean) - 2) * np.log(weight) - misfit - np.linalg.slogdet(precision)[1]) / 2,
    )


def test_a_linear_model_has_the_closed_form_map_bands_and_evidence():
    found, (mean, covariance, _), at = linear(), gaussian(WEIGHT), np.linspace(0, 8, 17)
    curve, band = found.inputs(at), found.bands(TIMES)
    for table, centre, rows in ((curve, "estimate", SPLINES(at)), (band, "predicted", RESPONSE)):
        half = stats.norm.ppf(0.975) * np.sqrt(np.diag(rows @ covariance @ rows.T))
        expected = (rows @ mean)[:, None] + np.outer(half, [0, -1, 1])
        np.testing.assert_allclose(table[[centre, "lower", "upper"]], expected, atol=1e-5)
    total = found.to_frame().set_index("parameter").loc["total(u)"]
    assert (total["estimate"], total["se"]) == pytest.approx((AREA @ mean, np.sqrt(AREA @ covariance @ AREA)), rel=1e-5)

    # The constant and the slope, orthonormal over the span, have an SD of 10,000 times the start.
    lines = np.column_stack(
        [np.ones(len(mean)), np.sqrt(12) * (np.convolve(KNOTS[1:-1], [1, 1, 1], "valid") / 24 - 0.5)]
    )
    gram = integral(lambda s: np.outer(SPLINES(s), SPLINES(s)), 8) / 8
    prior = np.linalg.inv(WEIGHT * ROUGHNESS + gram @ lines @ lines.T @ gram) - lines @ lines.T
    rest, wide = RESPONSE @ prior @ RESPONSE.T + SD**2 * np.eye(len(TIMES)), RESPONSE @ lines
    information = wide.T @ np.linalg.solve(rest, wide)
    left = VALUES - wide @ np.linalg.solve(information, wide.T @ np.linalg.solve(rest, VALUES))
    evidence = stats.multivariate_normal(cov=rest).logpdf(left) - np.linalg.slogdet(1e8 * information)[1] / 2
    assert found.log_evidence[0] == pytest.approx(evidence, abs=1e-5)


def criterion(rule, weight):
    mean, covariance, evidence = gaussian(weight)
    z, leverage = (VALUES - RESPONSE @ mean) / SD, np.diag(RESPONSE @ covariance @ RESPONSE.T) / SD**2
    return {
        "marginal": -evidence,
        "discrepancy": (z @ z - len(z)) ** 2,
        "cross-validation": np.sum((z / (1 - leverage)) ** 2),
        "generalised-cross-validation": z @ z / (len(z) - leverage.sum()) ** 2,
    }[rule]


@pytest.mark.parametrize("rule", ["marginal", "discrepancy", "cross-validation", "generalised-cross-validation"])
def test_each_rule_finds_the_weight_that_its_closed_form_does(rule):
    weights = np.geomspace(1e-2, 1e2, 2001)
    expected = weights[np.argmin([criterion(rule, it) for it in weights])]
    assert 0.02 < expected < 50 and linear(weight=rule)["weight(u)"][0] == pytest.approx(expected, rel=0.1)


def test_the_l_curve_turns_where_its_curvature_is_greatest():
    weights = np.geomspace(1e-2, 1e2, 500)
    means = np.array([gaussian(it)[0] for it in weights])
    x, y = np.log(np.sum((means @ RESPONSE.T - VALUES) ** 2, axis=1)), np.log(np.sum(means @ ROUGHNESS * means, axis=1))
    dx, dy = np.gradient(x), np.gradient(y)
    corner = weights[np.argmax((dx * np.gradient(dy) - dy * np.gradient(dx)) / np.hypot(dx, dy) ** 3)]
    assert abs(np.log10(linear(weight="l-curve")["weight(u)"][0] / corner)) < 0.5


@pytest.mark.parametrize("sampler", ["hmc", pytest.param("smmala", marks=pytest.mark.optimised)])
def test_a_sampled_weight_matches_quadrature(sampler):
    found = linear(uncertainty="mcmc", options={"sampler": sampler, "ess": 2000}, weight="sampled")
    weights = np.geomspace(1e-5, 1e4, 900)
    means, covariances, evidence = map(np.array, zip(*map(gaussian, weights)))
    unitless = weights / 8**3
    chance = np.exp(evidence - evidence.max()) * stats.gamma.pdf(unitless, 0.001, scale=1000) * unitless
    chance, sds = chance / chance.sum(), np.sqrt(covariances @ AREA @ AREA)
    laws = {
        "weight(u)": lambda x: np.interp(x, weights, np.cumsum(chance) - chance / 2),
        "total(u)": lambda x: stats.norm.cdf(x[:, None], means @ AREA, sds) @ chance,
    }
    assert (
        not found.status.any()
        and max(stats.kstest(found.draws[it][0], law).statistic for it, law in laws.items()) < 0.04
    )
    np.testing.assert_allclose(found.inputs(TIMES)["estimate"], SPLINES(TIMES) @ (chance @ means), atol=0.025)


def test_the_bootstrap_has_the_estimators_own_spread():
    found, (_, covariance, _) = linear(uncertainty="bootstrap"), gaussian(WEIGHT)
    spread = np.linalg.norm(AREA @ covariance @ RESPONSE.T) / SD
    assert found.draws["total(u)"].std() == pytest.approx(spread, rel=0.12) and "bootstrap" in repr(found)


@pytest.mark.optimised
def test_a_bounded_input_has_the_truncated_normal_posterior():
    """A cubic is bounded by its Bernstein values: its ends, and a third of the way along its tangents there."""
    edges, (mean, covariance, *_) = np.r_[0, TIMES], gaussian(WEIGHT)
    third = np.diff(edges)[:, None] / 3
    tangents = SPLINES(edges[:-1]) + third * SPLINES(edges[:-1], 1), SPLINES(edges[1:]) - third * SPLINES(edges[1:], 1)
    drawn = np.random.default_rng(0).multivariate_normal(mean, covariance, 400_000)
    values = drawn @ np.vstack([SPLINES(edges), *tangents]).T
    above, below = values.min(axis=1) > -0.1, values.max(axis=1) < 1.55
    assert above.mean() < 0.2 and below.mean() < 0.5  # both bounds matter
    expected = drawn[above & below] @ SPLINES(edges).T

    found = linear(uncertainty="mcmc", lower=-0.1, upper=1.55, options={"ess": 3000})
    ours = found.quantities.values(0, 0, found.cloud.points[0], edges / 8)
    assert np.all(abs(ours.mean(axis=0) - expected.mean(axis=0)) < 0.08 * expected.std(axis=0))
    np.testing.assert_allclose(ours.std(axis=0), expected.std(axis=0), rtol=0.07)
    lowest = found.quantities.values(0, 0, found.cloud.points[0], np.linspace(0, 1, 400)).min()
    assert lowest > -0.1 and not found.status.any() and found.posterior.runs()["failed_solves"][0] == 0


@pytest.mark.optimised
@pytest.mark.filterwarnings("error::RuntimeWarning")
def test_a_bounded_input_is_sampled_beside_an_empty_subject_and_one_without_it():
    subjects = {"dosed": (VALUES, 1), "empty": (np.nan, 1), "placebo": (0.0, 0)}
    table = pd.concat(
        pd.DataFrame({"ID": key, "TIME": TIMES, "DV": y, "arm": arm}) for key, (y, arm) in subjects.items()
    )
    found = pk.estimate_input(
        pk.from_equations("d/dt(y) = u - k * y", k=fixed(K)),
        pk.read_data(table),
        observe={"y": pk.Normal(additive=fixed(SD))},
        inputs={"u": pk.Input(scale="linear", lower=0.0, where="arm == 1")},
    )
    assert list(found.status) == [0, pk.Status.NO_OBSERVATIONS, 0] and 2.7 < found["total(u)"][0] < 3.3
    assert found.quantities.values(0, 0, found.cloud.points[0], np.linspace(0, 1, 400)).min() > -1e-6


@pytest.mark.optimised
def test_chains_that_begin_beyond_a_states_bound_start_again():
    found = linear(uncertainty="mcmc", lower=0.0, weight="sampled", options={"bounds": {"y": (None, 1.25)}})
    assert not found.status.any() and 1.2 < found.predictions()["predicted"].max() < 1.25


def test_a_stiff_models_input_is_found_in_any_unit():
    model = pk.from_equations("d/dt(a) = u - 1e6 * (a - b) - a; d/dt(b) = 1e6 * (a - b)")
    for unit in (1.0, 1e8):  # a and b move as one, so a constant input of 2 gives these
        data = pk.read_data({"TIME": TIMES, "DV": 2 * unit * (1 - np.exp(-TIMES / 2))})
        observe = {"b": pk.Normal(additive=fixed(0.02 * unit))}
        found = pk.estimate_input(model, data, observe=observe, inputs={"u": pk.Input()}, uncertainty="none")
        np.testing.assert_allclose(found["total(u)"], 16 * unit, rtol=1e-3)


@pytest.mark.parametrize("bounded", [False, True])
def test_the_three_methods_agree_with_scipy_on_a_nonlinear_model(bounded):
    edges, ceiling, most = np.arange(9.0), 1.2 if bounded else 99, 1.3 if bounded else 99
    records = np.union1d(edges[1:], TIMES)

    def path(u):
        y = [0.0]
        for start, end in zip(np.r_[0, records], records):
            rate = u[int(start)]
            solved = integrate.solve_ivp(
                lambda t, y, rate=rate: rate - 2 * y / (1 + y), (start, end), y[-1:], "DOP853", rtol=1e-10, atol=1e-12
            )
            y.append(solved.y[0, -1])
        return np.array(y[1:])

    def objective(u):
        return (np.sum((path(u)[np.isin(records, TIMES)] - VALUES) ** 2) / SD**2 + 20 * np.sum(np.diff(u) ** 2)) / 2

    limits = [(0.3 if bounded else -9, most)] * 8
    under = {"type": "ineq", "fun": lambda u: ceiling - path(u)}
    expected = optimize.minimize(
        objective, np.ones(8), method="SLSQP", jac="3-point", bounds=limits, constraints=under, tol=1e-11
    ).x
    assert not bounded or (np.isclose(expected, 0.3).any() and np.isclose(expected, most).any())
    for method in ("single-shooting", "multiple-shooting", "collocation"):
        found = pk.estimate_input(
            pk.from_equations("d/dt(y) = u - 2 * y / (1 + y)"),
            pk.read_data({"TIME": TIMES, "DV": VALUES}),
            observe={"y": pk.Normal(additive=fixed(SD))},
            inputs={
                "u": pk.Input(
                    basis="steps",
                    prior="first-derivative",
                    size=8,
                    scale="linear",
                    weight=20.0,
                    lower=limits[0][0],
                    upper=most,
                )
            },
            bounds={"y": (None, ceiling)},
            uncertainty="none",
            method=method,
            solver=TIGHT,
        )
        assert not found.status.any()
        np.testing.assert_allclose(found.inputs(edges[1:] - 0.5)["estimate"], expected, atol=1e-4, err_msg=method)


def oral_and_intravenous(unit=1.0):
    """Two subjects, with 60% and 40% absorbed. The second has no intravenous arm, and fewer samples."""
    frames = []
    for name, route, share, times in (("a", "IV", 0, TIMES), ("a", "PO", 0.6, TIMES), ("b", "PO", 0.4, TIMES[1:])):
        values = 10 * (
            np.exp(-0.5 * times) if route == "IV" else share * 1.5 * (np.exp(-0.5 * times) - np.exp(-1.5 * times))
        )
        noisy = values * np.exp(0.05 * np.random.default_rng(len(frames)).standard_normal(len(times)))
        frames.append(pd.DataFrame({"ID": name, "route": route, "dose": 100 * unit, "TIME": times, "DV": noisy * unit}))
    data = pk.read_data(pd.concat(frames), restart="route", doses=[pk.Dose("dose", where='route == "IV"')])
    model = pk.from_equations(
        "d/dt(central) = u - CL * cp; cp = central / V",
        CL=pk.Parameter(8.0, shared=True),
        V=pk.Parameter(7.0, shared=True),
    )
    return model, data, {"cp": pk.LogNormal(pk.Parameter(0.1, shared=True))}


@pytest.mark.optimised
def test_arms_and_subjects_are_fitted_together_in_any_unit():
    """The chains are cut short: the gap before the second subject's first sample makes them slow to converge."""

    def run(unit, uncertainty):
        model, data, observe = oral_and_intravenous(unit)
        inputs = {"u": pk.Input(dose="dose", where='route == "PO"', shared_weight=True)}
        return pk.estimate_input(
            model, data, observe=observe, inputs=inputs, uncertainty=uncertainty, max_iterations=1000
        )

    found, moles = run(1.0, "mcmc"), run(1e-9, "quadratic")
    rows = found.to_frame().set_index("parameter")
    assert list(rows["id"][:3]) == [""] * 3 and found.inputs()["lower"].min() > 0
    truth = [5, 10, 0.05, 0.6, 0.4]
    rows = rows.loc[["CL", "V", "lognormal(cp)", "bioavailability(u)"]]
    assert ((rows["lower"] < truth) & (rows["upper"] > truth)).all() and (rows["se"][-2:] < 0.05).all()
    np.testing.assert_array_equal(*found.draws["weight(u)"])
    np.testing.assert_allclose(moles.inputs()["map"], 1e-9 * found.inputs()["map"], rtol=2e-3)


@pytest.mark.parametrize(
    "settings",
    [
        {"basis": "inverse-gaussians", "size": 1},
        {"basis": "exponentials", "size": 2},
        {"prior": "entropy"},
        {"prior": "none", "size": 1},
        {"prior": "matern", "length": 3.0, "basis": "karhunen-loeve", "size": 6},
    ],
    ids=lambda settings: "-".join(map(str, settings.values())),
)
def test_other_bases_and_priors_recover_a_known_input(settings):
    truth = stats.invgauss(0.5, scale=4).pdf if "inverse" in settings.get("basis", "") else stats.expon(scale=2).pdf
    values = [integral(lambda s, t=t: 3 * truth(s) * np.exp(-K * (t - s)), t) for t in TIMES]
    found = linear(
        values, **{"scale": "log", "prior": "first-derivative", "weight": "marginal", "start": None} | settings
    )
    curve = found.inputs(TIMES[1:-2])
    assert (
        not found.status.any()
        and ((curve["lower"] < 3 * truth(TIMES[1:-2])) & (curve["upper"] > 3 * truth(TIMES[1:-2]))).all()
    )
    assert found["total(u)"][0] == pytest.approx(3 * integral(truth, 8), rel=0.03)


def test_a_kernel_gives_the_gaussian_process_answer():
    def kernel(s, t):
        return 0.5 * np.exp(-((s - t) ** 2) / 4)

    found = linear(prior=kernel, weight=1.0, size=24)
    grid = (np.arange(1600) + 0.5) / 200
    response, covariance = (
        np.exp(-K * (TIMES[:, None] - grid)) * (grid < TIMES[:, None]) / 200,
        kernel(grid[:, None], grid) + 1e6,
    )
    mean = (
        covariance
        @ response.T
        @ np.linalg.solve(response @ covariance @ response.T + SD**2 * np.eye(len(TIMES)), VALUES)
    )
    np.testing.assert_allclose(found.inputs(grid[::100])["estimate"], mean[::100], atol=2e-3)


def test_two_inputs_and_a_second_period_each_get_their_own_curve():
    truth = {("u", 1): 2.0, ("v", 1): 0.5, ("u", 2): 4.0}
    frames = [
        pd.DataFrame({"visit": visit, "TIME": TIMES, "x": rate * TIMES, "y": truth.get(("v", visit), 0) * TIMES + 1})
        for (name, visit), rate in truth.items()
        if name == "u"
    ]
    found = pk.estimate_input(
        pk.from_equations("d/dt(x) = u; d/dt(y) = v; y(0) = 1"),
        pk.read_data(pd.concat(frames), restart="visit"),
        observe=dict.fromkeys("xy", pk.Normal(additive=fixed(0.01))),
        inputs={"u": pk.Input(), "v": pk.Input(where="visit == 1", basis="steps")},
        uncertainty="none",
    )
    np.testing.assert_allclose([found[f"total({it})"][0] for it in ("u #1", "u #2", "v")], [16, 32, 4], rtol=1e-4)


@pytest.mark.optimised
def test_a_log_scale_input_on_a_hundred_intervals_converges_and_mixes():
    found = linear(
        uncertainty="mcmc", basis="steps", size=100, scale="log", weight="sampled", start=None, options={"solver": None}
    )
    assert not found.status.any() and found.posterior.diagnostics()["rhat"].max() < 1.01
    assert abs(found.predictions()["residual"]).max() < 3 * SD


@pytest.mark.parametrize(("name", "uncertainty"), [("eflornithine", "mcmc"), ("eflornithine_log", "none")])
def test_the_eflornithine_examples_find_their_bioavailabilities(name, uncertainty):
    config = load(CONFIGS / f"{name}.toml")
    found = pk.estimate_input(
        config.model(), config.data(), observe=config.observe(), inputs=config.inputs(), uncertainty=uncertainty
    )
    assert not found.status.any()
    np.testing.assert_allclose(found["bioavailability(u)"], [0.3, 0.38], atol=0.03)


def test_the_command_writes_a_sampled_input(tmp_path, monkeypatch):
    monkeypatch.setattr(delivery, "use_compile_cache", lambda: None)
    pd.DataFrame({"TIME": TIMES, "DV": VALUES}).to_csv(tmp_path / "y.csv", index=False)
    (tmp_path / "y.toml").write_text(
        'data = "y.csv"\n[model]\nequations = "d/dt(y) = u - k * y"\n'
        f"[parameters]\nk = {{ value = {K}, fixed = true }}\n"
        f"[observations]\ny = {{ additive = {{ value = {SD}, fixed = true }} }}\n[solver]\nrtol = 1e-8\natol = 1e-10\n"
        f'[inputs.u]\nscale = "linear"\nprior = "second-derivative"\nweight = {WEIGHT}\nstart = 1.0\n'
    )
    assert main(["deconvolve", str(tmp_path / "y.toml"), "--out", str(tmp_path / "out")]) == 0
    curve = pd.read_csv(tmp_path / "out/inputs.csv")
    assert list(curve)[:6] == ["id", "input", "time", "estimate", "lower", "upper"]
    np.testing.assert_allclose(curve["estimate"], SPLINES(curve["time"]) @ gaussian(WEIGHT)[0], atol=0.03)
    assert pd.read_csv(tmp_path / "out/diagnostics.csv")["rhat"].max() < 1.01


def test_the_mouse_example_finds_the_intake_and_a_measured_intake_gives_the_activity():
    config, days = load(CONFIGS / "mice.toml"), np.arange(-9, 30.01, 0.25)
    truth = 12 * (1 - 0.7 * 30 / 31 * (days > 0) * (1 - np.exp(-2 * days)) * np.exp(-days / 8))
    found = pk.estimate_input(
        config.model(), config.data(), observe=config.observe(), inputs=config.inputs(), uncertainty="quadratic"
    )
    band = found.inputs(days).query("id == '30 mg/kg'")
    assert np.mean((band["lower"] < truth) & (truth < band["upper"])) > 0.85 and band["estimate"].min() < 8

    weighed = pd.read_csv(CONFIGS / "mice.csv").query("ID == '30 mg/kg'")[["TIME", "DV"]].astype(float)
    table = pd.DataFrame({"TIME": days, "eaten": truth}).merge(weighed, how="left")
    text = config.settings["model"]["equations"] + "EI = linear(eaten)"
    model = pk.from_equations(text, K=fixed(2.2), lambda0=fixed(0.25), activity=0.05)
    fit = pk.fit(model, pk.read_data(table), observe=config.observe(), starts=1, checks=False)
    assert fit["activity"][0] == pytest.approx(0.194, abs=0.01)


@pytest.mark.optimised
def test_cimetidine_has_two_peaks_and_the_bioavailability_of_its_urine_data(shared):
    """At the MAP. The default command, with MCMC, is checked in bench/inputs.py."""
    config = load(CONFIGS.parent / "bench/cimetidine.toml", shared / "reference/input_estimation/cimetidine.csv")
    found = pk.estimate_input(
        config.model(), config.data(), observe=config.observe(), inputs=config.inputs(), uncertainty="none"
    )
    peaks = [
        len(signal.find_peaks(np.r_[0, u], prominence=0.05 * u.max())[0])
        for _, u in found.inputs().groupby("id")["map"]
    ]
    assert found["bioavailability(u)"].mean() == pytest.approx(0.62, abs=0.07) and np.sum(np.array(peaks) > 1) >= 5


def test_a_wavy_input_is_not_taken_for_noise_whatever_its_sign_or_the_tables_empty_rows():
    times = np.arange(1, 41) / 4
    wave = (K * np.sin(3 * times) - 3 * np.cos(3 * times) + 3 * np.exp(-K * times)) / (K * K + 9) * 4
    values = wave - 3 / K * (1 - np.exp(-K * times)) + np.random.default_rng(0).normal(0, SD, 40)
    found = pk.estimate_input(
        pk.from_equations("d/dt(y) = -k * y", k=fixed(K)),
        pk.read_data({"TIME": [*times, 72], "y": [*values, np.nan]}),
        observe={"y": pk.Normal(additive=0.1)},
        inputs={"u": pk.Input(compartment="y", scale="linear")},
        uncertainty="quadratic",
    )
    curve = found.inputs()
    truth = 4 * np.sin(3 * curve["time"]) - 3
    assert curve["time"].max() == 10 and np.mean((curve["lower"] < truth) & (truth < curve["upper"])) > 0.9
    assert found["additive(y)"][0] == pytest.approx(SD, rel=0.4)


def test_an_input_whose_beginning_is_in_doubt_is_refused():
    data = pk.read_data({"ID": [1, 1, 2, 2], "TIME": [0, 1, 0.5, 1], "AMT": [10, 0, 0, 0], "DV": [np.nan, 5, 2, 3]})
    with pytest.raises(pk.DataError, match=r'subject "2" starts at time 0\.5'):
        pk.estimate_input(
            pk.from_equations("d/dt(y) = u - y"), data, observe={"y": pk.LogNormal(0.1)}, inputs={"u": pk.Input()}
        )


def test_bounds_that_conflict_are_a_failure():
    found = linear(uncertainty="none", lower=1.0, options={"bounds": {"y": (None, 0.5)}})
    assert found.status[0] == pk.Status.BEYOND_BOUNDS and found.inputs()["estimate"].isna().all()


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: pk.Input(prior="2nd-derivative"), 'did you mean "second-derivative"'),
        (lambda: pk.Input(prior="matern"), "needs a length"),
        (lambda: pk.Input(size=5000), "size must be"),
        (lambda: pk.Input(upper=-1), 'use scale = "linear"'),
        (lambda: linear(where="TIME > 1"), "no subject or period|constant in each period"),
        (lambda: linear(dose="amount"), "amount"),
        (lambda: linear(span=(9, 10)), "no measurement comes after"),
        (lambda: linear(options={"sampler": "smc"}), "no sampler for inputs"),
        (lambda: linear(options={"bounds": {"z": (0, 1)}}), '"z" is bounded'),
        (lambda: linear(options={"bounds": {"y": (1, 0)}}), "the lower first"),
    ],
)
def test_bad_settings_are_refused(make, message):
    with pytest.raises(pk.InputError, match=message):
        make()
