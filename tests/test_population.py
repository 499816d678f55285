"""Population fits against closed forms, and what they do when the data or the input are at fault."""

import json
import pickle
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from scipy import linalg, optimize, special, stats

import jaxpkpd as pk
from jaxpkpd.batch.checkpoint import Entry
from jaxpkpd.cli import delivery, main
from jaxpkpd.population import bayes
from jaxpkpd.population.bootstrap import _weights
from jaxpkpd.population.columns import time_after_dose
from jaxpkpd.population.marginal import Rows, evaluate

TIMES = np.array([0.0, 1, 2, 3, 4, 5])
DESIGN = np.column_stack([np.ones(6), TIMES])
SECOND = 1.0 * (TIMES >= 3)  # the occasion
STRUCTURE = {"correlated": [["a", "b"]], "occasion": "OCC", "omega_occasion": {"a": 0.5}}
LINE = pk.from_equations("y = a + b * t", a=pk.Parameter(0.0, omega=1.0), b=pk.Parameter(0.0, omega=1.0))
ERROR = {"y": pk.Normal(additive=1.0)}


def between(sd_a, correlation, sd_b):
    return np.array([[sd_a**2, correlation * sd_a * sd_b], [correlation * sd_a * sd_b, sd_b**2]])


def marginal(values):
    """The linear model's data are exactly normal, with this mean and covariance."""
    a, b, sigma, *omega, occasion = values
    same = np.equal.outer(SECOND, SECOND)
    return DESIGN @ [a, b], DESIGN @ between(*omega) @ DESIGN.T + occasion**2 * same + sigma**2 * np.eye(6)


def as_data(y):
    columns = {"ID": np.arange(len(y)).repeat(6), "TIME": np.tile(TIMES, len(y)), "OCC": np.tile(SECOND, len(y))}
    return pk.read_data(pd.DataFrame(columns | {"DV": y.ravel()}))


TRUTH = [5, -1, 0.4, 1.5, 0.5, 0.6, 0.7]
Y = np.random.default_rng(3).multivariate_normal(*marginal(TRUTH), 40)


def log_likelihoods(values, y=Y):
    return stats.multivariate_normal(*marginal(values)).logpdf(y)


@pytest.fixture(scope="module")
def exact():
    bounds = [(None, None)] * 2 + [(0.05, None)] * 2 + [(-0.99, 0.99)] + [(0.05, None)] * 2
    return optimize.minimize(lambda x: -log_likelihoods(x).sum(), TRUTH, bounds=bounds, tol=1e-13).x


@pytest.fixture(scope="module")
def linear():
    return pk.fit_population(LINE, as_data(Y), observe=ERROR, **STRUCTURE)


@pytest.mark.parametrize("method", ["fo", "foce", "focei", "laplace", "saem"])
def test_every_method_is_exact_for_a_linear_model_with_a_block_and_occasions(method, exact):
    fit = pk.fit_population(LINE, as_data(Y), observe=ERROR, method=method, **STRUCTURE)
    labels = ["a", "b", "additive(y)", "omega(a)", "correlation(a, b)", "omega(b)", "omega_occasion(a)"]
    assert fit.converged and list(fit.estimates) == labels
    errors = abs(fit.values - exact) / list(fit.se.values())
    assert errors.max() < (0.3 if method == "saem" else 0.01)  # SAEM stops at a Monte Carlo error of 0.15
    tolerance = 1.5 * fit.totals()["ofv_se"] + (errors**2).sum() if method == "saem" else 1e-5
    assert fit.log_likelihood == pytest.approx(log_likelihoods(exact).sum(), abs=tolerance)
    assert fit.ofv == pytest.approx(-2 * fit.log_likelihood - Y.size * np.log(2 * np.pi))


