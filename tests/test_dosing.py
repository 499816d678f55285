"""The meaning of dose records."""

import tomllib

import numpy as np
import pandas as pd
import pytest
from reference import ORAL, TURNOVER, TYPICAL, oral, random_schedule, written_out

import jaxpkpd as pk

WAYS = ["auto", "fused", "stiff", "diffrax"]
BOLUS = "d/dt(central) = -0.1 * central"


def central(columns, extra="", **parameters):
    return pk.simulate(pk.from_equations(f"{BOLUS}; {extra}", **parameters), pk.read_data(columns))["central"][0]


@pytest.mark.parametrize("way", WAYS)
def test_nonmem_dosing_scenarios(way, shared):
    text = ORAL + "; CP = 1000 * cp; alag(central) = LAGT; f(central) = BIOAV; dur(central) = DUR2"
    folder = shared / "reference/dosing"
    solver = pk.Solver() if way == "auto" else pk.Solver(way, rtol=1e-8, atol=1e-12)
    result = pk.simulate(
        pk.from_equations(text, ka=1.5, CL=1.1, V=20), pk.read_data(folder / "1001.csv"), solver=solver
    )
    assert_printed(result.to_frame()["CP"], folder, "1001")


@pytest.mark.parametrize("way", WAYS)
def test_nonmem_time_varying_covariate(way, shared):
    model = pk.from_equations(ORAL + "; conc = 1000 * cp; CL = 1.1 * (WT / 70)^0.75", ka=1.5, V=20)
    result = pk.simulate(model, pk.read_data(shared / "reference/dosing/2001.csv"), solver=pk.Solver(way, rtol=1e-8))
    assert_printed(result.to_frame()["conc"], shared / "reference/dosing", "2001")


def assert_printed(ours, folder, name):
    """Within half a unit of NONMEM's fifth digit, and a hundredth more for values that round either way."""
    theirs = pd.read_csv(folder / f"{name}-nm.csv")["CP"][pd.read_csv(folder / f"{name}.csv")["evid"] == 0].to_numpy()
    unit = 10 ** (np.floor(np.log10(np.maximum(theirs, 1e-300))) - 4)
    assert np.max(abs(ours - theirs) / unit) < 0.51


@pytest.mark.parametrize("way", WAYS)
def test_cases_that_have_gone_wrong_elsewhere(way, shared):
    config, table = tomllib.loads((shared / "cases/dosing.toml").read_text()), pd.read_csv(shared / "cases/dosing.csv")
    model = pk.from_equations(config["model"]["equations"], **config["parameters"])
    result = pk.simulate(model, pk.read_data(shared / "cases/dosing.csv"), solver=pk.Solver(way))
    np.testing.assert_allclose(
        result.to_frame()["C"], table["EXPECTED"][table["EVID"] == 0].astype(float), rtol=1e-6, atol=1e-12
    )


def test_records_at_one_time_act_in_file_order():
    np.testing.assert_allclose(central({"TIME": [0, 0, 0], "AMT": [0, 100, 0]}), [0, 100])


def test_a_row_with_an_amount_and_a_value_is_an_observation_and_then_a_dose():
    found = central({"TIME": [0, 10, 10], "AMT": [100, 100, 0], "DV": [0, 35, 130]})
    np.testing.assert_allclose(found, [100 / np.e, 100 + 100 / np.e])


@pytest.mark.parametrize("interval", [12, 0.1, 1 / 3])
def test_a_sample_at_a_repeat_is_a_trough_but_sees_a_lagged_dose(interval):
    def sampled(lag):
        times = np.round(0.7 + lag + interval * np.arange(1, 31), 15)
        rows = {"TIME": [0.7, *times], "AMT": [100] + [0] * 30, "II": interval, "ADDL": 40}
        return central(rows, "alag(central) = lag", lag=lag)

    decay = np.exp(-0.1 * interval)
    troughs = 100 * decay * (1 - decay ** np.arange(1, 31)) / (1 - decay)
    np.testing.assert_allclose(sampled(0.0), troughs)
    np.testing.assert_allclose(sampled(0.2), troughs + 100)


