"""Equations in text, parameters, the library, and studies built without a file."""

import jax
import numpy as np
import pytest
from reference import ORAL, integrate, oral
from scipy import special, stats

import jaxpkpd as pk


def test_spellings_and_functions():
    model = pk.from_equations(
        """
        a = -b^2 + 2**-1 +   # a definition may come first, and a line may go on
            max(1, lambda, 0.5)
        b <- 3; c = 7 %% 4 + (t > 1 && !(b == 2)) + (t < 1 | b != 3)
        µ = hill(b, 2, 1.5) + expit(logit(0.25)) + pnorm(0) + cos(pi) + (-2)^b
        """,
        **{"lambda": 4.0},
    )
    result = pk.simulate(model, pk.study([2]))
    expected = [-4.5, 3, 4, 3**1.5 / (2**1.5 + 3**1.5) + 0.75 - 1 - 8]
    np.testing.assert_allclose([result[name][0, 0] for name in result.names], expected)


@pytest.mark.parametrize(
    ("text", "parameters", "message"),
    [
        ("", {}, "empty"),
        ("a = 1\nb = (2 *", {}, "line 2.*not a complete expression"),
        ("a = b; b = a", {}, "depends on itself"),
        ("a = 2 * t %% 24", {}, "R and C read"),
        ("a = 1; a = 2", {}, "set twice"),
        ("a = epx(1)", {}, 'did you mean "exp"'),
        ("a = exp(1, 2)", {}, "takes 1"),
        ("if (t > 1) a = 2", {}, "ifelse"),
        ("d/dt(a) = 1; alag(b) = 1", {}, '"b" has no d/dt line'),
        ("d/dt(a) = 1; a = 2", {}, r"a\(0\)"),
        ("d/dt(a) = 1; f(a) = a", {}, "cannot depend on the states"),
        ("a = k", {"K": 1}, 'K is not used.*did you mean "k"'),
        ("a = k; k = 1", {"k": 1}, "already give it a meaning"),
        ("a = k", {"k": [1, 2]}, "per_subject"),
        ("a = k", {"k": "fast"}, "not a number"),
        ("a = k", {"k": pk.Parameter(2, upper=1)}, "outside its bounds"),
        ("a = k", {"k": pk.Parameter(2, shared=True, omega=1)}, "prior instead of omega"),
        ("a = " + "-" * 5000 + "1", {}, "nested"),
        ("a = " + "1+" * 50_000 + "1", {}, "longer than"),
        ("a = __import__('os').system('true')", {}, "only numbers"),
        ("a = (1).real", {}, "only numbers"),
        ("a = [1][0]", {}, "only numbers"),
    ],
    ids=lambda value: value[:30] if isinstance(value, str) else "",
)
def test_bad_equations_are_refused(text, parameters, message):
    with pytest.raises(pk.ModelError, match=message):
        pk.from_equations(text, **parameters)


class Oral(pk.Model):
    ka: jax.Array
    CL: jax.Array

    def initial(self, covariates):
        return {"depot": 0.0, "central": 0.0}

    def rates(self, t, state, covariates):
        absorbed = self.ka * state["depot"]
        return {"central": absorbed - self.CL * state["central"] / covariates["V"], "depot": -absorbed}

    def outputs(self, t, state, covariates):
        return {"cp": state["central"] / covariates["V"]}

    def dosing(self, t, covariates):
        return {"depot": pk.Dosing(lag=0.5)}


def test_a_class_can_drive_a_library_response():
    response = {"R0": 100, "kout": 0.2, "Imax": 0.8, "IC50": 2}
    data = pk.study([1, 4, 12], pk.Dose(100), covariates={"V": 10})
    result = pk.simulate(pk.library("inhibit_loss", drive=Oral(1, 1), **response), data)
    expected = integrate(
        lambda t, y: 0.2 * (100 - (1 - 0.8 * oral(t - 0.5) / (2 + oral(t - 0.5))) * y), [100], [0.5, 1, 4, 12]
    )
    np.testing.assert_allclose(result["R"][0], expected[1:, 0], rtol=1e-5)