def test_each_kind_of_standard_error_is_its_definition(exact):
    def slopes(function, at):
        return np.array([(function(at + h) - function(at - h)) / 2e-4 for h in 1e-4 * np.eye(7)])

    scores = slopes(log_likelihoods, exact)
    inverse = np.linalg.inv(-slopes(lambda x: slopes(lambda y: log_likelihoods(y).sum(), x), exact))
    by_mean, by_covariance = (slopes(lambda x, i=i: marginal(x)[i], exact) for i in (0, 1))
    precision = np.linalg.inv(marginal(exact)[1])
    traces = np.einsum("aij,bji->ab", precision @ by_covariance, precision @ by_covariance)
    expected = np.linalg.inv(len(Y) * (by_mean @ precision @ by_mean.T + traces / 2))
    kinds = {"sandwich": inverse @ scores @ scores.T @ inverse, "observed": inverse, "expected": expected}
    for kind, covariance in kinds.items():
        fit = pk.fit_population(LINE, as_data(Y), observe=ERROR, information=kind, **STRUCTURE)
        np.testing.assert_allclose(list(fit.se.values()), np.sqrt(np.diag(covariance)), rtol=5e-3, err_msg=kind)


def test_limits_are_never_narrower_than_the_hessians(linear):
    observed = pk.fit_population(LINE, as_data(Y), observe=ERROR, information="observed", **STRUCTURE)
    errors = np.array([list(it.se.values()) for it in (linear, observed)])
    widths = np.array([np.ptp(it.intervals(), axis=0) for it in (linear, observed)])
    smaller = errors[0] < errors[1]
    assert smaller.any() and not smaller.all()
    np.testing.assert_allclose(widths[0, smaller], widths[1, smaller])
    assert (widths[0, ~smaller] > widths[1, ~smaller]).all()


def test_residuals_and_predictive_checks_follow_the_known_distribution(linear):
    (mean, covariance), table = marginal(linear.values), linear.predictions()
    np.testing.assert_allclose(table["PRED"], np.tile(mean, len(Y)), atol=1e-9)
    whitened = (Y - mean) @ np.linalg.inv(linalg.sqrtm(covariance))
    np.testing.assert_allclose(table["CWRES"], whitened.ravel(), atol=1e-5)
    np.testing.assert_allclose(table["IWRES"], table["residual"] / linear["additive(y)"])
    by_cholesky = np.linalg.solve(np.linalg.cholesky(covariance), (Y - mean).T).T.ravel()
    assert np.sqrt(np.mean((table["NPDE"] - by_cholesky) ** 2)) < 0.15

    check = linear.vpc().to_frame().set_index("statistic")
    np.testing.assert_allclose(check.loc["50%", "observed"], np.median(Y, axis=0))
    draws = np.random.default_rng(0).multivariate_normal(mean, covariance, (4000, len(Y)))
    upper = np.quantile(np.quantile(draws, 0.95, axis=1), 0.975, axis=0)
    np.testing.assert_allclose((check.loc["95%", "upper"] - upper) / np.sqrt(np.diag(covariance)), 0, atol=0.15)
    # One bin for the first two times: the correction puts both on the scale of their median prediction.
    corrected = linear.vpc(corrected=True, bins=[0, 1]).to_frame().set_index("statistic")
    assert corrected.loc["50%", "observed"] == pytest.approx(np.median(Y[:, :2] * mean[:2].mean() / mean[:2]))


def test_a_new_patient_gets_the_normal_posterior(linear):
    a, b, sigma, *omega, occasion = linear.values
    rows, y, prior = DESIGN[[1, 4]], np.array([7.0, 6.5]), between(*omega)
    gain = prior @ rows.T @ np.linalg.inv(rows @ prior @ rows.T + occasion**2 + sigma**2 * np.eye(2))
    mean, covariance = [a, b] + gain @ (y - rows @ [a, b]), prior - gain @ rows @ prior
    data, later = pk.read_data({"TIME": [1, 4], "DV": y}), pk.study([10.0], subjects=4000)
    patient = linear.individuals(data)
    np.testing.assert_allclose([patient["a"][0], patient["b"][0]], mean, atol=1e-5)
    np.testing.assert_allclose([patient.se["a"][0], patient.se["b"][0]], np.sqrt(np.diag(covariance)), rtol=1e-6)
    np.testing.assert_allclose(patient.simulate(later)["y"], mean @ [1, 10], atol=1e-4)

    posterior = linear.sample(data, seed=1)
    np.testing.assert_allclose((posterior.draws["b"].mean() - mean[1]) / covariance[1, 1] ** 0.5, 0, atol=0.1)
    for source, (centre, spread) in ((None, ([a, b], prior)), (posterior, (mean, covariance))):
        drawn = linear.simulate(later, seed=2, patient=source, noise=True)["observed(y)"]
        sd = np.sqrt(np.array([1, 10]) @ spread @ [1, 10] + occasion**2 + sigma**2)
        assert abs(drawn.mean() - np.dot(centre, [1, 10])) < 0.1 * sd and drawn.std() == pytest.approx(sd, rel=0.07)


