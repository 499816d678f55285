"""Starts, profiles, sandwich errors, the bootstrap, bands and comparisons."""

import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from reference import ORAL, TIMES, TURNOVER, TYPICAL, oral
from scipy import optimize, stats

import jaxpkpd as pk

T = np.array([0.25, 0.5, 1, 2, 3, 4, 6, 8, 12, 16])
LINE = pk.from_equations("y = a + b * t; at_ten = a + 10 * b", a=0.0, b=-1.0)
Y = 3 + 0.5 * T + np.random.default_rng(0).standard_normal((6, len(T)))
DESIGN = np.vander(T, 2, True)
ESTIMATED, KNOWN = {"y": pk.Normal(additive=1.0)}, {"y": pk.Normal(additive=pk.Parameter(0.5, fixed=True))}


def table_of(values):
    values = np.atleast_2d(values)
    return pk.read_data(
        {"ID": np.repeat(np.arange(len(values)), len(T)), "TIME": np.tile(T, len(values)), "DV": values.ravel()}
    )


NIST = {
    "Rat42": "y = b1 / (1 + exp(b2 - b3 * next(x)))",
    "Rat43": "y = b1 / (1 + exp(b2 - b3 * next(x)))^(1 / b4)",
    "BoxBOD": "y = b1 * (1 - exp(-b2 * next(x)))",
}


@pytest.mark.parametrize("start", ["start1", "start2"])
@pytest.mark.parametrize("name", NIST)
def test_nist_certified_values(name, start, shared):
    folder = shared / "reference/dose_response"
    certified = pd.read_csv(folder / "nist_certified.csv").query("dataset == @name and quantity != 'rss'")
    data = pk.read_data(pd.read_csv(folder / f"nist_{name.lower()}.csv").assign(TIME=lambda it: it["x"]))
    fit = pk.fit(
        pk.from_equations(NIST[name], **dict(zip(certified["quantity"], certified[start]))), data, observe=ESTIMATED
    )
    np.testing.assert_allclose(fit.entries[0, :-1], certified["certified"], rtol=5e-7)
    np.testing.assert_allclose(fit.entry_se[0, :-1], certified["certified_sd"], rtol=5e-7)


def test_flip_flop_absorption_is_found_and_the_users_side_is_kept():
    data = pk.read_data({"TIME": T, "DV": oral(T) + 0.1 * np.sin(9 * T)}, doses=[pk.Dose(100)])
    observe = {"cp": pk.Normal(additive=pk.Parameter(0.1, fixed=True))}
    fit = pk.fit(pk.from_equations(ORAL, ka=2.0, CL=2.0, V=8.0), data, observe=observe)
    first, second = (row for _, row in fit.optima().iterrows())
    assert fit["ka"][0] == pytest.approx(first["ka"]) == pytest.approx(1, rel=0.1)
    assert second["ka"] == pytest.approx(first["CL"] / first["V"], rel=1e-4) and second["excess"] < 1e-6
    assert any("depends on the start" in warning for warning in fit.warnings)
    settled = pk.fit(pk.from_equations(ORAL, ka=pk.Parameter(2.0, omega=0.5), CL=2.0, V=8.0), data, observe=observe)
    assert settled.warnings == []


@pytest.mark.parametrize("method", ["individual", "pooled"])
def test_more_starts_escape_a_local_optimum(method):
    model, data = pk.from_equations("y = 5 * sin(w * t)", w=0.25), table_of([5 * np.sin(0.9 * T)] * 2)
    one, many = (pk.fit(model, data, observe=KNOWN, method=method, starts=starts) for starts in (1, 60))
    assert abs(one["w"][0] - 0.9) > 0.3
    np.testing.assert_allclose(many["w"], 0.9)


