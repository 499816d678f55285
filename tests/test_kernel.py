"""The GPU kernel without a GPU: its body is interpreted on the CPU, and lowered for CUDA."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from reference import ORAL, TIMES, TURNOVER, TYPICAL, integrate, oral, random_schedule, turnover_rates, written_out

import jaxpkpd as pk
from jaxpkpd.batch import driver, place
from jaxpkpd.tracing.gpu import gpu_kernel

FIXED = {"cp": pk.LogNormal(pk.Parameter(0.1, fixed=True)), "R": pk.Normal(additive=pk.Parameter(3.0, fixed=True))}
PRIORS = {name: pk.Parameter(value, omega=0.3) for name, value in TYPICAL.items()}


def as_kernel():
    return pk.running(devices=jax.devices("cpu")[:1], kernel=True)


def study(subjects):
    model, design = pk.from_equations(TURNOVER, **PRIORS), pk.study(TIMES, pk.Dose(100), subjects=subjects)
    return model, pk.simulate(pk.virtual_population(model, design, seed=0), design, observe=FIXED, seed=0).to_data()


@pytest.mark.parametrize("way", ["fused", "stiff"])
def test_the_kernel_matches_scipy_on_ragged_schedules_in_two_blocks(way):
    table = random_schedule(np.random.default_rng(0), 140)
    model = pk.from_equations(TURNOVER.replace("cp / (IC50 + cp)", "cp^h / (IC50^h + cp^h)"), **TYPICAL, h=1.0)
    with as_kernel():
        found = pk.simulate(model, pk.read_data(table), solver=pk.Solver(way, rtol=1e-9))
    assert found.way == f"{way}; in one kernel on 1 CPU device" and not found.status.any()
    for subject in (0, 1, 127, 128, 139):
        times, doses = written_out(table[table["ID"] == subject])
        expected = integrate(turnover_rates(**TYPICAL), [0, 0, 100], times, doses)[:, 2]
        np.testing.assert_allclose(found["R"][subject, : len(times)], expected, rtol=1e-6)


def test_a_steady_state_with_a_lag_and_a_failed_neighbour():
    model = pk.from_equations(ORAL + "; alag(depot) = lag", ka=1.0, CL=1.0, V=10.0, lag=pk.per_subject([2, -1, 0.5]))
    with as_kernel():
        found = pk.simulate(model, pk.study([1, 7], pk.Dose(100, interval=12, steady_state=True), subjects=3))
    expected = [[oral(t - lag + 12 * np.arange(100)).sum() for t in (1, 7)] for lag in (2, 0.5)]
    assert "kernel" in found.way and list(found.status) == [0, pk.Status.BAD_DOSE, 0]
    np.testing.assert_allclose(found["cp"][::2], expected, rtol=1e-10)


def test_a_whole_fit_in_the_kernel_matches_xla():
    model, data = study(20)
    expected = pk.fit(model, data, observe=FIXED, starts=1, checks=False)
    with as_kernel():
        found = pk.fit(model, data, observe=FIXED, starts=1, checks=False)
    assert "in one kernel" in found.way and expected.way == "fused" and not found.status.any()
    np.testing.assert_allclose(found.entries, expected.entries, rtol=1e-8)
    np.testing.assert_array_equal(found.iterations, expected.iterations)


def test_the_kernel_runs_under_jit_and_grad(x64):
    def total(clearance):
        found = pk.simulate(pk.from_equations(ORAL, ka=1.0, CL=clearance, V=10.0), pk.study(TIMES, pk.Dose(100)))
        assert "kernel" in found.way
        return found["cp"].sum()

    with as_kernel():
        value, slope = jax.jit(jax.value_and_grad(total))(1.0)
    expected = oral(TIMES).sum(), (oral(TIMES, CL=1 + 1e-6) - oral(TIMES, CL=1 - 1e-6)).sum() / 2e-6
    assert (value, slope) == pytest.approx(expected, rel=1e-7)


def test_a_model_that_the_kernel_cannot_take_runs_by_xla_and_says_so():
    with as_kernel():
        found = pk.simulate(pk.from_equations("y = atan(t)"), pk.study([1.0]))
    assert "kernel" not in found.way and found["y"][0, 0] == pytest.approx(np.pi / 4)


FUNCTIONS = ["floor", "ceil", "sqrt", "log1p", "expm1", "isfinite", "tanh", "sign", "round", "sin", "cos", "exp2"]


def arithmetic(x, xp=jnp):
    return [*(getattr(xp, name)(x) for name in FUNCTIONS), x**-3, x**0.7, x**2.0, xp.where(x > 0, -1, 2) < 0]


def test_the_kernels_own_arithmetic_matches_numpy(x64):
    rng = np.random.default_rng(0)
    x = np.r_[0, 1, -1, 2.5, -0.5, np.inf, np.nan, rng.choice([-1, 1], 300) * 10 ** rng.uniform(-20, 3, 300)]
    with np.errstate(all="ignore"):
        for found, expected in zip(jax.jit(gpu_kernel(arithmetic, [True], True))(x), arithmetic(x, np), strict=True):
            np.testing.assert_allclose(found, expected, rtol=1e-13)


def for_cuda(function, *args):
    """The text of a program for a GPU."""
    unchecked = [jax.export.DisabledSafetyCheck.custom_call("mosaic_gpu_v2")]
    return jax.export.export(jax.jit(function), platforms=["cuda"], disabled_checks=unchecked)(*args).mlir_module()


def test_simulations_fits_and_all_the_arithmetic_lower_for_cuda(x64, monkeypatch):
    model, data = study(130)
    schedules = pk.read_data(random_schedule(np.random.default_rng(0), 130))
    steady = pk.study([1, 7], pk.Dose(100, interval=12, steady_state=True))
    monkeypatch.setattr(driver, "place_for", lambda *_: place.Place(tuple(jax.devices()), kernel=True))
    monkeypatch.setattr(jax, "default_backend", lambda: "gpu")
    with pk.running(kernel=True):
        programs = [
            for_cuda(lambda model: pk.simulate(model, schedules)["R"], model),
            for_cuda(lambda it: pk.simulate(it, steady)["cp"], pk.from_equations(ORAL, ka=1.0, CL=1.0, V=10.0)),
            for_cuda(lambda model: pk.fit(model, data, observe=FIXED, starts=1).entries, model),
            for_cuda(gpu_kernel(arithmetic, [True], False), np.ones(5)),
        ]
    assert [text.count("@mosaic_gpu") for text in programs] == [1] * 4
    assert "stablehlo.while" not in programs[0]  # no loop is left outside the kernel
