"""Each observation model and prior against SciPy: the likelihood, its optimum, its information and its draws."""

import jax
import numpy as np
import pandas as pd
import pytest
from reference import differences, minimum
from scipy import special, stats

import jaxpkpd as pk

T = np.linspace(0.2, 12, 40) ** 1.2
CURVE = pk.from_equations("y = a * exp(-k * t)", a=6.0, k=0.2)


def curve(x):
    return x[0] * np.exp(-x[1] * T)


def correlated(x):
    return x[2] ** 2 * np.exp(-abs(T[:, None] - T) / x[3])


# name -> the observation model, true values, and the distribution of all values at those
MODELS = {
    "power": (
        pk.Normal(proportional=0.1, power=1.0),
        [10, 0.1, 0.2, 0.7],
        lambda x: stats.norm(curve(x), x[2] * curve(x) ** x[3]),
    ),
    "t": (pk.StudentT(additive=1.0), [10, 0.1, 0.3], lambda x: stats.t(4, curve(x), x[2])),
    "t with df": (
        pk.StudentT(additive=1.0, df=pk.Parameter(5.0)),
        [10, 0.1, 0.3, 1.5],
        lambda x: stats.t(x[3], curve(x), x[2]),
    ),
    "correlated": (
        pk.Normal(additive=1.0, correlation_time=0.5),
        [10, 0.1, 0.3, 1.0],
        lambda x: stats.multivariate_normal(curve(x), correlated(x)),
    ),
    "poisson": (pk.Poisson(), [10, 0.1], lambda x: stats.poisson(curve(x))),
    "own": (
        pk.LogDensity(jax.scipy.stats.logistic.logpdf, scale=1.0),
        [10, 0.1, 0.3],
        lambda x: stats.logistic(curve(x), x[2]),
    ),
}


def log_density(distribution, y):
    return distribution.logpmf(y) if hasattr(distribution, "logpmf") else distribution.logpdf(y)


@pytest.mark.parametrize("name", MODELS)
def test_the_maximum_and_its_errors(name):
    observation, truth, law = MODELS[name]
    y = law(truth).rvs(random_state=1)
    fit = pk.fit(CURVE, pk.read_data({"TIME": T, "DV": y}), observe={"y": observation})
    best = minimum(lambda u: -np.sum(log_density(law(np.exp(u)), y)), np.log(truth))
    assert fit.log_likelihood[0] == pytest.approx(-best.fun, abs=1e-7)
    np.testing.assert_allclose(x := fit.entries[0], np.exp(best.x), rtol=1e-3)

    def score(y):
        return differences(lambda x: log_density(law(x), y), x)

    if name == "own":  # observed information
        information = -differences(lambda x: differences(lambda x: law(x).logpdf(y).sum(), x, 1e-4), x, 1e-4)
    elif name == "correlated":  # the expected information given the past is close to the exact one
        return np.testing.assert_allclose(fit.se["a"][0] ** 2 * 38 / 44, gls_variance(x), rtol=0.1)
    elif name == "poisson":
        information = sum(np.einsum("n,np,nq->pq", law(x).pmf(k), s := score(k), s) for k in range(60))
    else:
        x_nodes = np.linspace(-3, 3, 121)  # tanh-sinh quadrature over the quantiles
        nodes = special.expit(np.pi * np.sinh(x_nodes))
        weights = 0.05 * np.pi * np.cosh(x_nodes) * nodes * (1 - nodes)
        scores = score(law(x).ppf(nodes[:, None]))
        information = np.einsum("k,knp,knq->pq", weights, scores, scores)
    inflation = 40 / 38 if observation.sds else 1
    np.testing.assert_allclose(fit.entry_se[0], np.sqrt(inflation * np.diag(np.linalg.inv(information))), rtol=1e-3)


def gls_variance(x):
    slopes = differences(curve, x[:2])
    return np.linalg.inv(slopes.T @ np.linalg.solve(correlated(x), slopes))[0, 0]


