"""Predictions against SciPy and between the ways to advance, on seeded random models and schedules."""

import diffrax
import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from reference import ORAL, TIMES, TURNOVER, TYPICAL, integrate, oral, random_schedule, turnover_rates, written_out
from scipy.linalg import expm

import jaxpkpd as pk
from jaxpkpd.tracing import elementary, kernel

RESPONSES = {
    "inhibit_production": lambda e, r, r0: r0 * (1 - e) - r,
    "inhibit_loss": lambda e, r, r0: r0 - (1 - e) * r,
    "stimulate_production": lambda e, r, r0: r0 * (1 + e) - r,
    "stimulate_loss": lambda e, r, r0: r0 - (1 + e) * r,
}


@pytest.mark.parametrize("kind", RESPONSES)
def test_indirect_responses_match_scipy_and_diffrax(kind):
    rng = np.random.default_rng(list(RESPONSES).index(kind))
    table, size, half = random_schedule(rng, 12), *(("Imax", "IC50") if "inhibit" in kind else ("Emax", "EC50"))
    typical = {"ka": 1, "CL": 1.5, "V": 10, "R0": 50, "R_init": 40, "kout": 0.2, size: 0.5, half: 2, "hill": 1.3}
    values = {
        name: value * np.exp(rng.uniform(-0.6, 0.6, 12)) for name, value in (typical | {"tlag": 1, "F": 0.7}).items()
    }
    model = pk.library("first_order_absorption", kind, **{name: pk.per_subject(v) for name, v in values.items()})
    data = pk.read_data(table)
    fused, general = pk.simulate(model, data), pk.simulate(model, data, solver=pk.Solver("diffrax"))
    assert (fused.way, general.way) == ("fused", "diffrax")

    for i, rows in table.groupby("ID"):
        p = {name: value[i] for name, value in values.items()}

        def rates(t, y, p=p):
            drug = max(y[1] / p["V"], 0) ** p["hill"]
            effect = p[size] * drug / (p[half] ** p["hill"] + drug)
            turnover = p["kout"] * RESPONSES[kind](effect, y[2], p["R0"])
            return [-p["ka"] * y[0], p["ka"] * y[0] - p["CL"] * y[1] / p["V"], turnover]

        expected = integrate(rates, [0, 0, p["R_init"]], *written_out(rows, (p["tlag"], 0), (p["F"], 1)))
        for result in (fused, general):
            np.testing.assert_allclose(result["R"][i][result.mask[i]], expected[:, 2], rtol=1e-5)
            np.testing.assert_allclose(result["central"][i][result.mask[i]], expected[:, 1], rtol=1e-5, atol=1e-7)


@pytest.mark.parametrize("seed", range(4))
def test_random_networks_match_scipy(seed):
    """Flows between random pairs of compartments. Odd seeds make some of them saturable."""
    rng = np.random.default_rng(seed)
    size = 3 + seed
    flows = [
        (i, int(rng.choice([j for j in range(size + 1) if j != i])), seed % 2 and rng.random() < 0.6)
        for i in [*range(size), 0, 1]
    ]
    constants = rng.uniform(0.05, 0.8, len(flows))
    lines = [
        f"flow{n} = k{n} * x{i}" + f" / (1 + x{i} / 30)" * int(saturable) for n, (i, _, saturable) in enumerate(flows)
    ]
    for state in range(size):
        terms = [f"{'-' if i == state else '+'} flow{n}" for n, (i, j, _) in enumerate(flows) if state in (i, j)]
        lines.append(f"d/dt(x{state}) = {' '.join(terms)}")
    model = pk.from_equations("\n".join(lines), **{f"k{n}": k for n, k in enumerate(constants)})

    def rates(t, y):
        change = np.zeros(size + 1)
        for (i, j, saturable), k in zip(flows, constants):
            change[[i, j]] += np.array([-1, 1]) * k * y[i] / (1 + saturable * y[i] / 30)
        return change[:size]

    table = random_schedule(rng, 6)
    expected = np.concatenate([integrate(rates, np.zeros(size), *written_out(rows)) for _, rows in table.groupby("ID")])
    for way in ("auto", "fused", "stiff", "diffrax"):
        result = pk.simulate(model, pk.read_data(table), solver=pk.Solver(way))
        assert result.way == ({"auto": "fused" if seed % 2 else "exact"}.get(way, way))
        np.testing.assert_allclose(result.to_frame()[[f"x{i}" for i in range(size)]], expected, rtol=1e-5, atol=1e-7)


def test_exact_way_with_rates_far_apart():
    matrix = np.array([[-1e5, 0, 0], [1e5, -2.001, 1e-3], [0, 2, -1e-3]])
    model = pk.from_equations(
        "d/dt(a) = -1e5 * a; d/dt(b) = 1e5 * a - 2.001 * b + c / 1000; d/dt(c) = 2 * b - c / 1000"
    )
    result = pk.simulate(model, pk.study([1e-5, 1, 1000], pk.Dose(1)))
    np.testing.assert_allclose(result["b"][0], [expm(matrix * t)[1, 0] for t in (1e-5, 1, 1000)], rtol=1e-7)