def test_a_bootstrap_replicate_is_the_fit_to_those_subjects(linear):
    resampled = pk.bootstrap(linear, 60, seed=5)
    drawn = np.repeat(np.arange(len(Y)), _weights(np.zeros(len(Y)), 5, 7).astype(int))
    alone = pk.fit_population(LINE, as_data(Y[drawn]), observe=ERROR, **STRUCTURE)
    np.testing.assert_allclose(resampled.values[7], alone.values, atol=2e-3)
    frame = resampled.to_frame()
    assert not frame["failed"].any()
    np.testing.assert_allclose(frame["se"], list(linear.se.values()), rtol=0.35)


def test_a_fit_restarts_from_itself_pickles_and_compares(linear):
    again = pk.fit_population(linear.model, as_data(Y), observe=linear.observe, max_iterations=0, **linear.options)
    assert again.ofv == pytest.approx(linear.ofv, abs=1e-7)
    pd.testing.assert_frame_equal(pickle.loads(pickle.dumps(linear)).to_frame(), linear.to_frame())
    simple = pk.fit_population(LINE, as_data(Y), observe=ERROR, fixed=["omega_occasion(a)"], **STRUCTURE)
    assert simple["omega_occasion(a)"] == pytest.approx(0.5) and "omega_occasion(a)" not in simple.estimates
    row = pk.compare(simple=simple, full=linear).loc["full"]
    assert row["df"] == 1 and row["p"] == pytest.approx(special.chdtrc(1, simple.ofv - linear.ofv))
    with pytest.raises(pk.InputError, match="different methods"):
        pk.compare(a=linear, b=pk.fit_population(LINE, as_data(Y), observe=ERROR, method="fo", **STRUCTURE))


def test_a_variance_that_collapses_is_flagged_and_leaves_the_other_errors_sound():
    rng = np.random.default_rng(1)
    noise = rng.normal(0, 0.4, (40, 6))
    noise -= np.outer(noise @ (TIMES - 2.5), TIMES - 2.5) / 17.5  # no subject has a slope of its own
    data = as_data(5 + rng.normal(0, 1, (40, 1)) - TIMES + noise)
    fit = pk.fit_population(
        LINE, data, observe=ERROR, occasion="OCC", omega_occasion={"a": 0.5}, information="observed"
    )
    status = fit.population_frame().set_index("parameter")["status"]
    assert fit.converged and fit["omega(b)"] < 0.01 and np.isnan(fit.se["omega(b)"])
    assert status["omega(b)"].startswith("collapsed") and status["omega(a)"] == "ok"
    assert fit.se["b"] == pytest.approx(fit["additive(y)"] / np.sqrt(40 * 17.5), rel=0.02)


def test_parameters_that_the_data_hardly_reach_get_no_confident_errors():
    model = pk.from_equations("y = a + b * c * t + d * ONE", a=pk.Parameter(0.0, omega=1.0), b=-1.0, c=1.0, d=0.0)
    table = pd.DataFrame({"ID": np.arange(40).repeat(6), "TIME": np.tile(TIMES, 40), "DV": Y.ravel()})
    fit = pk.fit_population(model, pk.read_data(table.assign(ONE=1.0 * (table["ID"] == 0))), observe=ERROR)
    assert np.isnan([fit.se["b"], fit.se["c"]]).all() and fit.warnings[0].startswith("b, c: not determined")
    # One subject's mean against the others'. A sandwich would give it no error at all.
    spread = np.sqrt(fit["omega(a)"] ** 2 + fit["additive(y)"] ** 2 / 6)
    assert fit.se["d"] == pytest.approx(spread * np.sqrt(1 + 1 / 39), rel=0.01)