def test_binomial_counts():
    table = pd.DataFrame({"TIME": [1, 2, 3, 4, 5], "DV": [12, 31, 35, 44, 49], "N": 50})
    model, observe = pk.from_equations("p = expit(a + b * t)", a=0.0, b=0.5), {"p": pk.Binomial("N")}
    fit = pk.fit(model, pk.read_data(table), observe=observe)
    np.testing.assert_allclose(fit.entries[0], [-1.991640, 1.042944], atol=1e-6)
    design, p = np.vander(table["TIME"], 2, True), special.expit(fit["a"] + fit["b"] * table["TIME"].to_numpy())
    np.testing.assert_allclose(fit.covariance[0], np.linalg.inv(design.T @ (design * (50 * p * (1 - p))[:, None])))
    assert fit.log_likelihood[0] == pytest.approx(stats.binom.logpmf(table["DV"], 50, p).sum())
    with pytest.raises(pk.DataError, match="row 4, p: the count is above its total"):
        pk.fit(model, pk.read_data(table.assign(N=45)), observe=observe)


def test_values_that_a_model_cannot_take_are_refused():
    for values, times, observation, message in (
        ([1, 2.5], [1, 2], pk.Poisson(), "whole number"),
        ([1, "<2"], [1, 2], pk.StudentT(additive=1), "censored"),
        ([1, 2], [1, 1], pk.Normal(additive=1, correlation_time=1), "same time"),
    ):
        with pytest.raises(pk.DataError, match=f"row 1, y: .*{message}"):
            pk.fit(CURVE, pk.read_data({"TIME": times, "DV": values}), observe={"y": observation})


def test_draws_follow_their_models():
    model, design = pk.from_equations("y = 0.3 + 0 * t"), pk.study([0, 1, 3], subjects=4000)

    def drawn(observation):
        return pk.simulate(model, design, observe={"y": observation}, seed=0)["observed(y)"]

    assert stats.kstest(drawn(pk.StudentT(df=3, additive=2)).ravel(), stats.t(3, 0.3, 2).cdf).pvalue > 0.001
    np.testing.assert_allclose([np.mean(y := drawn(pk.Poisson())), np.var(y)], 0.3, rtol=0.06)
    np.testing.assert_allclose([np.mean(y := drawn(pk.Binomial(10))), np.var(y)], [3, 2.1], rtol=0.04)
    covariance = np.cov(np.log(drawn(pk.LogNormal(1.0, correlation_time=2))).T)
    np.testing.assert_allclose(covariance, np.exp(-abs(np.subtract.outer([0, 1, 3], [0, 1, 3])) / 2), atol=0.06)


JOINT = pk.JointNormalPrior({"k": 0.5, "a": 0.4}, [[0.04, 0.01], [0.01, 0.01]], log=True)
PRIORS = {
    "normal": (pk.NormalPrior(0.5, 0.1), None, lambda a, k: stats.norm(0.5, 0.1).logpdf(a)),
    "log-normal": (pk.LogNormalPrior(0.5, 0.1), None, lambda a, k: stats.norm(np.log(0.5), 0.1).logpdf(np.log(a))),
    "gamma": (pk.GammaPrior(20, 40), None, lambda a, k: stats.gamma(20, scale=1 / 40).logpdf(a)),
    "beta": (pk.BetaPrior(8, 12), None, lambda a, k: stats.beta(8, 12).logpdf(a)),
    "uniform": (pk.UniformPrior(0, 0.5), None, lambda a, k: stats.uniform(0, 0.5).logpdf(a)),
    "joint": (
        JOINT,
        JOINT,
        lambda a, k: stats.multivariate_normal(np.log([0.5, 0.4]), JOINT.covariance).logpdf(np.log([k, a])),
    ),
}


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("name", PRIORS)
def test_the_mode_under_each_prior(name):
    (first, second, log_prior), y = PRIORS[name], curve([0.8, 0.2]) + 0.2 * np.sin(9 * T)
    model = pk.from_equations(
        "y = a * exp(-k * t)", a=pk.Parameter(0.3, prior=first), k=pk.Parameter(0.1, prior=second)
    )
    fit = pk.fit(
        model, pk.read_data({"TIME": T, "DV": y}), observe={"y": pk.Normal(additive=pk.Parameter(0.2, fixed=True))}
    )
    best = minimum(lambda x: np.sum((curve(x) - y) ** 2) / 0.08 - log_prior(*x), [0.45, 0.2])
    np.testing.assert_allclose(fit.entries[0], best.x, rtol=1e-4)