def test_bioavailability_changes_the_duration_of_a_given_rate_and_the_rate_of_a_given_duration():
    def at_two(**columns):
        return central(
            {"TIME": [0, 2], "AMT": [100, 0]} | columns, "f(central) = 0.5; dur(central) = 4; rate(central) = 10"
        )[0]

    def infused(rate, duration):
        return rate / 0.1 * (1 - np.exp(-0.1 * min(duration, 2))) * np.exp(-0.1 * max(2 - duration, 0))

    found = [
        at_two(RATE=[50, 0]),
        at_two(DUR=[1.5, 0]),
        at_two(RATE=[-2, 0]),
        at_two(RATE=[-1, 0]),
        at_two(RATE=[0, 0]),
    ]
    np.testing.assert_allclose(
        found, [infused(50, 1), infused(50 / 1.5, 1.5), infused(12.5, 4), infused(10, 5), 50 * np.exp(-0.2)]
    )


def test_a_reset_restores_initial_values_and_drops_pending_doses():
    rows = {"TIME": [0, 5, 0, 30], "EVID": [1, 0, 3, 0], "AMT": [100, 0, 0, 0], "RATE": 10, "II": 8, "ADDL": 9}
    assert central(rows, "central(0) = 7")[1] == pytest.approx(7 * np.exp(-3))


def test_a_study_starts_at_its_first_dose_but_a_plain_table_at_zero():
    model = pk.from_equations(BOLUS + "; central(0) = 1")

    def last(rows, **options):
        return pk.simulate(model, pk.read_data(rows, **options))["central"][0, -1]

    found = [
        last({"TIME": [5, 15], "AMT": [1, 0]}),
        last({"TIME": [5, 15]}),
        last({"TIME": [-5, 15]}),
        last({"TIME": [5, 15]}, start=3),
    ]
    np.testing.assert_allclose(found, [2 * np.exp(-1), np.exp(-1.5), np.exp(-2), np.exp(-1.2)])


def test_repeats_equal_written_out_doses_and_doses_superpose():
    table = random_schedule(np.random.default_rng(1), 10)
    model = pk.from_equations(ORAL + "; alag(depot) = 7.5", ka=1.0, CL=1.0, V=10.0)
    rows = []
    for subject, own in table.groupby("ID"):
        times, doses = written_out(own)
        for part, chosen in enumerate((doses, doses[::2], doses[1::2])):
            events = [(t, 0, 1, 0) for t in times] + [(t, amount, i + 1, duration) for t, i, amount, duration in chosen]
            rows += [(f"{subject}/{part}", *event) for event in sorted(events)]
    repeated = pk.simulate(model, pk.read_data(table))["cp"]
    single = pk.simulate(model, pk.read_data(pd.DataFrame(rows, columns=["ID", "TIME", "AMT", "CMT", "DUR"])))["cp"]
    np.testing.assert_allclose(repeated, single[0::3], rtol=1e-10)
    np.testing.assert_allclose(repeated, single[1::3] + single[2::3], rtol=1e-10)


def test_a_great_many_repeats():
    data = pk.study([99_999.5], pk.Dose(1, interval=1, repeats=99_999))
    assert pk.simulate(pk.from_equations(BOLUS), data)["central"][0, 0] == pytest.approx(
        np.exp(-0.05) / (1 - np.exp(-0.1))
    )


@pytest.mark.parametrize(
    "text",
    [
        ORAL + "; d/dt(auc) = cp",
        ORAL.replace("CL * cp", "40 * CL * cp / (3 + cp)") + "; d/dt(R) = 0.1 * (100 / (1 + cp) - R); R(0) = 100",
    ],
    ids=["linear", "nonlinear"],
)
def test_steady_state_equals_many_doses(text):
    rng = np.random.default_rng(2)
    groups = {
        "tau": rng.uniform(6, 24, 12).round(1),
        "hours": rng.choice([0, 0, 2, 30], 12),  # some infusions outlast the interval
        "lag": rng.choice([0, 1.5, 27], 12),  # as do some lags
    }
    model = pk.from_equations(text + "; alag(depot) = lag", ka=0.7, CL=1.0, V=10.0)
    times, dose = np.array([0.01, 1, 5, 20, 50]), {"duration": "hours", "interval": "tau"}
    steady = pk.simulate(model, pk.study(times, pk.Dose(100, steady_state=True, repeats=1, **dose), groups=groups))
    groups["begin"] = -200 * groups["tau"]
    explicit = pk.simulate(model, pk.study(times, pk.Dose(100, "begin", repeats=201, **dose), groups=groups))
    for name in set(steady.names) - {"auc"}:
        np.testing.assert_allclose(steady[name], explicit[name], rtol=1e-5, atol=1e-7)


