"""`jaxpkpd dose-response`. Its options are those of `fit_dose_response`."""

import argparse
import dataclasses
from pathlib import Path
from typing import Any

from ..doseresponse.settings import CHOICES
from ..errors import InputError
from .options import add_common_options

_MOST_COMPARED = 12  # curves; for more, the comparisons are left to those who ask
_MOST_PREDICTIONS = 1_000_000  # rows
_NOT_FOR_THE_FIT = (
    "command",
    "file",
    "out",
    "kernel",
    "hosts",
    "reference",
    "predictions",
    "monte_carlo",
    "sizes",
    "noise",
    "seed",
    "sample",
)


def _number(text: str) -> float:
    try:
        return float(text)
    except ValueError:
        raise argparse.ArgumentTypeError(f'"{text}" is not a number') from None


def _fixed(text: str) -> tuple[str, float]:
    name, equals, value = text.partition("=")
    if not equals:
        raise argparse.ArgumentTypeError(f'write NAME=VALUE, not "{text}"')
    return name.strip(), _number(value)


def _bound(text: str) -> tuple[str, list[float | None]]:
    name, _, limits = text.partition("=")
    if limits.count(":") != 1:
        raise argparse.ArgumentTypeError(f'write NAME=LOWER:UPPER, such as hill=-5:5 or bottom=0:, not "{text}"')
    return name.strip(), [_number(end) if end.strip() else None for end in limits.split(":")]


def _switch(text: str) -> bool:
    if text not in ("on", "off"):
        raise argparse.ArgumentTypeError(f'write on or off, not "{text}"')
    return text == "on"


def _switch_or_number(text: str) -> bool | float:
    return _switch(text) if text.isalpha() else _number(text)


def add_command(commands: Any) -> None:
    purpose = "fit dose-response curves: an LD50 assay, EC50s, or a screen"
    command = commands.add_parser(
        "dose-response", help=purpose, description=purpose, argument_default=argparse.SUPPRESS
    )
    command.add_argument("file", type=Path, help="a text table or an .xlsx workbook")
    several: dict[str, Any] = {"nargs": "+", "action": "extend"}

    add = command.add_argument_group("the table").add_argument
    add("--dose", metavar="COL", help="leave out this and --response if the header holds the doses")
    add("--response", metavar="COL")
    add("--total", metavar="COL", help="the numbers exposed, or one number; it makes the response quantal")
    add("--group", metavar="COL", action="append", help="a curve for each value; may be repeated")
    add("--where", metavar="CONDITION", help="keep these rows, such as 'month == \"May\" and dose > 0'")
    add("--percent", action="store_true", help="a quantal response is in percent")
    add("--dose-scale", choices=CHOICES["dose_scale"], help="the curve's axis; default: log")
    add("--already-log", choices=CHOICES["already_log"], nargs="?", const="log10", help="the doses are logarithms")
    add("--decimal", metavar="MARK", help="the decimal mark, if the file leaves it open")
    add("--sheet", metavar="NAME")

    add = command.add_argument_group("a quantal response").add_argument
    add("--link", choices=CHOICES["link"], help="default: logit")
    add("--estimator", choices=CHOICES["estimator"], help="default: ml")
    add("--natural-response", type=_switch_or_number, metavar="on|off|P", help="default: as the controls call for")
    add("--plateau", type=_switch_or_number, metavar="on|off|P", help="the greatest probability; the same default")
    add("--heterogeneity", type=_switch, metavar="on|off", help="widen errors if Pearson's p < 0.15; default: on")

    add = command.add_argument_group("a continuous response").add_argument
    add("--model", choices=CHOICES["model"], help="default: log-logistic")
    add("--parameters", type=int, metavar="N", help="3 fixes bottom at 0, and 5 adds asymmetry; default: 4")
    add("--robust", action="store_true", help="errors follow Student's t, so that an outlier hardly pulls")
    add("--absolute", type=_number, metavar="Y", help="the response at the absolute ED50; default: half of top")

    add = command.add_argument_group("parameters and errors").add_argument
    add("--fixed", type=_fixed, metavar="NAME=VALUE", **several)
    add("--bounds", type=_bound, metavar="NAME=LOWER:UPPER", **several)
    add("--shared", metavar="NAME", help="one value for all groups", **several)
    add("--ed", type=_number, metavar="PERCENT", help="effective doses besides the ED50", **several)
    add("--interval", choices=CHOICES["interval"], help="default: fieller if quantal, and otherwise delta")
    add("--information", choices=CHOICES["information"], help="default: expected")
    add("--level", type=_number, metavar="P", help="of the intervals; default: 0.95")
    add("--flat", type=_number, metavar="P", help="no ED50 unless the dose matters at this level; default: 0.05")

    add = command.add_argument_group("comparisons and output").add_argument
    add("--reference", metavar="GROUP", default=None, help="potencies are relative to it; default: the first")
    add("--monte-carlo", type=int, metavar="N", default=None, help="compare estimators on N simulated repeats")
    add("--sizes", type=int, metavar="N", default=None, help="numbers at each dose to simulate", **several)
    add("--noise", type=_number, metavar="SD", default=None, help="noise levels to simulate", **several)
    add("--sample", action="store_true", default=False, help="also draw from the posterior, under wide priors")
    add("--seed", type=int, default=0)
    add("--predictions", action="store_true", default=False, help="write every file even for a huge table")
    add_common_options(command, "FILE-dose-response")


