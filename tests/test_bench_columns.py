"""Tables with a column for each output, under the bench's own headings."""

import numpy as np
import pytest

import jaxpkpd as pk

WIDE = {
    "h": [0, 1, 2, 3],
    "Weight (kg)": [70, None, None, None],
    "Drug": [None, 2, "<0.5", "BLQ"],
    "%": [None, 9, 8, None],
}
COLUMNS = {"TIME": "h", "WT": "Weight (kg)", "DV": {"cp": "Drug", "R": "%"}}


def test_a_column_for_each_output_reads_as_the_long_table_does():
    long = {"TIME": [0, 1, 1, 2, 2, 3], "WT": 70, "DVID": ["cp", "cp", "R", "cp", "R", "cp"]}
    long["DV"] = [None, 2, 9, "<0.5", 8, "<0.5"]
    found, expected = pk.read_data(WIDE, columns=COLUMNS, lloq={"cp": 0.5}), pk.read_data(long)
    np.testing.assert_equal((found.time, *found.observed), (expected.time, *expected.observed))
    assert found.layout.outputs == expected.layout.outputs and found.columns["wt"][0, 0] == 70


@pytest.mark.parametrize(
    ("table", "columns", "message"),
    [
        (WIDE | {"Drug": [1, 2, "lost", 4]}, COLUMNS, 'row 2, column Drug or %: "lost"'),
        (WIDE | {"AMT": [5, 0, 0, 0]}, COLUMNS, "with a column AMT"),
        (WIDE, COLUMNS | {"DV": {"cp": "Drugs"}}, 'no column "Drugs"'),
        (WIDE, COLUMNS | {"DV": {}}, "one for each output"),
        (WIDE, COLUMNS | {"IDD": "h"}, 'did you mean "ID"'),
    ],
)
def test_what_cannot_be_stacked_is_refused(table, columns, message):
    with pytest.raises(pk.DataError, match=message):
        pk.read_data(table, columns=columns)