def test_a_library_model_finds_its_own_starting_values():
    pieces, observe = (
        ("first_order_absorption", "inhibit_production"),
        {"cp": pk.LogNormal(0.05), "R": pk.Normal(additive=0.002)},
    )
    truth = {"ka": 30.0, "CL": 4000.0, "V": 9000.0, "kout": 1.5, "R0": 0.1, "Imax": 0.8, "IC50": 2e-4}  # days, mL and g
    design = pk.study(TIMES / 12, pk.Dose(5), subjects=3)
    data = pk.simulate(pk.library(*pieces, **truth), design, observe=observe, seed=0).to_data()
    guessed = pk.fit(pk.library(*pieces, kout=pk.Parameter(shared=True)), data, observe=observe, starts=1)
    informed = pk.fit(
        pk.library(
            *pieces, **truth | {"kout": pk.Parameter(1.5, shared=True), "Imax": pk.Parameter(0.8, lower=0, upper=1)}
        ),
        data,
        observe=observe,
        starts=1,
    )
    for name in truth:
        np.testing.assert_allclose(guessed[name], informed[name], rtol=1e-3)
    np.testing.assert_allclose(pk.simulate(guessed.model, design)["R"], guessed.predicted[1][:, 1:], rtol=1e-5)
    with pytest.raises(pk.ModelError, match="need values: ka"):
        pk.simulate(pk.library(*pieces), design)


def test_profile_of_a_bounded_mean():
    model = pk.from_equations("y = mean", mean=pk.Parameter(7.0, lower=6, upper=10))
    found = pk.profile(
        pk.fit(model, pk.read_data({"ID": [1, 2], "TIME": 0, "DV": [8, 9.5]}), observe=KNOWN), ["mean"]
    ).to_frame()
    np.testing.assert_allclose(found[["lower", "upper"]], [[7.020018, 8.979982], [8.520018, 10]], atol=5e-7)
    assert list(found["status"]) == ["ok", "ends at its bound above"]


def test_profiles_of_a_line_are_the_exact_t_and_chi_square_intervals():
    fit = pk.fit(LINE, table_of(Y[:2]), observe=ESTIMATED)
    found, wald = pk.profile(fit).to_frame(), fit.to_frame()
    sd = (wald["parameter"] == "additive(y)").to_numpy()
    np.testing.assert_allclose(found[["lower", "upper"]][~sd], wald[["lower", "upper"]][~sd], rtol=1e-5)
    exact = np.outer(wald["estimate"][sd], np.sqrt(10 / stats.chi2.ppf([0.975, 0.025], 8)))
    np.testing.assert_allclose(found[["lower", "upper"]][sd], exact, rtol=1e-5)


def test_profile_of_a_nonlinear_model_and_an_open_interval():
    y = [20 * T / (4 + T) + 0.5 * np.sin(9 * T), 0.5 * T + 0.5 * np.sin(9 * T) - 0.002 * T**2]
    model = pk.from_equations("y = top * t / (half + t); slope = top / half", top=10.0, half=2.0)
    found = pk.profile(pk.fit(model, table_of(y), observe=KNOWN)).to_frame().set_index(["id", "parameter"])

    def least(values, shape):
        return optimize.minimize_scalar(
            lambda u: np.sum((shape(np.exp(u)) - values) ** 2) / 0.25, bounds=(-5, 25), options={"xatol": 1e-9}
        ).fun

    shapes = {
        "top": lambda top: lambda half: top * T / (half + T),
        "half": lambda half: lambda top: top * T / (half + T),
        "slope": lambda slope: lambda half: slope * half * T / (half + T),
    }
    for (subject, name), row in found.iterrows():
        values, is_open = y[int(subject)], subject == "1" and name != "slope"
        assert row["status"] == ("open above" if is_open else "ok") and np.isinf(row["upper"]) == is_open
        for limit in [row["lower"]] if is_open else row[["lower", "upper"]]:
            assert least(values, shapes[name](limit)) - least(values, shapes[name](row["estimate"])) == pytest.approx(
                3.841459, abs=2e-3
            )