@pytest.mark.parametrize(("rule", "way"), [("linear", "fused"), ("previous", "exact"), ("next", "exact")])
def test_a_supplied_concentration_history(rule, way):
    known, levels = np.array([0.0, 1, 4, 10]), np.array([0.0, 6, 3, 1])
    table = pd.DataFrame({"TIME": [0, 0.5, 1, 2, 3, 4, 7, 10, 12], "CONC": [0, None, 6, None, None, 3, None, 1, None]})
    model = pk.library("stimulate_loss", drive=f"{rule}(CONC)", R0=100, kout=0.3, Emax=2, EC50=2)
    history = {
        "linear": lambda t: np.interp(t, known, levels),
        "previous": lambda t: levels[np.searchsorted(known, t, "right") - 1],
        "next": lambda t: levels[min(np.searchsorted(known, t), 3)],
    }[rule]
    expected = integrate(lambda t, y: 0.3 * (100 - (1 + 2 * history(t) / (2 + history(t))) * y), [100], table["TIME"])
    result = pk.simulate(model, pk.read_data(table))
    assert result.way == way
    np.testing.assert_allclose(result["R"][0], expected[:, 0], rtol=1e-5)
    np.testing.assert_allclose(result["drive"][0], [history(t) for t in table["TIME"]], atol=1e-12)


def test_short_and_periodic_pulses_in_the_equations_are_not_skipped():
    model = pk.from_equations(
        "d/dt(once) = ifelse(t > 10 & t < 10.01, 100, 0); d/dt(daily) = t %% 24 < 0.5; d/dt(stairs) = floor(t / 30)"
    )
    result = pk.simulate(model, pk.study([100]))
    np.testing.assert_allclose([result[name][0, 0] for name in ("once", "daily", "stairs")], [1, 2.5, 120], rtol=1e-9)


class Scheduled(pk.Model):
    edges: jax.Array

    def initial(self, covariates):
        return {"y": 0.0}

    def rates(self, t, state, covariates):
        return {"y": jnp.array([0.0, 50.0, 0.0])[jnp.searchsorted(self.edges, t)]}

    def breakpoints(self, covariates):
        return [self.edges]


def test_declared_breakpoints_are_events():
    assert pk.simulate(Scheduled(np.array([40, 40.02])), pk.study([100]))["y"][0, 0] == pytest.approx(1)


def test_a_dose_in_moles_is_as_accurate_as_one_in_milligrams():
    model = pk.from_equations(ORAL, ka=1.0, CL=1.0, V=10.0)
    result = pk.simulate(model, pk.study(TIMES[:8], pk.Dose(1e-10)), solver=pk.Solver("fused"))
    np.testing.assert_allclose(result["cp"][0], oral(TIMES[:8], dose=1e-10), rtol=1e-5)


def test_a_subject_that_fails_changes_no_other():
    text = TURNOVER + "d/dt(z) = growth * z^2; z(0) = 1; alag(depot) = lag"
    data = pk.study(TIMES, pk.Dose(100), subjects=40)

    def run(**changed):
        values = {name: np.full(40, value) for name, value in (TYPICAL | {"growth": 1e-3, "lag": 0.5}).items()}
        values["CL"] *= np.linspace(0.5, 2, 40)
        for name, (subject, value) in changed.items():
            values[name][subject] = value
        return pk.simulate(pk.from_equations(text, **{name: pk.per_subject(v) for name, v in values.items()}), data)

    sound, broken = run(), run(ka=(3, np.nan), growth=(17, 1.0), lag=(20, -1.0))
    assert broken.way == "fused"
    assert list(broken.status[[3, 17, 20]]) == [pk.Status.BAD_PARAMETER, pk.Status.BLEW_UP, pk.Status.BAD_DOSE]
    assert np.isnan(broken["R"][[3, 17, 20]]).all()
    others = np.setdiff1d(range(40), [3, 17, 20])
    np.testing.assert_array_equal(broken["R"][others], sound["R"][others])
    assert any("subject 18" in warning and "blows up" in warning for warning in broken.warnings)


@pytest.mark.parametrize("way", ["exact", "diffrax"])
def test_the_other_ways_report_failure_too(way):
    model = pk.from_equations("d/dt(y) = k * y; y(0) = 1", k=pk.per_subject([-0.1, np.nan, 1e3]))
    result = pk.simulate(model, pk.study([10], subjects=3), solver=pk.Solver(way))
    assert list(result.status) == [pk.Status.OK, pk.Status.BAD_PARAMETER, pk.Status.BLEW_UP]
    np.testing.assert_allclose(result["y"][:, 0], [np.exp(-1), np.nan, np.nan], rtol=1e-5)


