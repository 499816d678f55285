"""Population fits against what NONMEM and Monolix print for public studies."""

import numpy as np
import pandas as pd
import pytest
from scipy import special

import jaxpkpd as pk


@pytest.fixture
def table(shared):
    return lambda name: pd.read_csv(shared / "reference" / "population" / f"{name}.csv")


def varying(value, variance, **settings):
    return pk.Parameter(value, omega=variance**0.5, **settings)


def test_phenobarbital_is_nonmems_to_the_last_column(table):
    model = pk.from_equations(
        "d/dt(central) = -CL * WGT * cp; cp = central / (V * WGT * (1 + apgar * (APGR < 5)))",
        CL=varying(0.00469307, 0.0309626),
        V=varying(1.00916, 0.031128),
        apgar=pk.Parameter(0.1, lower=-0.99),
    )
    data, observe = pk.read_data(table("pheno")), {"cp": pk.Normal(proportional=0.0130865**0.5)}
    assert pk.fit_population(model, data, observe=observe, max_iterations=0).ofv == pytest.approx(587.366441, abs=1e-4)
    fit = pk.fit_population(model, data, observe=observe)
    assert fit.ofv == pytest.approx(586.276056, abs=1e-4) and not fit.warnings

    # NONMEM's last three are variances.
    sds = np.array(list(fit.estimates.values()))
    slopes = np.r_[1, 1, 1, 2 * sds[3:]]
    expected = [0.00469555, 0.984258, 0.158920, 0.0132410, 0.0293508, 0.0279060]
    np.testing.assert_allclose(np.r_[sds[:3], sds[3:] ** 2], expected, rtol=1e-3)
    covariance = table("pheno_nonmem_cov").set_index("parameter").to_numpy()
    size = np.sqrt(np.outer(np.diag(covariance), np.diag(covariance)))
    np.testing.assert_allclose(fit.covariance * np.outer(slopes, slopes) / size, covariance / size, atol=0.01)
    np.testing.assert_allclose(list(fit.shrinkage.values()), [0.47580, 0.13581, 0.21198], atol=2e-4)

    etas, rows = table("pheno_nonmem_etas"), table("pheno_nonmem_table").query("DV > 0")
    np.testing.assert_allclose(fit.etas().iloc[:, 1:], etas[["ETA_CL", "ETA_V", "OBJ"]], atol=2e-3)
    own = fit.individuals()
    np.testing.assert_allclose((own.se["CL"] / own["CL"]) ** 2, etas["ETC_CL"], rtol=2e-3)
    found = fit.predictions()[["PRED", "IPRED", "CWRES"]]
    np.testing.assert_allclose(found, rows[["PRED", "CIPREDI", "CWRES"]], atol=2e-3)


@pytest.mark.parametrize(
    ("method", "ofv", "typical", "errors", "variances"),
    [
        ("fo", 57.321064, [3.1693, 38.252, 0.10501], [0.641, 1.68, 0.0231], [1.1981, 0.031348, 0.25055]),
        ("focei", 92.830869, [1.4907, 32.447, 0.087290], [0.301, 1.66, 0.00433], [0.43472, 0.019399, 0.020233]),
        ("laplace", 93.558704, [1.5052, 32.295, 0.087304], None, [0.43732, 0.018685, 0.019830]),
    ],
)
def test_theophylline_with_a_full_block(table, method, ofv, typical, errors, variances):
    model = pk.from_equations(
        "cp = 320 / V * KA / (KA - K) * (exp(-K * t) - exp(-KA * t))",
        KA=varying(2.0, 0.2),
        V=varying(50.0, 0.2),
        K=varying(0.1, 0.2),
    )
    fit = pk.fit_population(
        model,
        pk.read_data(table("theophylline").query("EVID == 0")[["ID", "TIME", "DV"]]),
        observe={"cp": pk.Normal(proportional=0.1**0.5, additive=0.1**0.5)},
        method=method,
        correlated=[{"parameters": ["KA", "V", "K"], "correlation": 0.5}],
    )
    assert fit.converged and fit.ofv == pytest.approx(ofv, abs=1e-4)
    np.testing.assert_allclose(list(fit.estimates.values())[:3], typical, rtol=1e-3)
    if errors:  # NONMEM's for Laplace are up to 7% lower: see docs/nonmem.md
        np.testing.assert_allclose(list(fit.se.values())[:3], errors, rtol=0.05)
    np.testing.assert_allclose(np.diag(fit.omega), variances, rtol=3e-3)
    if method == "focei":
        expected = table("theophylline_nonmem_table").query("METHOD == 'FOCEI'")["CWRES"]
        np.testing.assert_allclose(fit.predictions()["CWRES"], expected, atol=2e-3)