def test_profiles_in_a_joint_fit():
    model = pk.from_equations("y = a + b * t", a=0.0, b=pk.Parameter(-1.0, shared=True))
    fit = pk.fit(model, table_of(Y[:3]), observe={"y": pk.Normal(additive=pk.Parameter(1.0, shared=True))})
    assert list(pk.profile(fit).to_frame()["parameter"]) == ["b", "additive(y)"]
    wald = fit.to_frame().query("parameter != 'additive(y)'")
    np.testing.assert_allclose(
        pk.profile(fit, ["a", "b"]).to_frame()[["lower", "upper"]], wald[["lower", "upper"]], rtol=1e-5
    )


def test_sandwich_errors_by_observation_and_by_subject():
    bread = np.linalg.inv(DESIGN.T @ DESIGN)
    single = pk.fit(LINE, table_of(Y[0]), observe=ESTIMATED, information="sandwich")
    scores = DESIGN * (Y[0] - DESIGN @ single.entries[0, :2])[:, None]
    np.testing.assert_allclose(single.covariance[0, :2, :2], bread @ scores.T @ scores @ bread * 10 / 8)
    pooled = pk.fit(LINE, table_of(Y), observe=ESTIMATED, information="sandwich", method="pooled")
    scores = (Y - DESIGN @ pooled.entries[0, :2]) @ DESIGN
    np.testing.assert_allclose(pooled.covariance[0, :2, :2], bread @ scores.T @ scores @ bread / 36 * 6 / 5)


def test_the_delta_method_for_a_function():
    fit = pk.fit(LINE, table_of(Y[:2]), observe=ESTIMATED)
    derived = fit.derive(lambda p: jnp.exp(p["a"] + 10 * p["b"]))
    np.testing.assert_allclose(derived["se"], np.exp(fit["at_ten"]) * fit.se["at_ten"])


@pytest.mark.parametrize(
    ("kind", "method"), [("parametric", "individual"), ("residual", "individual"), ("parametric", "pooled")]
)
def test_the_bootstrap_of_a_line_gives_its_standard_errors(kind, method):
    fit = pk.fit(LINE, table_of(Y[:2]), observe=ESTIMATED, method=method)
    found, wald = pk.bootstrap(fit, 2000, kind=kind, seed=1).to_frame(), fit.to_frame()
    linear = wald["parameter"] != "additive(y)"
    np.testing.assert_allclose(found["se"][linear], wald["se"][linear], rtol=0.05)
    np.testing.assert_allclose((found["upper"] - found["lower"])[linear], 3.92 * wald["se"][linear], rtol=0.07)
    assert not found["failed"].any()


def test_bands_of_a_line_are_the_textbook_ones():
    fit, times = pk.fit(LINE, table_of(Y[:2]), observe=ESTIMATED), np.array([0, 1, 7.5, 30])
    bands, rows = fit.bands(times).query("id == '1'"), np.vander(times, 2, True)
    leverage = np.sum(rows @ np.linalg.inv(DESIGN.T @ DESIGN) * rows, axis=1)
    reach = stats.t.ppf(0.975, 8) * fit["additive(y)"][1] * np.sqrt(10 / 8)
    np.testing.assert_allclose(bands["predicted"], rows @ fit.entries[1, :2])
    np.testing.assert_allclose(bands["upper"] - bands["predicted"], reach * np.sqrt(leverage), rtol=1e-6)
    np.testing.assert_allclose(bands["predicted"] - bands["prediction_lower"], reach * np.sqrt(1 + leverage), rtol=1e-6)