def test_a_variance_that_starts_at_nearly_zero_comes_back(exact):
    model = pk.from_equations("y = a + b * t", a=pk.Parameter(0.0, omega=1e-5), b=pk.Parameter(0.0, omega=1e-5))
    fit = pk.fit_population(model, as_data(Y), observe=ERROR, **STRUCTURE | {"omega_occasion": {"a": 1e-5}})
    assert fit.log_likelihood == pytest.approx(log_likelihoods(exact).sum(), abs=1e-3)


@pytest.mark.parametrize(("method", "stop"), [("focei", 3), ("saem", 25)])
def test_an_interrupted_fit_goes_on_from_its_checkpoint(method, stop, tmp_path, monkeypatch):
    def fit(**options):
        with pk.running(**options):
            return pk.fit_population(LINE, as_data(Y), observe=ERROR, method=method, **STRUCTURE)

    def save(self, **arrays):
        saves.append(plain(self, **arrays))
        if len(saves) == stop:
            raise KeyboardInterrupt

    whole, plain, path, saves = fit(), Entry.save, tmp_path / "fit.checkpoint", []
    monkeypatch.setattr(Entry, "save", save)
    with pytest.raises(KeyboardInterrupt):
        fit(checkpoint=path)
    assert path.exists()
    resumed = fit(checkpoint=path)
    assert not path.exists() and len(saves) - stop < whole.iterations - stop / 2
    np.testing.assert_allclose(resumed.values, whole.values, atol=2e-3 if method == "focei" else 0)
    path.write_text("my notes")
    with pytest.raises(pk.InputError, match="in the way"):
        fit(checkpoint=path)
    assert path.read_text() == "my notes"


def test_hierarchical_bayes_matches_quadrature():
    y = Y[:8, :2]
    data = pk.read_data({"ID": np.arange(8).repeat(2), "TIME": [0, 1] * 8, "DV": y.ravel()})
    model = pk.from_equations("y = a", a=pk.Parameter(0.0, omega=1.0))
    priors = {"a": pk.NormalPrior(3, 2), "omega(a)": pk.LogNormalPrior(0.5, 0.8)}
    observe = {"y": pk.Normal(additive=pk.Parameter(1.5, fixed=True))}
    posterior = pk.sample(model, data, observe=observe, method="population", ess=2000, priors=priors)
    a, omega = np.meshgrid(np.linspace(0, 9, 300), np.exp(np.linspace(-4, 2.5, 300)))
    weights = stats.norm.logpdf(a, 3, 2) + stats.norm.logpdf(np.log(omega), np.log(0.5), 0.8)
    weights += sum(stats.norm.logpdf(mean, a, np.sqrt(omega**2 + 1.5**2 / 2)) for mean in y.mean(axis=1))
    weights, trust = special.softmax(weights), omega**2 / (omega**2 + 1.5**2 / 2)
    for name, grid in (("a", a), ("omega(a)", omega), ("individual(a)", a + trust * (y[0].mean() - a))):
        draws = posterior.draws[name][0]
        assert abs(draws.mean() - (weights * grid).sum()) < 0.08 * draws.std(), name
    assert not posterior.status.any()


DECAY = "c = 100 / V * ka / (ka - CL / V) * (exp(-CL / V * t) - exp(-ka * t))"
PROPORTIONAL = {"c": pk.Normal(proportional=0.15)}


def oral(ka=1.2, CL=4.0, V=40.0, spread=1.0):
    return pk.from_equations(
        DECAY,
        ka=pk.Parameter(ka, omega=0.5 * spread),
        CL=pk.Parameter(CL, omega=0.3 * spread),
        V=pk.Parameter(V, omega=0.25 * spread),
    )


@pytest.fixture(scope="module")
def samples():
    study = pk.study([0.25, 0.5, 1, 2, 4, 8, 12, 24, 36], subjects=40)
    drawn = pk.simulate(pk.virtual_population(oral(), study, seed=4), study, observe=PROPORTIONAL, seed=4).to_frame()
    return drawn.rename(columns={"observed(c)": "DV"})[["id", "time", "DV"]]