def test_a_stiff_subject_moves_to_an_implicit_solver():
    kout = [0.05, 1e5, 0.5]
    model = pk.from_equations(TURNOVER, **TYPICAL | {"kout": pk.per_subject(kout)})
    data = pk.study(TIMES, pk.Dose(100), subjects=3)
    expected = [
        integrate(turnover_rates(**TYPICAL | {"kout": k}), [100, 0, 100], TIMES, method="LSODA", rtol=1e-10)[:, 2]
        for k in kout
    ]
    for solver, way in (
        (None, "fused, then stiff for 1 subject"),
        (pk.Solver("diffrax", max_steps=2000), "diffrax, then diffrax implicit for 1 subject"),
        (pk.Solver(method=diffrax.Kvaerno3()), "diffrax implicit"),
    ):
        result = pk.simulate(model, data, solver=solver)
        assert result.way == way
        np.testing.assert_allclose(result["R"], expected, rtol=1e-5)
    stalled = pk.simulate(model, data, solver=pk.Solver("fused", max_steps=2000))
    assert list(stalled.status) == [0, pk.Status.TOO_MANY_STEPS, 0]


def test_the_stiff_way_follows_a_forcing_in_time():
    model = pk.from_equations("d/dt(y) = -k * (y - sin(t)) + cos(t)", k=pk.per_subject([1.0, 1e6]))
    result = pk.simulate(model, pk.study(np.arange(10), subjects=2), solver=pk.Solver("stiff", max_steps=200))
    np.testing.assert_allclose(result["y"], [np.sin(np.arange(10))] * 2, atol=2e-6)


def test_results_do_not_depend_on_cores_order_or_company():
    rng = np.random.default_rng(5)
    table, model = random_schedule(rng, 150), pk.from_equations(TURNOVER, **TYPICAL)
    long = pd.DataFrame({"ID": -1, "TIME": np.arange(300.0), "EVID": 0}).reindex(columns=table.columns, fill_value=0)
    shuffled = pd.concat([long, *(table[table["ID"] == i] for i in rng.permutation(150))])

    def by_subject(table, cores):
        frame = pk.simulate(model, pk.read_data(table), cores=cores).to_frame()
        return frame[frame["id"] != "-1"].sort_values(["id", "time"])["R"].to_numpy()

    np.testing.assert_array_equal(by_subject(table, 1), by_subject(table, 2))
    np.testing.assert_allclose(by_subject(table, 1), by_subject(shuffled, 2), rtol=1e-11)


def test_a_very_ragged_study_is_split_without_changing_results():
    lengths = np.r_[1500, np.arange(400) % 7 + 1]
    times = np.concatenate([np.arange(n + 1) / 20 for n in lengths])
    table = {"ID": np.repeat(np.arange(401), lengths + 1), "TIME": times, "AMT": 100.0 * (times == 0)}
    frame = pk.simulate(pk.from_equations(ORAL, ka=1.0, CL=1.0, V=10.0), pk.read_data(table)).to_frame()
    np.testing.assert_allclose(frame["cp"], oral(times[times > 0]), rtol=1e-10)


def test_one_kernel_is_used_and_changes_no_result(monkeypatch, x64):
    data = pk.study(TIMES, pk.Dose(100, duration=2, interval=12, repeats=2), subjects=3)
    model = pk.from_equations(TURNOVER, **TYPICAL)

    def compiled():
        jax.clear_caches()
        lowered = jax.jit(lambda model: pk.simulate(model, data)["R"]).lower(model)
        return "xla_cpu_small_call" in lowered.as_text(), lowered.compile()(model)

    marked, with_kernel = compiled()
    monkeypatch.setattr(kernel, "_fits", lambda jaxpr: False)
    still_marked, without = compiled()
    assert marked == (jax.default_backend() == "cpu") and not still_marked
    np.testing.assert_allclose(with_kernel, without, rtol=1e-11)


def test_smooth_pulses_in_a_system_at_rest_are_not_skipped():
    text = "d/dt(a) = expit((t - 30) * 50) - expit((t - 30.5) * 50); d/dt(b) = exp(-((t - 77) / 0.01)^2)"
    result = pk.simulate(pk.from_equations(text + "; d/dt(c) = exp(-(t - 50) * (t - 50))"), pk.study([200]))
    np.testing.assert_allclose(np.ravel(result.values), [0.5, 0.01 * np.sqrt(np.pi), np.sqrt(np.pi)], rtol=1e-5)


def test_an_emptied_depot_does_not_make_a_model_stiff():
    result = pk.simulate(pk.from_equations(TURNOVER, **TYPICAL | {"ka": 1e6}), pk.study(TIMES, pk.Dose(100)))
    assert result.way == "fused"
    np.testing.assert_allclose(result["cp"][0], oral(TIMES, 1e6, 0.135, 8), rtol=1e-5)


def test_the_vectorised_logarithm_and_power_match_numpy(x64):
    x = np.r_[
        np.exp(np.random.default_rng(0).uniform(-700, 700, 1000)), 1 + np.linspace(-0.5, 1, 301), 0, -2, np.inf, np.nan
    ]
    with np.errstate(all="ignore"):
        np.testing.assert_allclose(elementary.log(x), np.log(x), rtol=1e-15)
        for y in (0.0, 0.7, -1.0, 1.0):
            np.testing.assert_allclose(elementary.power(x, y), x**y, rtol=1e-12)
