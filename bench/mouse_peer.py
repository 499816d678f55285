"""The mouse case in CasADi, on the same basis and prior: MAPs by IPOPT, and SMMALA with Gibbs steps over CVODES."""

import dataclasses
import time
from pathlib import Path

import casadi
import numpy as np
from peers import timed
from scipy import linalg

import jaxpkpd as pk
from jaxpkpd.config.load import load
from jaxpkpd.posterior.draws import mixing_of

CONFIG = load(Path(__file__).parents[1] / "configs/mice.toml")
BEGIN, LENGTH, INITIAL, NOISE, WEIGHT = -9.0, 39.0, np.array([2.53, 20.47]), 0.005, 0.5
DAYS = np.arange(-8.5, 30)  # at which the intake is compared


def rates(y, intake, extra_activity):
    alpha, moving = 0.1 + 0.00019 * casadi.exp(0.45 * y[0]), 0.25 * (1 + extra_activity)
    spent = 2.2 + 0.4 * (intake - 12) + (0.15 + moving) * y[1] + (0.03 + moving) * y[0]
    gain = (intake - spent) / (alpha * 2.03 + 9.58)
    return casadi.vertcat(gain, alpha * gain)


def misfit(mass, values):
    return casadi.sumsqr((mass - values) / (NOISE * mass)) / 2 + casadi.sum1(casadi.log(mass))


