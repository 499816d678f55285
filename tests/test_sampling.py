"""Posteriors against closed forms, quadrature and a published one."""

import dataclasses

import jax
import numpy as np
import pandas as pd
import pytest
from scipy import integrate, signal, stats

import jaxpkpd as pk
from jaxpkpd.mcmc import kernels
from jaxpkpd.mcmc.diagnostics import geweke, raftery_lewis

TIMES, SD = np.array([0.0, 0.5, 1.0, 2.0]), 0.6
VALUES = {"straight": np.array([1.1, 0.4, 0.9, -0.3]), "curved": np.array([2.6, 1.1, 0.9, 0.1])}


def fixed(value):
    return pk.Parameter(value, fixed=True)


def table(**subjects):
    frames = [pd.DataFrame({"ID": name, "TIME": TIMES, "DV": values}) for name, values in subjects.items()]
    return pd.concat(frames).assign(bent=lambda it: it["ID"].str.startswith("curved").astype(float))


def both(subjects=VALUES, **options):
    """One subject has a linear Gaussian model. The other's posterior is skewed, and its metric varies a lot."""
    prior = pk.Parameter(0.0, prior=pk.NormalPrior(0, 1))
    model = pk.from_equations("y = ifelse(bent > 0, exp(a - exp(b) * t), a + b * t)", a=prior, b=prior)
    error = {"y": pk.Normal(additive=fixed(SD))}
    return pk.sample(model, pk.read_data(table(**subjects)), observe=error, **{"starts": 1} | options)


def by_quadrature(name):
    """The weights on a grid of a and b, and the evidence."""
    a, b = np.meshgrid(*[np.linspace(-7, 7, 701)] * 2)
    curve = a[..., None] + b[..., None] * TIMES
    if name == "curved":
        curve = np.exp(a[..., None] - np.exp(b[..., None]) * TIMES)
    weight = np.exp(stats.norm.logpdf(VALUES[name], curve, SD).sum(axis=2)) * stats.norm.pdf(a) * stats.norm.pdf(b)
    return a, b, weight / weight.sum(), np.log(weight.sum() * 0.02**2)


def worst_error(posterior, subject):
    """Of the first and second moments, in Monte Carlo standard errors by batch means."""
    a, b, weight, _ = by_quadrature(list(VALUES)[subject])
    drawn, centre = [posterior.draws[name][subject] for name in "ab"], [np.sum(weight * it) for it in (a, b)]
    errors = []
    for i, j in ((1, 0), (0, 1), (2, 0), (0, 2), (1, 1)):
        exact, found = ((x - centre[0]) ** i * (y - centre[1]) ** j for x, y in ((a, b), drawn))
        batches = found.reshape(40, -1).mean(axis=1)
        errors.append(abs(batches.mean() - np.sum(weight * exact)) / stats.sem(batches))
    return max(errors)


@pytest.mark.parametrize(
    "sampler", [pytest.param(it, marks=[pytest.mark.optimised] * (it == "rmhmc")) for it in (*kernels.KERNELS, "smc")]
)
def test_each_sampler_matches_a_linear_and_a_skewed_posterior(sampler):
    posterior = both(sampler=sampler, ess=4000)
    assert not posterior.status.any() and max(worst_error(posterior, 0), worst_error(posterior, 1)) < 4
    if sampler == "smc":
        np.testing.assert_allclose(posterior.log_evidence, [by_quadrature(name)[3] for name in VALUES], atol=0.06)
    else:
        assert posterior.mixing[..., :2].min() >= 4000 and list(posterior.runs()["ended"]) == ["at the target"] * 2
    if sampler == "componentwise":
        assert posterior.runs()["acceptance"].between(0.2, 0.5).all()


def test_smmala_fails_that_if_the_reverse_proposal_has_the_wrong_metric(monkeypatch):
    @dataclasses.dataclass(frozen=True)
    class Careless(kernels.SMMALA):
        def step(self, key, state, *others):
            object.__setattr__(self, "metric", state.local.metric)
            return super().step(key, state, *others)

        def log_proposal(self, origin, to, step_size):
            return super().log_proposal(origin._replace(local=origin.local._replace(metric=self.metric)), to, step_size)

    monkeypatch.setitem(kernels.KERNELS, "smmala", Careless())
    posterior = both(sampler="smmala", ess=12_000)
    assert worst_error(posterior, 0) < 4 and worst_error(posterior, 1) > 6  # right only where G is constant