def peripheral(y, i, q, volume):
    return q * (y[0] / 10 - y[i] / volume)


def simeoni(y, c):
    growth = 0.1 * y[1] / (1 + (0.1 / 0.3 * sum(y[1:])) ** 20) ** 0.05
    return [-c, growth - 0.02 * c * y[1], 0.02 * c * y[1] - 0.4 * y[2], 0.4 * (y[2] - y[3]), 0.4 * (y[3] - y[4])]


# piece -> its parameters beside CL = 1 and V = 10, the initial state, and the textbook rates given c = central / V
TEXTBOOK = {
    "two_compartment": (
        {"Q": 2, "Vp": 30},
        [0, 0],
        lambda y, c: [-c - peripheral(y, 1, 2, 30), peripheral(y, 1, 2, 30)],
    ),
    "three_compartment": (
        {"Q": 2, "Vp": 30, "Q2": 0.3, "Vp2": 90},
        [0, 0, 0],
        lambda y, c: [
            -c - peripheral(y, 1, 2, 30) - peripheral(y, 2, 0.3, 90),
            peripheral(y, 1, 2, 30),
            peripheral(y, 2, 0.3, 90),
        ],
    ),
    "michaelis_menten": ({"Vmax": 4, "Km": 2}, [0], lambda y, c: [-c - 4 * c / (2 + c)]),
    "saturable_binding": (
        {"kon": 0.1, "koff": 0.05, "Bmax": 30},
        [0, 0],
        lambda y, c: [-c - (b := 0.1 * c * (30 - y[1]) - 0.05 * y[1]), b],
    ),
    "tmdd": (
        {"kon": 2, "koff": 0.1, "kint": 0.2, "kdeg": 0.3, "target0": 1.5},
        [0, 1.5, 0],
        lambda y, c: [-c - 10 * (b := 2 * c * y[1] - 0.1 * y[2]), 0.45 - 0.3 * y[1] - b, b - 0.2 * y[2]],
    ),
    "effect_compartment": ({"ke0": 0.3}, [0, 0], lambda y, c: [-c, 0.3 * (c - y[1])]),
    "precursor_pool": (
        {"R0": 10, "kout": 0.5, "kp": 0.1, "Emax": 3, "EC50": 2},
        [0, 50, 10],
        lambda y, c: [-c, 5 - (r := 0.1 * (1 + 3 * c / (2 + c)) * y[1]), r - 0.5 * y[2]],
    ),
    "friberg": (
        {"circ0": 5, "MTT": 40, "gamma": 0.17, "slope": 0.1},
        [0, 5, 5, 5, 5, 5],
        lambda y, c: [-c, 0.1 * y[1] * ((1 - 0.1 * c) * (5 / y[5]) ** 0.17 - 1), *(0.1 * (y[1:5] - y[2:]))],
    ),
    "simeoni": ({"lambda0": 0.1, "lambda1": 0.3, "k1": 0.4, "k2": 0.02, "w0": 0.5}, [0, 0.5, 0, 0, 0], simeoni),
}
SAMPLES = [0.5, 3, 12, 48]


@pytest.mark.parametrize("piece", TEXTBOOK)
def test_library_pieces_follow_their_textbook_equations(piece):
    parameters, start, rates = TEXTBOOK[piece]
    result = pk.simulate(
        pk.library("linear_elimination", piece, CL=1, V=10, **parameters), pk.study(SAMPLES, pk.Dose(100))
    )
    expected = integrate(lambda t, y: np.array(rates(y, y[0] / 10)), start, SAMPLES, [(0, 0, 100, 0)])
    np.testing.assert_allclose(np.stack(result.values[: len(start)], axis=-1)[0], expected, rtol=1e-5, atol=1e-7)