@pytest.mark.parametrize("method", ["fo", "foce", "focei", "laplace"])
def test_the_gradient_passes_through_the_inner_optimum(method, samples):
    options = {"method": method, "max_iterations": 0, "correlated": [{"parameters": ["CL", "V"], "correlation": 0.4}]}
    fit = pk.fit_population(oral(1.0, 5.0, 35.0), pk.read_data(samples), observe=PROPORTIONAL, **options)
    steps = 1e-4 * np.eye(len(theta := fit.solution.theta))
    values = evaluate(fit.conditional, theta + np.r_[steps, -steps], Rows.of(np.ones((2 * len(theta), 40))))[0].value
    np.testing.assert_allclose(fit.solution.gradient, np.subtract(*np.split(values, 2)) / 2e-4, 1e-6, 2e-4)


def test_a_start_on_the_wrong_side_of_a_flip_flop_is_put_right(samples):
    data = pk.read_data(samples)
    good, stuck, freed = (
        pk.fit_population(model, data, observe=PROPORTIONAL, starts=starts)
        for model, starts in ((oral(), None), (oral(0.4, 12.0, 13.0, 1 / 3), 1), (oral(0.4, 12.0, 13.0, 1 / 3), None))
    )
    assert stuck.ofv > good.ofv + 10 and freed.ofv == pytest.approx(good.ofv, abs=1e-3)
    assert "local optimum" in freed.warnings[0] and not good.warnings


@pytest.mark.parametrize("method", ["focei", "saem"])
def test_a_subject_that_cannot_be_solved_fails_the_fit_by_name(method, samples):
    table = samples.assign(time=samples["time"].mask(samples.index == 18, 0.0))  # where 0 is predicted, with no SD
    fit = pk.fit_population(oral(), pk.read_data(table), observe=PROPORTIONAL, method=method)
    assert fit.status[2] == pk.Status.ZERO_LIKELIHOOD and fit.status[0] == pk.Status.ANOTHER_SUBJECT_FAILED
    assert np.isnan([fit.ofv, fit["CL"]]).all() and fit.to_frame()["estimate"].isna().all()
    assert fit.warnings[0].startswith("subject 3: failed") and "failed" in repr(fit)
    with pytest.raises(pk.InputError, match="no result"):
        fit.report()


def test_new_subjects_fail_alone_and_one_without_samples_is_typical(samples):
    fit = pk.fit_population(oral(), pk.read_data(samples), observe=PROPORTIONAL)
    new = fit.individuals(pk.read_data({"ID": [1, 2, 3], "TIME": [0, 2, 2], "DV": [1.0, 2.0, None]}))
    assert new.status.tolist() == [pk.Status.ZERO_LIKELIHOOD, 0, 0] and np.isnan(new["V"][0])
    assert new["V"][2] == pytest.approx(fit["V"]) and new["V"][1] != pytest.approx(fit["V"])


def test_saem_finds_the_exact_maximum_with_censored_values():
    rng, nodes = np.random.default_rng(0), np.linspace(-6, 6, 121)
    y = np.exp(rng.normal(0, 0.8, (100, 1))) + rng.normal(0, 0.5, (100, 2))

    def loss(logs):
        a, sigma, omega = np.exp(logs)
        mean = a * np.exp(omega * nodes)[:, None, None]
        terms = np.where(y < 0.7, stats.norm.logcdf(0.7, mean, sigma), stats.norm.logpdf(y, mean, sigma)).sum(axis=2)
        return -special.logsumexp(terms + stats.norm.logpdf(nodes)[:, None] + np.log(0.1), axis=0).sum()

    best = optimize.minimize(loss, np.zeros(3))
    data = pk.read_data({"ID": np.arange(100).repeat(2), "TIME": [0, 1] * 100, "DV": y.ravel()}, lloq=0.7)
    model = pk.from_equations("y = a", a=pk.Parameter(3.0, omega=0.3))
    saem, laplace = (pk.fit_population(model, data, observe=ERROR, method=it) for it in ("saem", "laplace"))
    errors = np.array(list(saem.se.values()))
    assert abs((saem.values - np.exp(best.x)) / errors).max() < 0.2
    assert abs((laplace.values - saem.values) / errors).max() < 1
    assert saem.log_likelihood == pytest.approx(-best.fun, abs=0.25)
    below = saem.vpc().to_frame().query("statistic == 'below the limit'")
    np.testing.assert_allclose(below["observed"], (y < 0.7).mean(axis=0))
    assert saem.predictions().query("censored == 1")[["CWRES", "NPDE"]].isna().all(axis=None)


