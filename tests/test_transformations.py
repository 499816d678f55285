"""The public functions under jit, vmap, grad, jvp and hessian."""

import dataclasses

import diffrax
import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from reference import (
    ORAL,
    TIMES,
    TURNOVER,
    TYPICAL,
    differences,
    integrate,
    oral,
    random_schedule,
    turnover_rates,
    written_out,
)

import jaxpkpd as pk


class Decay(pk.Model):
    k: jax.Array
    V: jax.Array

    def initial(self, covariates):
        return {"central": 0.0}

    def rates(self, t, state, covariates):
        return {"central": -self.k * state["central"]}

    def outputs(self, t, state, covariates):
        return {"cp": state["central"] / self.V}


def decay_data(seed, subjects=3, samples=6):
    rng, t = np.random.default_rng(seed), np.arange(samples + 1.0)
    values = 10 * np.exp(-0.2 * t) + 0.2 * rng.standard_normal((subjects, len(t)))
    ids = np.repeat([f"{seed}-{i}" for i in range(subjects)], len(t))
    return pk.read_data(
        {
            "ID": ids,
            "TIME": np.tile(t, subjects),
            "AMT": np.tile(100 * (t == 0), subjects),
            "DV": (values * (t > 0)).ravel(),
        }
    )


@pytest.mark.parametrize(
    "solver", [pk.Solver(), pk.Solver("diffrax"), pk.Solver(adjoint=diffrax.RecursiveCheckpointAdjoint())]
)
def test_gradients_match_differences_of_scipy(solver, x64):
    """The first subject is a placebo, and every other has samples before its first dose."""
    table, start = random_schedule(np.random.default_rng(3), 4), np.array([*TYPICAL.values(), 0.8, 0.6, 90.0])
    data = pk.read_data(table)
    weights = np.random.default_rng(0).uniform(0.5, 1, data.samples.shape)

    def ours(x):
        text = TURNOVER.replace("R(0) = R0", "R(0) = first; alag(depot) = lag; f(depot) = F")
        model = pk.from_equations(text, **dict(zip([*TYPICAL, "lag", "F", "first"], x)))
        return (weights * pk.simulate(model, data, solver=solver)["R"]).sum(axis=1)

    def scipy(x):
        solved = (
            integrate(turnover_rates(*x[:6]), [0, 0, x[8]], *written_out(rows, (x[6], 0), (x[7], 1)))
            for _, rows in table.groupby("ID")
        )
        return np.array([w[: len(y)] @ y[:, 2] for w, y in zip(weights, solved)])

    np.testing.assert_allclose(jax.jacrev(ours)(start), differences(scipy, start), rtol=2e-5, atol=2e-5)


@pytest.mark.parametrize("way", ["exact", "fused"])
def test_hessian_matches_the_closed_form(way, x64):
    times, x = np.array([1.0, 2, 6]), np.array([1.2, 1.0, 10.0, 0.4])

    def ours(x):
        model = pk.from_equations(ORAL + "; alag(depot) = lag", ka=x[0], CL=x[1], V=x[2], lag=x[3])
        return pk.simulate(model, pk.study(times, pk.Dose(100)), solver=pk.Solver(way, rtol=1e-9))["cp"].sum()

    def closed(x):
        k, t = x[1] / x[2], times - x[3]
        return jnp.sum(100 / x[2] * x[0] / (x[0] - k) * (jnp.exp(-k * t) - jnp.exp(-x[0] * t)))

    np.testing.assert_allclose(jax.hessian(ours)(x), jax.hessian(closed)(x), rtol=1e-6)


