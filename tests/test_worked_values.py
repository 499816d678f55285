"""Small cases whose answers come from closed forms."""

import diffrax
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from reference import ORAL, differences, integrate

import jaxpkpd as pk

WAYS = ["auto", "fused", "diffrax"]
SHAPE = [1, 0.835160, 0.724664, 0.650597]


def held_at_three():
    return pk.library("inhibit_production", drive="previous(C)", R0=100, kout=0.2, Imax=0.6, IC50=2)


def test_gaussian_log_likelihood():
    model, data = pk.from_equations("y = mean", mean=85.0), pk.read_data({"TIME": [0], "DV": [84]})
    assert -pk.objective(model, data, observe={"y": pk.Normal(additive=4)}) == pytest.approx(-2.336483, abs=5e-7)


@pytest.mark.parametrize("way", WAYS)
def test_response_to_a_held_concentration(way):
    data = pk.read_data({"TIME": [0, 2, 500], "C": [3, 3, 3]})
    result = pk.simulate(held_at_three(), data, solver=pk.Solver(way, rtol=1e-9))
    np.testing.assert_allclose(result["R"][0], [100, 88.131522, 64], atol=1e-6)


def test_log_likelihood_of_that_response():
    data = pk.read_data({"TIME": [2], "C": [3], "DV": [90]})
    loss = pk.objective(held_at_three(), data, observe={"R": pk.Normal(additive=3)})
    assert -loss == pytest.approx(-2.211507, abs=5e-7)


def fit_baseline(values, **options):
    data = pk.read_data({"TIME": range(4), "DV": values, "shape": SHAPE})
    model = pk.from_equations("y = R0 * next(shape)", R0=80.0)
    return pk.fit(model, data, observe={"y": pk.Normal(additive=4)}, **options)


@pytest.mark.parametrize("optimiser", [pk.LevenbergMarquardt(), pk.LBFGS()])
def test_baseline_and_its_maximum_likelihood_sd(optimiser):
    fit = fit_baseline([100, 84, 72, 67], optimiser=optimiser)
    assert fit["R0"][0] == pytest.approx(100.50213, abs=5e-6)
    assert (fit.predictions()["residual"] ** 2).sum() == pytest.approx(3.549426, abs=5e-7)
    assert fit["additive(y)"][0] == pytest.approx(0.941996, abs=5e-7)


def test_negated_data_have_no_positive_baseline():
    fit = fit_baseline([-100, -84, -72, -67])
    row = fit.to_frame().set_index("parameter").loc["R0"]
    assert fit.status[0] == pk.Status.NO_MAXIMUM
    assert "no maximum above 0" in row["status"] and "lower = -inf" in row["status"]
    assert np.isnan(row["se"])
    assert "R0" in fit.warnings[0]


@pytest.mark.parametrize("way", WAYS)
def test_gradient_where_absorption_equals_elimination(way, x64):
    def concentration(ka):
        model = pk.from_equations(ORAL, ka=ka, CL=1.0, V=10.0)
        return pk.simulate(model, pk.study([10], pk.Dose(100)), solver=pk.Solver(way, rtol=1e-9))["cp"][0, 0]

    np.testing.assert_allclose(jax.value_and_grad(concentration)(0.1), [3.678794, 18.393972], atol=1e-6)


@pytest.mark.parametrize("way", WAYS)
def test_gradient_by_a_lag(way, x64):
    def concentration(lag):
        model = pk.from_equations(ORAL + "; alag(depot) = lag", ka=1.0, CL=1.0, V=10.0, lag=lag)
        return pk.simulate(model, pk.study([1, 3], pk.Dose(100)), solver=pk.Solver(way, rtol=1e-9))["cp"][0]

    value, slope = jax.jvp(concentration, (1.0,), (1.0,))
    np.testing.assert_allclose([value[1], slope[1]], [7.593283, -0.594025], atol=1e-6)
    assert slope[0] == pytest.approx(-10)  # the sample at the dose's arrival sees it: −ka × dose / V


class StopsDecaying(pk.Model):
    T: jax.Array

    def initial(self, covariates):
        return {"y": 1.0}

    def rates(self, t, state, covariates):
        return {"y": jnp.where(t < self.T, -0.5 * state["y"], 0.0)}


@pytest.mark.parametrize("way", ["fused", "diffrax"])
@pytest.mark.parametrize(
    "build", [StopsDecaying, lambda T: pk.from_equations("d/dt(y) = ifelse(t < T, -0.5 * y, 0); y(0) = 1", T=T)]
)
def test_gradient_by_a_switching_time(build, way, x64):
    def last(T):  # the sample at 2 coincides with the switch
        return pk.simulate(build(T), pk.study([2, 5]), solver=pk.Solver(way))["y"][0, 1]

    np.testing.assert_allclose(jax.value_and_grad(last)(2.0), [0.367879, -0.183940], atol=1e-6)


@pytest.mark.parametrize(
    "solver", [*map(pk.Solver, WAYS), pk.Solver("stiff"), pk.Solver(adjoint=diffrax.RecursiveCheckpointAdjoint())]
)
def test_gradient_of_a_subject_at_rest(solver, x64):
    def response(kin):
        model = pk.from_equations("d/dt(y) = kin - kout * y; y(0) = 100", kin=kin, kout=0.5)
        return pk.simulate(model, pk.study([24]), solver=solver)["y"][0, 0]

    assert jax.grad(response)(50.0) == pytest.approx(1.999988, abs=2e-6)


@pytest.mark.parametrize("exponent", [0.7, 1.5])
def test_hill_gradients_before_any_drug(exponent, x64):
    text = ORAL + "; d/dt(R) = 0.3 * (100 * (1 - cp^h / (IC50^h + cp^h)) - R); R(0) = 100"
    times, x = [1.0, 3, 8], np.array([1.0, 2.0, exponent])

    def ours(x):
        model = pk.from_equations(text, ka=x[0], CL=1.0, V=10.0, IC50=x[1], h=x[2])
        return pk.simulate(model, pk.study(times, pk.Dose(100, 2)), solver=pk.Solver(rtol=1e-9))["R"][0]

    def scipy(x):
        def rates(t, y):
            drug = max(y[1] / 10, 0) ** x[2]
            return [-x[0] * y[0], x[0] * y[0] - y[1] / 10, 0.3 * (100 * (1 - drug / (x[1] ** x[2] + drug)) - y[2])]

        return integrate(rates, [0, 0, 100], times, [(2, 0, 100, 0)])[:, 2]

    np.testing.assert_allclose(jax.jacrev(ours)(x), differences(scipy, x, 1e-4), rtol=1e-4, atol=1e-6)


@pytest.mark.parametrize(("prediction", "expected"), [(3.0, -3.783184), (11.0, -53.231285)])
def test_likelihood_below_a_limit(prediction, expected, x64):
    data = pk.read_data({"TIME": [0], "DV": ["<1"]})

    def log_likelihood(mean):
        return -pk.objective(pk.from_equations("y = mean", mean=mean), data, observe={"y": pk.Normal(additive=1)})

    value, slope = jax.value_and_grad(log_likelihood)(prediction)
    assert value == pytest.approx(expected, abs=5e-7)
    assert slope == pytest.approx(differences(lambda x: log_likelihood(x[0]), [prediction])[0], rel=1e-6)