def test_virtual_subjects_can_be_correlated():
    model = pk.virtual_population(oral(), 20_000, seed=0, correlated=[{"parameters": ["V", "CL"], "correlation": -0.6}])
    logs = np.log([model.ka, model.CL, model.V])
    np.testing.assert_allclose(np.cov(logs), linalg.block_diag(0.25, between(0.3, -0.6, 0.25)), atol=0.006)


def test_time_after_dose_counts_repeats():
    data = pk.study([1, 2, 14, 26, 27, 60], pk.Dose(1, time=2, interval=12, repeats=2))
    found = np.take_along_axis(time_after_dose(data), data.samples, axis=1)[0]
    np.testing.assert_allclose(found, [np.nan, np.nan, 12, 12, 1, 34])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"method": "foci"}, 'did you mean "focei"'),
        ({"method": "fo", "interaction": True}, "without interaction"),
        ({"correlated": [["a", "c"]]}, '"c" is in a correlated block'),
        ({"correlated": [["a", "b"], ["b", "a"]]}, "named twice"),
        ({"correlated": [["a"]]}, "at least two names"),
        ({"correlated": [{"parameters": ["a", "b"], "correlation": 1.2}]}, "not positive definite"),
        ({"correlated": [["a", "b"]], "fixed": ["omega(a)"]}, "or none"),
        ({"fixed": ["a"]}, "fix a typical value where it is given"),
        ({"occasion": "OCC"}, "give omega_occasion"),
        ({"omega_occasion": {"a": 0.2}}, "name their column"),
        ({"occasion": "OC", "omega_occasion": {"a": 0.2}}, 'did you mean "OCC"'),
        ({"occasion": "OCC", "omega_occasion": {"a": -1}}, "above 0"),
        ({"occasion": "OCC", "omega_occasion": {"z": 1}}, 'no parameter "z"'),
        ({"priors": {"omega(z)": pk.LogNormalPrior(1, 1)}}, "no typical value or omega"),
        ({"max_iterations": -1}, "whole number"),
        ({"model": pk.from_equations("y = a", a=1.0)}, "no parameter has an omega"),
        ({"model": pk.from_equations("y = a", a=pk.per_subject(np.ones(40), omega=1.0))}, "value per subject"),
        ({"method": "fo", "observe": {"y": pk.StudentT(additive=1.0)}}, "needs normal or log-normal"),
    ],
)
def test_bad_input_names_its_cause(options, message):
    options = {"model": LINE, "observe": ERROR} | options
    with pytest.raises(pk.InputError, match=message):
        pk.fit_population(options.pop("model"), as_data(Y), **options)


CONFIG = """
data = "study.csv"
[model]
equations = "y = a + b * t"
[parameters]
a = { value = 0.0, omega = 1.0 }
b = { value = 0.0, omega = 1.0 }
[observations]
y = { additive = 1.0 }
[fit]
method = "focei"
[population]
correlated = [["a", "b"]]
occasion = "OCC"
omega_occasion = { a = 0.5 }
"""