@pytest.mark.parametrize("sampler", ["laplace", "variational"])
def test_a_normal_approximation_is_exact_for_a_linear_model_and_checks_itself(sampler):
    posterior = both(VALUES | {"curved badly": np.array([9.0, 0, 0, 0])}, sampler=sampler, ess=4000)
    design = np.column_stack([np.ones(4), TIMES])
    evidence = stats.multivariate_normal(cov=design @ design.T + SD**2 * np.eye(4)).logpdf(VALUES["straight"])
    assert worst_error(posterior, 0) < 4 and posterior.log_evidence[0] == pytest.approx(evidence, abs=1e-4)
    assert posterior.status[0] == pk.Status.OK and posterior.status[2] == pk.Status.POOR_APPROXIMATION
    if sampler == "variational":
        a, b, weight, _ = by_quadrature("curved")
        means = [posterior.draws[name][1].mean() for name in "ab"]
        np.testing.assert_allclose(means, [np.sum(weight * a), np.sum(weight * b)], atol=0.06)


def test_a_seed_fixes_the_draws_whatever_the_cores_and_the_other_subjects():
    many = {f"curved {i}": VALUES["curved"] + i / 10 for i in range(9)}
    one, two, other = both(many, cores=1), both(many, cores=2), both(many, seed=1)
    np.testing.assert_array_equal(one.values, two.values)
    assert not np.any(one.values == other.values)
    np.testing.assert_array_equal(one.values[:3:-1], both(dict(list(many.items())[:3:-1])).values)
    np.testing.assert_array_equal(one["a"], np.median(one.draws["a"], axis=(1, 2)))
    assert one.to_frame()["estimate"][0] == one["a"][0]


def test_a_run_that_stops_at_its_limit_says_so_in_every_row():
    posterior = both(ess=50_000, draws=200, max_iterations=800)
    assert (posterior.status == pk.Status.CHAINS_NOT_CONVERGED).all() and "stopped at the limit" in repr(posterior)
    assert posterior.to_frame()["status"].str.startswith("not converged").all()
    assert list(posterior.runs()["thinning"]) == [4, 4]


def test_diagnostics_agree_with_arviz():
    posterior = both()
    exported = posterior.to_arviz()
    import arviz

    ours = posterior.diagnostics().set_index(["parameter", "id"]).loc["b"]
    theirs = {
        "ess_bulk": arviz.ess(exported),
        "ess_tail": arviz.ess(exported, method="tail", prob=(0.05, 0.95)),
        "rhat": arviz.rhat(exported),
    }
    for name, found in theirs.items():
        np.testing.assert_allclose(
            ours[name], found["b"].sel(id=list(ours.index)), rtol=1e-4 if name == "rhat" else 0.01
        )


@pytest.mark.parametrize(
    ("seed", "memory", "z", "needed"),
    [(0, 0.0, -1.09223557, 3761), (1, 0.7, 1.24581273, 14622), (2, 0.95, -0.00119492, 30759)],
)
def test_geweke_and_raftery_lewis_agree_with_coda(seed, memory, z, needed):
    """The values are those of geweke.diag and raftery.diag in coda 0.19-4.1."""
    chain = signal.lfilter([1], [1, -memory], np.random.RandomState(seed).standard_normal(6000))[None]
    assert geweke(chain)[0] == pytest.approx(z, abs=1e-7) and raftery_lewis(chain) == needed