@pytest.mark.parametrize(("way", "derivative"), [("fused", jax.hessian), ("stiff", jax.grad), ("diffrax", jax.grad)])
def test_derivatives_follow_a_jump_that_a_state_sets_off(way, derivative, x64):
    """A switch that changes its own state's rate, a time above a threshold, a depot that runs dry, and a corner."""
    text = """
    d/dt(y) = -(a * (y > m) + b * (y <= m)) * y; y(0) = 10; d/dt(above) = y > m
    flow = ifelse(depot > 0, k0, 0); d/dt(depot) = -flow; d/dt(central) = flow - b * central; depot(0) = 10
    d/dt(excess) = ifelse(y > 2 * m, y - 2 * m, 0); all = y + above + central + excess
    """
    x, t = np.array([0.5, 0.2, 2.0, 3.0]), 6.0

    def ours(x):
        model = pk.from_equations(text, a=x[0], b=x[1], m=x[2], k0=x[3])
        return pk.simulate(model, pk.study([t]), solver=pk.Solver(way, rtol=1e-9, atol=1e-11))["all"].sum()

    def closed(x):
        a, b, m, k0 = x
        above, dry = jnp.log(10 / m) / a, 10 / k0
        central = k0 / b * (1 - jnp.exp(-b * dry)) * jnp.exp(-b * (t - dry))
        return m * jnp.exp(-b * (t - above)) + above + central + (10 - 2 * m - 2 * m * jnp.log(5 / m)) / a

    np.testing.assert_allclose(derivative(ours)(x), derivative(closed)(x), rtol=1e-4, atol=1e-6)


def test_objective_under_grad_jvp_and_hessian(x64):
    data, x = decay_data(0), np.array([0.25, 9.0, 0.3])

    def ours(x):
        model = Decay(pk.Parameter(x[0], prior=pk.LogNormalPrior(0.1, 0.5)), x[1])
        return pk.objective(model, data, observe={"cp": pk.Normal(additive=x[2])}, solver=pk.Solver("fused", rtol=1e-9))

    def closed(x):
        prediction = 100 / x[1] * jnp.exp(-x[0] * data.time[:, 1:])
        return (
            1.5 * (jnp.log(x[0] / 0.1) / 0.5) ** 2
            - jax.scipy.stats.norm.logpdf(data.observed.value[:, 1:], prediction, x[2]).sum()
        )

    assert ours(x) == pytest.approx(closed(x))
    np.testing.assert_allclose(jax.jit(jax.grad(ours))(x), jax.grad(closed)(x), rtol=1e-6)
    np.testing.assert_allclose(jax.jvp(ours, (x,), (x,)), jax.jvp(closed, (x,), (x,)), rtol=1e-6)
    np.testing.assert_allclose(jax.hessian(ours)(x), jax.hessian(closed)(x), rtol=1e-6)


def test_a_models_leaves_are_its_values_and_nothing_else(x64):
    model = Decay(pk.Parameter(0.2, lower=0.01, upper=3, omega=0.3), 10)
    assert jax.tree.leaves(model) == [0.2, 10.0]
    slope = jax.grad(lambda model: pk.simulate(model, pk.study([5], pk.Dose(100)))["cp"].sum())(model)
    np.testing.assert_allclose([slope.k, slope.V], [-50 / np.e, -1 / np.e])


@pytest.mark.parametrize("way", ["exact", "fused"])
def test_gradients_reach_the_data(way, x64):
    rows = {"TIME": [0, 1, 2.5, 4, 9], "AMT": [100, 0, 60, 0, 0], "RATE": [0, 0, 20, 0, 0], "WT": [70, 72, 75, 71, 68]}
    data, model = pk.read_data(rows), pk.from_equations(ORAL + "; CL = (WT / 70)^0.75", ka=1.0, V=10.0)

    def total(x):
        parts = x[None, :5], x[None, 5:7], data.doses.rate + np.array([[0, 1]]) * x[7], x[None, 8:]
        changed = eqx.tree_at(lambda d: (d.time, d.doses.amount, d.doses.rate, d.columns["wt"]), data, parts)
        return pk.simulate(model, eqx.tree_at(lambda d: d.start, changed, x[:1]), solver=pk.Solver(way, rtol=1e-10))[
            "cp"
        ].sum()

    x = np.array([*rows["TIME"], 100, 60, 0, *rows["WT"]], float)
    np.testing.assert_allclose(jax.grad(total)(x), differences(total, x), rtol=1e-5, atol=1e-8)