class Case:
    """The coefficients are in kcal a day, and `roughness` makes λ/2 Σ roughness × c² the prior."""

    def __init__(self, found):
        problem, data = found.maximiser.problem, found.data
        self.basis, self.records = problem.pieces[0].windows[0].basis, problem.data.time[0][problem.data.kind[0] > 0]
        self.roughness, self.size = self.basis.roughness / LENGTH, len(self.basis.roughness)
        self.hull = problem.setup.curves[0].design[0, 1 : len(self.records)].reshape(-1, self.size)
        self.weighed, self.values, self.activity = (
            np.isin(self.records, data.time[0]),
            data.observed.value,
            data.columns["activity"],
        )
        self.levels = problem.levels()[0]

    def rows(self, times):
        return self.basis.at((np.asarray(times) - BEGIN) / LENGTH)

    def ipopt(self, collocation, bounded):
        """Multiple shooting with one Runge-Kutta step a record, or Radau collocation; exact Hessians either way."""
        c, given = casadi.SX.sym("c", self.size), casadi.SX.sym("given", 1 + self.values.shape[1])
        points = np.r_[0, casadi.collocation_points(3, "radau")]
        slopes = np.vander(points, 4, True)[:, :3] * np.arange(1, 4) @ np.linalg.inv(np.vander(points, 4, True))[1:]
        y, unknowns, joins, masses = casadi.DM(INITIAL), [c], [], [casadi.SX(INITIAL.sum())]
        for start, end in zip(self.records, self.records[1:]):

            def field(share, y, start=start, end=end):
                t = start + share * (end - start)
                return (end - start) * rates(y, casadi.dot(self.rows(t), c), given[0] * (start >= 0))

            unknowns += (new := [casadi.SX.sym("y", 2) for _ in range(3 if collocation else 1)])
            if collocation:
                joins += [casadi.horzcat(y, *new) @ slopes[k] - field(points[k], it) for k, it in enumerate(new, 1)]
            else:
                k = [field(0, y)]
                for share in (0.5, 0.5, 1):
                    k.append(field(share, y + share * k[-1]))
                joins.append(y + (k[0] + 2 * k[1] + 2 * k[2] + k[3]) / 6 - new[0])
            masses.append(casadi.sum1(y := new[-1]))
        masses, joins = casadi.vertcat(*masses), casadi.vertcat(*joins)
        objective = misfit(masses[np.flatnonzero(self.weighed)], given[1:]) + WEIGHT / 2 * casadi.dot(
            self.roughness * c, c
        )
        limits, lower = joins, np.zeros(joins.shape[0])
        if bounded:
            limits, lower = (
                casadi.vertcat(joins, self.hull @ c, masses),
                np.r_[lower, [8.0] * len(self.hull), [21.3] * masses.shape[0]],
            )
        problem = {"x": casadi.vertcat(*unknowns), "p": given, "f": objective, "g": limits}
        solver = casadi.nlpsol("map", "ipopt", problem, {"ipopt.print_level": 0, "print_time": 0, "ipopt.sb": "yes"})
        start, upper = (
            np.r_[12 * self.basis.constant, np.tile(INITIAL, len(unknowns) - 1)],
            np.where(lower > 0, np.inf, 0),
        )

        def solve():
            found = [
                solver(x0=start, p=np.r_[a, v], lbg=lower, ubg=upper)["x"].full()
                for a, v in zip(self.activity, self.values)
            ]
            return np.array(found)[:, : self.size, 0] @ self.rows(DAYS).T

        return solve

    def smmala(self, group, start, iterations, step=0.9):
        """The paper's sampler, from the MAP and with a step size that is already tuned. Gives draws of the intake."""
        t, y, s = casadi.SX.sym("t"), casadi.SX.sym("y", 2), casadi.SX.sym("s", 2, self.size)
        c, k = casadi.SX.sym("c", self.size), np.arange(self.size)
        # The smoothest functions under this prior are cosines, which CVODES can take in one run.
        cosines = np.where(k > 0, np.sqrt(2), 1) * casadi.cos(np.pi * k * (t - BEGIN) / LENGTH)
        slope = rates(y, casadi.dot(cosines, c), self.activity[group] * (t > 0))
        wider = casadi.vertcat(slope, casadi.vec(casadi.jacobian(slope, y) @ s + casadi.jacobian(slope, c)))
        options = {
            "reltol": 1e-5,
            "abstol": 1e-5,
            "linear_multistep_method": "adams",
            "nonlinear_solver_iteration": "functional",
        }
        system = {"t": t, "x": casadi.vertcat(y, casadi.vec(s)), "p": c, "ode": wider}
        solve = casadi.integrator("solve", "cvodes", system, BEGIN, self.records[self.weighed], options)
        roughness, rng = (np.pi * k) ** 2 / LENGTH, np.random.default_rng(group)
        on_days = np.where(k > 0, np.sqrt(2), 1) * np.cos(np.pi * np.outer(DAYS - BEGIN, k) / LENGTH)

        def likelihood(c):
            path = (
                solve(x0=np.r_[INITIAL, np.zeros(2 * self.size)], p=c)["xf"]
                .full()
                .reshape(-1, 2, len(self.values[0]))
                .sum(axis=1)
            )
            z, rows = (self.values[group] / path[0] - 1) / NOISE, path[1:] / path[0]
            return -z @ z / 2 - np.log(path[0]).sum(), rows @ (z / NOISE + z * z - 1), rows @ rows.T * (2 + NOISE**-2)

        def proposal(c, found, weight):
            root = linalg.cholesky(found[2] + np.diag(weight * roughness), check_finite=False)
            mean = c + step**2 / 2 * linalg.cho_solve(
                (root, False), found[1] - weight * roughness * c, check_finite=False
            )
            return found[0] - weight * roughness @ c**2 / 2 + np.log(np.diag(root)).sum(), mean, root

        c = np.linalg.lstsq(on_days, start)[0]
        here, draws, begun = likelihood(c), [], time.perf_counter()
        for _ in range(iterations):
            rate = 0.001 * self.levels[group] ** 2 / LENGTH  # the same Gamma prior as ours, in these units
            weight = rng.gamma(0.001 + (self.size - 1) / 2) / (rate + roughness @ c**2 / 2)
            old, noise = proposal(c, here, weight), rng.standard_normal(self.size)
            there = likelihood(moved := old[1] + step * linalg.solve_triangular(old[2], noise, check_finite=False))
            new = proposal(moved, there, weight)
            if (
                np.log(rng.random())
                < new[0] - old[0] + (noise @ noise - np.sum((new[2] @ (c - new[1]) / step) ** 2)) / 2
            ):
                c, here = moved, there
            draws.append(on_days @ c)
        return np.array(draws), time.perf_counter() - begun