def test_absorption_pieces_and_the_direct_effect():
    data, t, pk_values = pk.study(SAMPLES, pk.Dose(100)), np.array(SAMPLES), {"CL": 1, "V": 10}
    zero = pk.simulate(pk.library("zero_order_absorption", "emax", D=4, E0=1, Emax=-2, EC50=3, **pk_values), data)
    cp = 25 * (1 - np.exp(-0.1 * np.minimum(t, 4))) * np.exp(-0.1 * np.maximum(t - 4, 0))
    np.testing.assert_allclose(zero["effect"][0], 1 - 2 * cp / (3 + cp))
    transit = pk.simulate(pk.library("transit_absorption", transits=3, ktr=2, equations="ka = ktr", **pk_values), data)
    np.testing.assert_allclose(transit["cp"][0], 10 * np.exp(-0.1 * t) * (2 / 1.9) ** 4 * special.gammainc(4, 1.9 * t))


def test_quasi_steady_state_is_the_limit_of_fast_binding():
    common, data = {"CL": 1, "V": 10, "kint": 0.2, "kdeg": 0.3, "target0": 1.5}, pk.study(SAMPLES, pk.Dose(100))
    full = pk.simulate(pk.library("tmdd", kon=1e6, koff=5e5, **common), data)
    np.testing.assert_allclose(
        pk.simulate(pk.library("tmdd_qss", Kss=0.5, **common), data)["cp"], full["cp"], rtol=1e-4
    )


def test_bad_compositions_are_refused():
    for names, message in (
        (["emx"], 'did you mean "emax"'),
        (["emax"], "needs a concentration"),
        (["tmdd", "tmdd_qss"], "same role"),
    ):
        with pytest.raises(pk.ModelError, match=message):
            pk.library(*names)


def test_a_virtual_population_varies_on_each_parameters_own_scale():
    settings = {
        "a": pk.Parameter(2.0, omega=0.3),
        "b": pk.Parameter(0.8, lower=0, upper=1, omega=0.5),
        "c": pk.Parameter(-3.0, omega=2),
        "d": pk.Parameter(1.0, upper=1.5, omega=1),
    }
    model = pk.virtual_population(pk.from_equations("y = a + b + c + d + e", **settings, e=1.0), 4000, seed=1)
    cut = stats.truncnorm(-np.inf, np.log(1.5))
    z = (
        np.log(model.a / 2) / 0.3,
        (special.logit(model.b) - np.log(4)) / 0.5,
        (model.c + 3) / 2,
        stats.norm.ppf(cut.cdf(np.log(model.d))),
    )
    assert min(stats.kstest(each, "norm").pvalue for each in z) > 0.01
    np.testing.assert_allclose(np.corrcoef(z), np.eye(4), atol=0.06)
    assert model.e == 1


def test_dose_groups_and_residual_error():
    data = pk.study([2, 8], pk.Dose("mg"), subjects=1500, groups={"mg": [0, 100]}, covariates={"V": 10})
    observe = {"cp": pk.Normal(additive=0.3, proportional=0.1)}
    result = pk.simulate(pk.from_equations(ORAL, ka=1, CL=1), data, observe=observe, seed=4)
    assert data.ids[1499:1501] == ["0-1500", "100-1"]
    np.testing.assert_allclose(result["cp"][[0, -1]], [[0, 0], oral(np.array([2, 8]))])
    z = (result["observed(cp)"] - result["cp"]) / np.hypot(0.3, 0.1 * result["cp"])
    assert stats.kstest(z.ravel(), "norm").pvalue > 0.01
    with pytest.raises(pk.InputError, match="seed"):
        pk.simulate(pk.from_equations(ORAL, ka=1, CL=1), data, observe=observe)


def test_quoted_text_neither_ends_nor_continues_a_statement():
    model = pk.from_equations('a = (arm == "x; (y #1\\n") * `dose #`\nb = 2')
    data = pk.study([1], groups={"arm": ["x; (y #1\\n", "z"], "dose #": [5, 7]})
    assert pk.simulate(model, data)["a"].tolist() == [[5], [0]]