def test_the_fine_curve_passes_through_the_predictions_in_every_period():
    table = {
        "TIME": [1, 5, 13, 20, 2, 9],
        "leg": [*"aaaabb"],
        "DV": [6, 7, 9, 8, 7, 5],
        "WT": [70, 75, None, 80, 60, 65],
    }
    data = pk.read_data(table, restart="leg", doses=[pk.Dose(100, interval=12, repeats=1)])
    fit = pk.fit(pk.from_equations(ORAL + "; CL = linear(WT) / 70; ka = 1", V=8.0), data, observe={"cp": KNOWN["y"]})
    curve = fit.bands().set_index(["period", "time"])["predicted"]
    np.testing.assert_allclose(
        curve[list(zip([1, 1, 1, 1, 2, 2], table["TIME"]))], fit.predictions()["predicted"], rtol=1e-5
    )


def test_comparing_nested_fits():
    flat, sloped = (
        pk.fit(it, table_of(Y[:2]), observe=KNOWN) for it in (pk.from_equations("y = a + 0 * t", a=0.0), LINE)
    )
    table = pk.compare(sloped=sloped, flat=flat)
    gain = sum(np.sum((y - y.mean()) ** 2) - np.linalg.lstsq(DESIGN, y)[1][0] for y in Y[:2]) / 0.25
    assert list(table.index) == ["flat", "sloped"] and list(table["parameters"]) == [2, 4]
    np.testing.assert_allclose(table.loc["sloped", ["statistic", "df", "p"]], [gain, 2, stats.chi2.sf(gain, 2)])
    np.testing.assert_allclose(table[["aic", "bic"]].diff().iloc[1], [4 - gain, 2 * np.log(20) - gain])
    with pytest.raises(pk.InputError, match="different observations"):
        pk.compare(one=flat, other=pk.fit(LINE, table_of(Y[2:4]), observe=KNOWN))


def test_the_initial_condition_is_checked_by_estimating_it():
    observe = {
        "cp": pk.LogNormal(pk.Parameter(0.1, fixed=True)),
        "R": pk.Normal(additive=pk.Parameter(2.0, fixed=True)),
    }
    free = TURNOVER.replace("R(0) = R0", "R(0) = first")
    truth = pk.from_equations(free, **TYPICAL, first=pk.per_subject([100, 60]))
    data = pk.simulate(
        truth, pk.study([*TIMES, 240, 300, 400], pk.Dose(100), subjects=2), observe=observe, seed=2
    ).to_data()
    assumed = pk.fit(pk.from_equations(TURNOVER, **TYPICAL), data, observe=observe, starts=1)
    (warning,) = (it for it in assumed.warnings if "initial condition" in it)
    assert warning.startswith("subject 2: ") and "R0" in warning
    released = pk.fit(pk.from_equations(free, **TYPICAL, first=90.0), data, observe=observe, starts=1)
    assert released.warnings == []
    moved = np.log(released["R0"][1] / assumed["R0"][1]) / (assumed.se["R0"][1] / assumed["R0"][1])
    assert assumed.baseline_shift[1, 3] == pytest.approx(moved, rel=1e-2)


def test_a_profile_goes_on_after_another_parameter_has_run_off():
    """Below a top of about 9 the best `k` is infinite, and the model is a constant."""
    y = 10 * (1 - np.exp(-6 * T)) + np.sin(9 * T)
    observe = {"y": pk.Normal(additive=pk.Parameter(3.0, fixed=True))}
    fit = pk.fit(pk.from_equations("y = top * k^8 * t / (1 + k^8 * t)", top=9.0, k=1.5), table_of(y), observe=observe)
    found = pk.profile(fit, ["top"], level=0.9999).to_frame().iloc[0]
    rise = np.sum((y - found["lower"]) ** 2 - (y - fit.predicted[0][0]) ** 2) / 9
    assert found["status"] == "ok" and rise == pytest.approx(stats.chi2.ppf(0.9999, 1), abs=0.01)


def test_a_poor_optimum_does_not_hide_a_collapsed_sd():
    fit = pk.fit(pk.from_equations("y = 5 * sin(w * t)", w=0.89), table_of(5 * np.sin(0.9 * T)), observe=ESTIMATED)
    assert fit.status[0] == pk.Status.SD_COLLAPSED