def ours(setting, data=None, **options):
    inputs = {"EI": dataclasses.replace(CONFIG.inputs()["EI"], **setting)}
    model, data, observe = CONFIG.model(), data or CONFIG.data(), CONFIG.observe()
    return timed(
        pk.estimate_input, model, data, observe=observe, inputs=inputs, repeats=options.pop("repeats", 5), **options
    )


def intake(found):
    return found.inputs(DAYS)["estimate"].to_numpy().reshape(-1, len(DAYS))


def compare_maps(case, bounded):
    print(f"One MAP of seven, {'with active bounds on intake and mass' if bounded else 'without bounds'}")
    theirs = {}
    for name in ("multiple shooting", "collocation"):
        start = time.perf_counter()
        solve = case.ipopt(name == "collocation", bounded)
        built, theirs[name] = time.perf_counter() - start, timed(solve, repeats=3)
        print(f"  IPOPT, {name:19}{theirs[name].seconds / 7e-3:7.2f} ms  building {built:.1f} s")
    fastest, worst = min(it.seconds for it in theirs.values()), 0
    setting, limits = ({"lower": 8.0}, {"mass": (21.3, None)}) if bounded else ({}, None)
    for method in ("single-shooting", "multiple-shooting", "collocation"):
        found = ours({"weight": WEIGHT, "start": 12.0} | setting, uncertainty="none", method=method, bounds=limits)
        maximiser, start = found.values.maximiser, found.values.maximiser.problem.start.copy()
        start[:, 0] = found.values.cloud.points[:, 0, 0]  # the weight
        alone = timed(maximiser, maximiser.problem.setup, start).seconds
        worst = max(worst, gap := abs(intake(found.values) - theirs["collocation"].values).max())
        print(
            f"  {method:26}{alone / 7e-3:7.2f} ms  {fastest / alone:5.1f}×; whole call {fastest / found.seconds:.1f}×;"
            f" compiling {found.compile_seconds:.0f} s; differs by {gap:.0e}",
            flush=True,
        )
    return worst < 1e-3


def compare_samplers(case):
    print("The median ESS of the intake a second")
    rates = {}
    for sampler in ("hmc", "smmala"):
        found = ours({}, sampler=sampler, repeats=1)
        points = found.values.cloud.points[:, 1:].reshape(7, 4, -1, found.values.cloud.points.shape[2])
        draws = np.stack(
            [found.values.quantities.values(0, i, it, (DAYS - BEGIN) / LENGTH) for i, it in enumerate(points)]
        )
        rates[sampler] = np.median(mixing_of(draws, 1)[..., 0], axis=1).sum() / found.seconds, found.compile_seconds
    groups, means = (2, 6), draws.mean(axis=(1, 2))
    chains, seconds = zip(*(case.smmala(group, means[group], 3000) for group in groups))
    peer = np.median(mixing_of(np.array(chains)[:, None], 1)[..., 0], axis=1).sum() / sum(seconds)
    print(f"  SMMALA and Gibbs on CVODES{peer:8,.1f}/s  {np.mean(np.diff(chains, axis=1) != 0):.0%} accepted")
    for sampler, (rate, compiling) in rates.items():
        print(f"  {sampler:26}{rate:8,.0f}/s  {rate / peer:5.1f}×; compiling {compiling:.0f} s")
    return np.max(abs(np.mean(chains, axis=1) - means[list(groups)]) / np.std(chains, axis=1)) < 0.4


def compare():
    """Returns whether any result disagrees."""
    case = Case(ours({}, uncertainty="none", repeats=1).values)
    return not all([compare_maps(case, False), compare_maps(case, True), compare_samplers(case)])