def test_each_prior_and_bound_has_its_jacobian_and_its_constant():
    """The data say nothing, so the posterior is the prior, and the evidence is the likelihood."""
    normal, cut = stats.norm(1, 2), stats.truncnorm
    cases = {
        "normal": (pk.Parameter(1.0, prior=pk.NormalPrior(1, 2)), cut(-0.5, np.inf, 1, 2)),
        "bounded": (pk.Parameter(1.0, lower=0, upper=2.5, prior=pk.NormalPrior(1, 2)), cut(-0.5, 0.75, 1, 2)),
        "capped": (pk.Parameter(-1.0, upper=0, prior=pk.NormalPrior(1, 2)), cut(-np.inf, -0.5, 1, 2)),
        "gam": (pk.Parameter(1.0, prior=pk.GammaPrior(3, 2)), stats.gamma(3, scale=0.5)),
        "share": (pk.Parameter(0.5, prior=pk.BetaPrior(2, 5)), stats.beta(2, 5)),
        "even": (pk.Parameter(3.0, prior=pk.UniformPrior(2, 9)), stats.uniform(2, 7)),
        "cauchy": (pk.Parameter(1.0, prior=pk.StudentTPrior(0, 2)), stats.halfcauchy(0, 2)),
        "spread": (pk.Parameter(1.0, prior=pk.PrecisionPrior(3, 2)), stats.gengamma(3, -2, scale=np.sqrt(2))),
        "varied": (pk.Parameter(2.0, omega=0.5), stats.lognorm(0.5, scale=2)),
        "positive": (2.0, stats.lognorm(3, scale=2)),
        "free": (-2.0, stats.t(4, -2, 200)),
        "fraction": (pk.Parameter(1.0, lower=0, upper=1), stats.uniform()),
    }
    model = pk.from_equations(f"y = 1 + t * ({' + '.join(cases)})", **{name: it[0] for name, it in cases.items()})
    given = model, pk.read_data({"TIME": [0], "DV": [0.3]})
    observe = {"y": pk.Normal(additive=fixed(2.0))}
    posterior = pk.sample(*given, observe=observe, starts=1, ess=2000)
    shares = np.array([0.05, 0.5, 0.95])
    for name, (_, law) in cases.items():
        found = np.mean(posterior.draws[name].ravel()[:, None] < law.ppf(shares), axis=0)
        np.testing.assert_array_less(abs(found - shares), 4 * np.sqrt(shares * (1 - shares) / 2000), name)
    flagged = posterior.to_frame().query("status.str.startswith('mostly the default')")["parameter"]
    assert list(flagged) == ["positive", "free", "fraction"] and "positive, free, fraction" in posterior.heading()

    with jax.enable_x64(True):
        density = pk.posterior_density(*given, observe=observe)
        x = density.start + 0.3
        slopes = jax.jacfwd(density.parameters)(x)
        expected = sum(
            law.logpdf(density.parameters(x)[name][0]) + np.log(np.sum(slopes[name]))
            for name, (_, law) in cases.items()
        )
        assert density(x) == pytest.approx(expected + normal.logpdf(0.3), abs=1e-9)


@pytest.mark.parametrize("sampler", ["hmc", "smmala", "random-walk"])
def test_shared_parameters_and_a_gibbs_step_match_the_conjugate_answer(sampler):
    """Each subject has its own level, and shares the slope and the SD. Only the SD has a prior that matters."""
    values = np.random.default_rng(0).normal(np.arange(3)[:, None] - TIMES, 0.5)
    flat = pk.NormalPrior(0, 1000)
    model = pk.from_equations(
        "y = a + b * t", a=pk.Parameter(0.0, prior=flat), b=pk.Parameter(0.0, prior=flat, shared=True)
    )
    error = pk.Normal(additive=pk.Parameter(1.0, shared=True, prior=pk.PrecisionPrior(2, 1)))
    data = pk.read_data(table(**dict(zip("xyz", values))))
    posterior = pk.sample(model, data, observe={"y": error}, sampler=sampler, ess=3000, starts=2)

    design = np.column_stack([np.eye(3).repeat(4, axis=0), np.tile(TIMES, 3)])
    best, (squares,), *_ = np.linalg.lstsq(design, values.ravel())
    shape, rate = 2 + (12 - 4) / 2, 1 + squares / 2
    laws = [
        stats.t(2 * shape, m, np.sqrt(v * rate / shape))
        for m, v in zip(best, np.diag(np.linalg.inv(design.T @ design)))
    ]
    drawn = [*posterior.draws["a"], posterior.draws["b"][0], posterior.draws["additive(y)"][0] ** -2]
    for found, law in zip(drawn, [*laws, stats.gamma(shape, scale=1 / rate)]):
        assert stats.kstest(found.ravel(), law.cdf).statistic < 0.03
    assert list(posterior.to_frame()["id"]) == ["", "", "x", "y", "z"] and not posterior.status.any()