@dataclasses.dataclass
class _Shown:
    """The fit as `deliver` needs it, which prints with its comparisons."""

    fit: Any
    more: list[str]

    def __getattr__(self, name: str) -> Any:
        return getattr(self.fit, name)

    def __str__(self) -> str:
        return "\n\n".join([str(self.fit), *self.more])


def _comparisons(fit: Any, arguments: argparse.Namespace) -> tuple[dict[str, Any], list[Any], list[str]]:
    """Their files, their parts of the report, and what to print."""
    from ..doseresponse.comparing import can_compare
    from ..doseresponse.montecarlo import compare_estimators

    files, parts, printed, few = dict[str, Any](), list[Any](), list[str](), len(fit.ids) <= _MOST_COMPARED
    if few and fit.analysis.is_quantal:
        links = fit.compare_links(tuple(dict.fromkeys(("logit", "probit", fit.analysis.settings.link))))
        files |= {"intervals.csv": fit.intervals(), "links.csv": links}
        parts += files.values()
    if arguments.reference is not None or (few and can_compare(fit.analysis)):
        groups = fit.compare_groups(arguments.reference)
        files |= {"tests.csv": groups.tests, "potency.csv": groups.potency}
        parts, printed = [*parts, groups], [str(groups)]
    if arguments.monte_carlo is not None:
        options = {"sizes": arguments.sizes, "noise": arguments.noise, "seed": arguments.seed}
        curve = arguments.reference or fit.ids[0]
        study = compare_estimators(fit, curve=curve, replicates=arguments.monte_carlo, **options)
        files["estimators.csv"] = study.to_frame()
        parts, printed = [*parts, study], [*printed, f"For {curve}: " * (len(fit.ids) > 1) + str(study)]
    if arguments.sample:
        posterior = fit.sample(seed=arguments.seed)
        files |= {"posterior.csv": posterior.to_frame(), "posterior.html": posterior.report()}
        printed.append(str(posterior))
    return files, parts, printed


def run(arguments: argparse.Namespace) -> bool:
    """Returns whether anything could be computed."""
    if arguments.monte_carlo is None and (arguments.sizes or arguments.noise):
        raise InputError("--sizes and --noise go with --monte-carlo N")
    from ..doseresponse.fit import fit_dose_response
    from .delivery import Outcome, deliver

    options = {name: value for name, value in vars(arguments).items() if name not in _NOT_FOR_THE_FIT}
    options |= {name: dict(options[name]) for name in ("fixed", "bounds") if name in options}
    settings = dict(options)

    def analyse() -> Outcome:
        fit = fit_dose_response(arguments.file, **options)
        settings.update(dataclasses.asdict(fit.analysis.settings))
        files, parts, printed = _comparisons(fit, arguments)
        files = {"estimates.csv": fit.to_frame(), "curves.csv": fit.statistics(), **files}
        if arguments.predictions or len(fit.analysis.assays.x) <= _MOST_PREDICTIONS:
            files |= {"table.csv": fit.table(), "predictions.csv": fit.predictions()}
        else:
            printed.append("The table is huge, so table.csv and predictions.csv are written only with --predictions.")
        seed = arguments.seed if arguments.monte_carlo is not None or arguments.sample else None
        summary = {**fit.totals(), "notes": fit.notes, "seed": seed}
        return Outcome(_Shown(fit, printed), files | {"report.html": fit.report(*parts)}, summary)

    return deliver(analyse, settings, arguments.file, arguments, arguments.file.stem)