@pytest.mark.parametrize(
    ("elimination", "solver"),
    [
        ("CL * cp", pk.Solver()),
        ("20 * CL * cp / (5 + cp)", pk.Solver(rtol=1e-10, atol=1e-12)),
        ("20 * CL * cp / (5 + cp)", pk.Solver(rtol=1e-10, atol=1e-12, adjoint=diffrax.RecursiveCheckpointAdjoint())),
    ],
)
def test_gradients_through_a_steady_state(elimination, solver, x64):
    data = pk.study([1, 7], pk.Dose(100, interval=12, steady_state=True))

    def total(x, solver=solver):
        model = pk.from_equations(
            ORAL.replace("CL * cp", elimination) + "; alag(depot) = lag", ka=1.0, CL=x[0], V=10.0, lag=x[1]
        )
        return pk.simulate(model, data, solver=solver)["cp"].sum()

    x, plain = np.array([0.8, 2.0]), dataclasses.replace(solver, adjoint=None)
    np.testing.assert_allclose(jax.grad(total)(x), differences(lambda x: total(x, plain), x, 1e-4), rtol=1e-5)


def test_gradient_of_the_peak(x64):
    def peak(ka):
        found = pk.simulate(
            pk.from_equations(ORAL, ka=ka, CL=1.0, V=10.0), pk.study([24], pk.Dose(100)), exposure=["cp"]
        ).exposure
        return jnp.concatenate([found["Cmax(cp)"], found["Tmax(cp)"]])

    def closed(x):
        time = np.log(x[0] / 0.1) / (x[0] - 0.1)
        return np.array([oral(time, x[0]), time])

    np.testing.assert_allclose(jax.jacfwd(peak)(1.0), differences(closed, [1.0])[:, 0], rtol=1e-6)


def test_simulate_under_jit_and_vmap_over_data_sets(x64):
    model = pk.from_equations(TURNOVER, **TYPICAL)
    sets = [pk.read_data(random_schedule(np.random.default_rng(seed), 2 + seed)) for seed in range(2)]
    sets.append(pk.read_data({"TIME": [0, 1, 2], "AMT": [50, 0, 0], "CMT": "central"}))
    stacked = jax.jit(jax.vmap(pk.simulate, (None, 0)))(model, pk.stack_data(sets))
    for i, data in enumerate(sets):
        ours, alone = jax.tree.map(lambda x, i=i: x[i], stacked).to_frame(), pk.simulate(model, data).to_frame()
        assert list(ours["id"]) == list(alone["id"])
        np.testing.assert_allclose(ours["R"], alone["R"], rtol=1e-10)


def test_vmap_over_parameters(x64):
    data = pk.study(TIMES, pk.Dose("mg"), groups={"mg": [50, 100]})
    found = jax.vmap(lambda k: pk.simulate(Decay(k, 10.0), data)["cp"])(k := np.linspace(0.01, 0.1, 40))
    np.testing.assert_allclose(found, np.array([5, 10])[:, None] * np.exp(-k[:, None, None] * TIMES))


@pytest.mark.parametrize("shared_sd", [False, True])
def test_fit_under_jit_and_vmap_over_data_sets(shared_sd, x64):
    sets = [decay_data(0), decay_data(1, 2, 9)]
    observe = {"cp": pk.Normal(additive=pk.Parameter(0.5, shared=shared_sd))}

    def fit(model, data):
        return pk.fit(model, data, observe=observe, starts=2, solver=pk.Solver("fused"))

    stacked = jax.jit(jax.vmap(fit, (None, 0)))(Decay(0.1, 8.0), pk.stack_data(sets))
    assert stacked.status[1, 2] == pk.Status.NO_OBSERVATIONS
    for i, data in enumerate(sets):
        alone = fit(Decay(0.1, 8.0), data)
        for name in ("k", "V", "additive(cp)"):
            np.testing.assert_allclose(stacked[name][i, : len(data)], alone[name], rtol=1e-4)
            np.testing.assert_allclose(stacked.se[name][i, : len(data)], alone.se[name], rtol=1e-4)