@pytest.mark.parametrize(
    ("error", "expected"),
    [
        (pk.Normal(additive=0.1**0.5), [0.0258, -2.0588, -2.0588, -1.9361, -1.9361, -1.9896]),
        (pk.Normal(proportional=0.1**0.5), [39.2132, 39.2067, 39.4576, 39.2218, 39.2268, 39.3548]),
        (pk.LogNormal(0.1**0.5), [40.0555, 40.0387, 40.0387, 40.0302, 40.0302, 40.0769]),
    ],
)
def test_wangs_objectives_at_given_values(table, error, expected):
    model = pk.from_equations("f = 10 * exp(-k * t)", k=varying(0.5, 0.04))
    data = pk.read_data(table("wang2007"), columns={"DV": "Y"})
    methods = [("fo", None), ("foce", None), ("focei", None), ("laplace", False), ("laplace", True), ("saem", None)]
    found = [
        pk.fit_population(model, data, observe={"f": error}, method=method, interaction=it, max_iterations=0).ofv
        for method, it in methods
    ]
    np.testing.assert_allclose(found[:5], expected[:5], atol=1e-4)
    assert found[5] == pytest.approx(expected[5], abs=0.01)  # sampled, against quadrature


@pytest.mark.optimised
def test_warfarin_passes_where_nonmem_stopped_and_agrees_with_monolix(table):
    def fit(values, variances, errors, **options):
        parameters = {name: varying(*pair) for name, *pair in zip(names, values, variances)}
        model = pk.from_equations(
            """
            d/dt(depot)   = -ktr * depot
            d/dt(gut)     = ktr * depot - ka * gut
            d/dt(central) = ka * gut - cl * cp
            d/dt(pca)     = kout * (e0 * (1 - emax * cp / (ec50 + cp)) - pca)
            cp = central / v; pca(0) = e0
            """,
            **parameters | {"emax": varying(values[4], variances[4], lower=0, upper=1)},
        )
        observe = {"cp": pk.Normal(additive=errors[0], proportional=errors[1]), "pca": pk.Normal(additive=errors[2])}
        return pk.fit_population(model, pk.read_data(table("warfarin")), observe=observe, **options)

    names = ["ktr", "ka", "cl", "v", "emax", "ec50", "kout", "e0"]
    logs = np.array([6.24053e-7, -3.00643e-6, -2.00405, 2.05188, 6.41850, 0.140763, -2.95347, 4.57045])
    stopped = np.where(np.arange(8) == 4, special.expit(logs), np.exp(logs)).tolist()
    variances = [0.558130, 0.558402, 0.0785849, 0.0508227, 5.0e-5, 0.184268, 0.00836315, 0.00274562]
    at_nonmems = fit(stopped, variances, [0.511625, 0.0985805, 3.71714], max_iterations=0)
    assert at_nonmems.ofv == pytest.approx(1326.910, abs=0.01)

    rough = [2.5, 0.4, 0.4, 20.0, 0.6, 0.4, 0.15, 50.0], [0.25] * 8, [1.5, 0.3, 10.0]
    focei = fit(*rough, information="none")
    assert focei.converged and focei.ofv < 1326.3
    assert any("emax: runs off" in warning for warning in focei.warnings)

    saem, monolix = fit(*rough, method="saem", information="expected"), table("warfarin_monolix_estimates")
    monolix.index = [*names, *(f"omega({name})" for name in names), "additive(cp)", "proportional(cp)", "additive(pca)"]
    distances = ((pd.Series(saem.estimates) - monolix["value"]) / monolix["se_lin"]).abs()
    # The two absorption rates can change places, and emax lies at the end of its range.
    assert saem.converged and distances[~distances.index.str.contains("ktr|ka|emax")].max() < 1
    assert distances["emax"] < 2 and distances["omega(emax)"] < 2