def test_the_command_writes_every_result(linear, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(delivery, "use_compile_cache", lambda: None)
    table = linear.predictions()[["id", "time", "observed"]].rename(columns={"observed": "DV"})
    table.assign(id="<b>" + table["id"], OCC=table["time"] // 3).to_csv("study.csv", index=False)
    Path("base.toml").write_text(CONFIG + 'fixed = ["omega_occasion(a)"]')
    Path("full.toml").write_text(CONFIG.replace("[population]", 'bootstrap = 20\n[population]\ncompare = "base.toml"'))
    assert main(["fit", "full.toml", "--out", "out"]) == 0 and not Path("out.checkpoint").exists()
    estimates = pd.read_csv("out/estimates.csv", keep_default_na=False)
    typical = estimates[estimates["id"] == ""].set_index("parameter")["estimate"]
    assert typical.to_dict() == pytest.approx(linear.estimates) and len(estimates) == 7 + 2 * len(Y)
    assert json.loads(Path("out/summary.json").read_text())["ofv"] == pytest.approx(linear.ofv)
    assert pd.read_csv("out/comparison.csv")["df"].tolist()[1] == 1 and len(pd.read_csv("out/bootstrap.csv")) == 7
    page = Path("out/report.html").read_text("utf-8")
    assert all(part in page for part in ("Comparison", "Bootstrap", "prediction-corrected", "NPDE", "shrinkage"))
    assert "Subject &lt;b&gt;0" in page and "<b>" not in page

    Path("virtual.toml").write_text(CONFIG + "[simulate]\nvariability = true")
    assert main(["simulate", "virtual.toml", "--out", "virtual"]) == 0
    own, y = pd.read_csv("virtual/parameters.csv"), pd.read_csv("virtual/predictions.csv")["y"]
    np.testing.assert_allclose(y[5::6], own["a"] + own["kappa(a, 2)"] + 5 * own["b"])

    mistakes = {
        ('"focei"', '"its"'): "individual, pooled, focei, foce, fo, laplace, saem",
        ("[population]", "profile = true\n[population]"): "profile is for per-subject",
        ("[population]", '[population]\nvpc = { by = "sex" }'): 'no column "sex"',
    }
    for change, message in mistakes.items():
        Path("bad.toml").write_text(CONFIG.replace(*change))
        assert main(["fit", "bad.toml"]) == 2 and message in capsys.readouterr().err


@pytest.mark.parametrize("method", ["focei", "laplace"])
def test_modes_on_the_kink_of_a_lag_leave_the_objective_repeatable_and_its_gradient_right(method):
    rng, options = np.random.default_rng(0), {"observe": ERROR, "method": method}
    lag, slope = (it * np.exp(rng.normal(0, 0.2, (40, 1))) for it in (2, 3))
    data = as_data(slope * np.maximum(TIMES - lag, 0) + rng.normal(0, 1, (40, 6)))
    starts = {"b": pk.Parameter(3.0, omega=0.2), "lag": pk.Parameter(2.0, omega=0.2)}
    model = pk.from_equations("y = b * max(t - lag, 0)", **starts)
    given = pk.fit_population(model, data, max_iterations=0, **options)
    assert np.isclose(given.individuals()["lag"], 2, atol=1e-5).sum() >= 3
    steps = 1e-3 * np.eye(len(theta := given.solution.theta))
    found, _ = evaluate(given.conditional, theta + np.r_[steps, -steps], Rows.of(np.ones((10, 40))), thorough=True)
    np.testing.assert_allclose(given.solution.gradient, np.subtract(*np.split(found.value, 2)) / 2e-3, 0.01, 0.1)
    information = np.diagonal(found.fisher, axis1=1, axis2=2)
    np.testing.assert_allclose(information / np.diagonal(given.solution.information)[None], 1, atol=0.01)


def test_a_prior_on_a_parameter_named_like_an_omega_is_kept(monkeypatch):
    def stop(*_, priors, **options):
        raise LookupError(*priors)

    monkeypatch.setattr(bayes, "fit_population", stop)
    priors = dict.fromkeys(("omega_0", "omega(a)", "omega_occasion(a)"), pk.LogNormalPrior(1, 1))
    with pytest.raises(LookupError, match=r"^omega_0$"):
        pk.sample(LINE, as_data(Y), observe=ERROR, method="population", priors=priors)


def test_a_new_patient_under_fo_can_have_a_censored_value(linear):
    fit = pk.fit_population(linear.model, as_data(Y), observe=linear.observe, method="fo", **linear.options)
    data = pk.read_data({"TIME": [1, 4], "DV": [4.0, 0.0]}, lloq=0.5)
    np.testing.assert_allclose(fit.individuals(data)["b"], linear.individuals(data)["b"], atol=1e-3)