@pytest.mark.parametrize("shared_volume", [False, True])
def test_gradient_of_a_fit_by_its_data_and_priors(shared_volume, x64):
    data, observe = decay_data(2, 2, 4), {"cp": pk.Normal(additive=pk.Parameter(0.2, fixed=True))}

    def estimates(x):
        values = data.observed.value + jnp.zeros((2, 5)).at[0, 1].set(x[0]).at[1, 3].set(x[1])
        model = Decay(pk.Parameter(0.1, prior=pk.LogNormalPrior(x[2], 0.1)), pk.Parameter(8.0, shared=shared_volume))
        fit = pk.fit(model, eqx.tree_at(lambda d: d.observed.value, data, values), observe=observe)
        return jnp.concatenate([fit["k"], fit["V"], fit.se["k"]])

    x = np.array([0, 0, 0.15])
    np.testing.assert_allclose(jax.jit(jax.jacrev(estimates))(x), differences(estimates, x, 1e-3), rtol=1e-4, atol=1e-6)


def test_a_float32_program_gets_float64_answers_and_keeps_its_setting():
    result = pk.simulate(Decay(0.2, 10.0), pk.study([5], pk.Dose(100)))
    assert result["cp"].dtype == np.float64 and result["cp"][0, 0] == pytest.approx(10 / np.e, rel=1e-13)
    assert jnp.ones(1).dtype == np.float32


def test_under_a_float32_trace():
    data = decay_data(0)

    def total(k, way):
        return pk.simulate(Decay(k, 10.0), data, solver=pk.Solver(way))["cp"][0, 4]

    value, slope = jax.jit(jax.vmap(jax.value_and_grad(lambda k: total(k, "fused"))))(jnp.array([0.2]))
    assert value.dtype == np.float32
    np.testing.assert_allclose([value[0], slope[0]], [10 / np.e, -50 / np.e], rtol=1e-5)
    with pytest.raises(pk.InputError, match="jax_enable_x64"):
        jax.jit(lambda k: total(k, "diffrax"))(0.2)

    def fitted(data):
        return pk.fit(Decay(0.1, 8.0), data, observe={"cp": pk.Normal(additive=0.5)})["k"]

    np.testing.assert_allclose(jax.jit(jax.vmap(fitted))(pk.stack_data([data]))[0], fitted(data), rtol=1e-4)


def test_concrete_arguments_inside_a_trace(x64):
    data = pk.study([5], pk.Dose(100))
    assert jax.jit(lambda x: x * pk.simulate(Decay(0.2, 10.0), data)["cp"][0, 0])(2.0) == pytest.approx(20 / np.e)


def test_new_numbers_and_a_similar_data_set_compile_nothing(caplog):
    def run(data, value, lower, omega):
        model = Decay(pk.Parameter(value, lower=lower, omega=omega), 10 * value)
        pk.simulate(model, data)
        return pk.fit(model, data, observe={"cp": pk.Normal(additive=value)})

    run(decay_data(0, 3, 9), 0.5, 0, 0.3)
    with jax.log_compiles():
        assert not run(decay_data(1, 70, 12), 0.7, 0.01, 0.8).status.any()
    assert "ompil" not in caplog.text


class Learned(pk.Model):
    network: eqx.nn.MLP

    def initial(self, covariates):
        return {"central": 0.0}

    def rates(self, t, state, covariates):
        return {"central": -jnp.exp(self.network(state["central"] / 100) - 2) * state["central"]}

    def outputs(self, t, state, covariates):
        return {"cp": state["central"] / 10}


def test_a_neural_term_is_fitted_by_its_adjoint_and_has_forward_derivatives(x64):
    model, data = Learned(eqx.nn.MLP("scalar", "scalar", 11, 1, jnp.tanh, key=jax.random.key(0))), decay_data(0)
    observe = {"cp": pk.Normal(additive=pk.Parameter(0.2, fixed=True))}
    fit = pk.fit(model, data, observe=observe, method="pooled", optimiser=pk.LBFGS(max_iterations=40))
    assert fit.way == "diffrax"
    np.testing.assert_allclose(pk.simulate(fit.model, data)["cp"][0], 10 * np.exp(-0.2 * np.arange(1, 7)), atol=0.35)

    def loss(bias, adjoint):
        shifted = eqx.tree_at(lambda it: it.network.layers[1].bias, model, bias[None])
        return pk.objective(shifted, data, observe=observe, solver=pk.Solver(adjoint=adjoint))

    slope = jax.jacfwd(loss)(jnp.array(0.1), diffrax.ForwardMode())
    assert slope == pytest.approx(differences(lambda x: loss(x[0], None), [0.1], 1e-4)[0], rel=1e-4)