def test_steady_state_two_adds_and_a_constant_infusion_ends_at_its_record():
    peak = 100 / (1 - np.exp(-1.2))
    added = central({"TIME": [0, 6, 6], "AMT": [100, 50, 0], "II": [12, 12, 0], "SS": [1, 2, 0]})
    replaced = central({"TIME": [0, 6, 6], "AMT": [100, 50, 0], "II": [12, 12, 0], "SS": [1, 1, 0]})
    constant = central({"TIME": [0, 10], "AMT": 0, "RATE": [5, 0], "SS": [1, 0]})
    np.testing.assert_allclose([*added, *replaced, *constant], [peak * (np.exp(-0.6) + 0.5), peak / 2, 50 / np.e])


def test_no_steady_state_above_what_can_be_eliminated():
    model = pk.from_equations("d/dt(central) = -10 * central / (5 + central)")
    result = pk.simulate(model, pk.study([1], pk.Dose("mg", interval=12, steady_state=True), groups={"mg": [119, 121]}))
    assert list(result.status) == [pk.Status.OK, pk.Status.NO_STEADY_STATE]
    # Over a cycle that drops by the dose: 10 × 12 = dose + 5 log(peak / trough).
    trough = 119 / np.expm1(1 / 5)
    assert (
        pytest.approx(
            trough + 119 - result["central"][0, 0] + 5 * np.log((trough + 119) / result["central"][0, 0]), rel=1e-4
        )
        == 10
    )
    stuck = pk.simulate(
        pk.from_equations("d/dt(central) = 0"), pk.study([1], pk.Dose(1, interval=12, steady_state=True))
    )
    assert stuck.status[0] == pk.Status.NO_STEADY_STATE


def test_exposure_is_that_of_the_continuous_curve():
    model = pk.from_equations(ORAL + "; alag(depot) = 0.5", ka=pk.per_subject([1.0, 0.3, 20.0]), CL=1.0, V=10.0)
    found, ka = pk.simulate(model, pk.study([500], pk.Dose(100), subjects=3), exposure=["cp"]).exposure, model.ka
    peak_time = np.log(ka / 0.1) / (ka - 0.1)
    np.testing.assert_allclose(found["Tmax(cp)"], peak_time + 0.5, rtol=1e-7)
    np.testing.assert_allclose(found["Cmax(cp)"], oral(peak_time, ka), rtol=1e-9)
    np.testing.assert_allclose(found["AUC(cp)"], 100, rtol=1e-9)


def test_exposure_finds_peaks_between_records_and_at_corners():
    model = pk.from_equations(TURNOVER + "fall = R0 - R", **TYPICAL)
    doses = pk.Dose(100, compartment="central", duration=2, interval=24, repeats=2)
    found = pk.simulate(model, pk.study([200], doses), exposure=["cp", "fall"]).exposure
    dense = pk.simulate(model, pk.study(np.arange(20001) / 100, doses))
    for name in ("cp", "fall"):
        assert found[f"Cmax({name})"][0] == pytest.approx(dense[name].max(), rel=1e-5)
        assert found[f"Tmax({name})"][0] == pytest.approx(dense[name].argmax() / 100, abs=0.01)
        assert found[f"AUC({name})"][0] == pytest.approx(np.trapezoid(dense[name][0], dx=0.01), rel=1e-5)


def test_a_sample_at_a_steady_state_dose_of_a_design_is_its_trough():
    result = pk.simulate(
        pk.from_equations(BOLUS), pk.study([0, 2, 12, 24], pk.Dose(100, interval=12, repeats=1, steady_state=True))
    )
    np.testing.assert_allclose(result["central"][0], 100 / (1 - np.exp(-1.2)) * np.exp([-1.2, -0.2, -1.2, -1.2]))


def test_steady_state_with_filled_down_flags_idle_states_and_no_later_record():
    peak = 100 / (1 - np.exp(-1.2))
    rows = {"TIME": [0, 1, 2], "AMT": [100, 0, 0], "II": 12, "SS": 1, "DV": [None, 5, 4]}
    idle = "d/dt(side) = Q * (central - side); d/dt(urine) = 0.1 * central; d/dt(total) = urine"
    np.testing.assert_allclose(central(rows, idle, Q=0.0), peak * np.exp([-0.1, -0.2]))
    assert central({"TIME": [0, 0], "AMT": 0, "RATE": [5, 0], "SS": [1, 0]})[0] == pytest.approx(50)