def test_two_modes_get_their_weights_and_a_failed_solve_is_a_counted_rejection():
    model = pk.from_equations("y = a * a + 0 * log(edge - a)", a=pk.Parameter(0.0, prior=pk.NormalPrior(0.1, 1)))
    data = pk.read_data({"ID": [1, 2, 3], "TIME": [0] * 3, "DV": [1.0] * 3, "edge": [9, 1.02, -50]})
    posterior = pk.sample(model, data, observe={"y": pk.Normal(additive=fixed(0.1))}, draws=4000)

    def mass(low, high):
        return integrate.quad(lambda a: stats.norm.pdf(a, 0.1) * stats.norm.pdf(a * a, 1, 0.1), low, high)[0]

    for draws, edge in zip(posterior.draws["a"], (2, 1.02)):
        assert np.mean(draws > 0) == pytest.approx(mass(0, edge) / (mass(0, edge) + mass(-2, 0)), abs=0.03)
    failures = posterior.runs()["failed_solves"]
    assert failures[0] == 0 and failures[1] > 100 and posterior.draws["a"][1].max() < 1.02
    assert list(posterior.status) == [pk.Status.OK, pk.Status.MANY_FAILED_SOLVES, pk.Status.ZERO_LIKELIHOOD]
    assert np.isnan(posterior["a"][2]) and "<svg" in posterior.report()


def test_bands_and_derived_quantities_match_the_linear_model():
    posterior, design = both(ess=4000), np.column_stack([np.ones(4), TIMES])
    covariance = np.linalg.inv(design.T @ design / SD**2 + np.eye(2))
    mean, row = covariance @ design.T @ VALUES["straight"] / SD**2, np.array([1, 3.0])
    centre, sd = row @ mean, np.sqrt(row @ covariance @ row)
    band = posterior.bands([3.0]).iloc[0]
    expected = centre + 1.96 * np.array([0, -sd, sd, -np.hypot(sd, SD), np.hypot(sd, SD)])
    np.testing.assert_allclose(band["predicted":].astype(float), expected, atol=0.35 * sd)
    derived = posterior.derive(lambda p: p["a"] + 3 * p["b"]).iloc[0]
    np.testing.assert_allclose(derived[["estimate", "lower", "upper"]].astype(float), expected[:3], atol=0.15 * sd)
    assert len(posterior.predictions()) == 8 and len(posterior.draws_frame()) == 2 * 4 * 2000


@pytest.mark.optimised
def test_the_default_sampler_matches_the_published_reference_posterior(shared):
    folder, prior = shared / "reference/bayes", pk.Parameter(1.0, prior=pk.StudentTPrior(0, 1))
    text = "d/dt(C) = 30 * k_a / 2 * exp(-k_a * t) - V_m / 2 * C / (K_m + C)"
    data = pk.read_data(folder / "one_comp_mm_elim_abs.csv", columns={"DV": "conc"})
    posterior = pk.sample(
        pk.from_equations(text, k_a=prior, K_m=prior, V_m=prior), data, observe={"C": pk.LogNormal(prior)}
    )
    published = pd.read_csv(folder / "one_comp_mm_elim_abs_draws.csv").rename(columns={"sigma": "lognormal(C)"})
    shares = np.array([0.025, 0.05, 0.25, 0.5, 0.75, 0.95, 0.975])
    for name, draws in posterior.draws.items():
        found = np.mean(draws.ravel()[:, None] < published[name].quantile(shares).to_numpy(), axis=0)
        np.testing.assert_array_less(
            abs(found - shares), 3.5 * np.sqrt(shares * (1 - shares) * (1 / 1000 + 1 / 9000)), name
        )
    assert not posterior.warnings


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"sampler": "nut"}, 'did you mean "nuts"'),
        ({"chains": 0}, "chains must be a whole number"),
        ({"ess": -1}, "ess must be"),
        ({"seed": 0.5}, "seed must be"),
        ({"chains": 1000, "draws": 10**6}, "keep fewer draws"),
    ],
)
def test_bad_settings_are_refused(options, message):
    with pytest.raises(pk.InputError, match=message):
        both(**options)
