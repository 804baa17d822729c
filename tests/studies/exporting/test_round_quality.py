import json

import pandas as pd
import pytest

from t5peek import UserError
from t5peek.runs.run_directory import RunDirectory
from t5peek.studies.exporting.round_quality import RoundQuality
from t5peek.studies.pruning.stored_run import PruningRun


@pytest.mark.parametrize(
    ("correct_counts", "stop_below", "expected"),
    [
        ([10, 10, 9, 8], 0.9, 2),
        ([10, 8, 6, 4], None, 2),
        ([10, 9, 9, 9], None, 3),
        ([10, 4, 0], None, None),
        ([10, 8], 0.9, None),
        ([0, 0], None, None),
    ],
)
def test_most_pruned_round_of_sufficient_quality_is_chosen(correct_counts, stop_below, expected, tmp_path):
    rows = [
        {"method": "attn", "seed": 0, "round": round_index, "example": index, "question": "?", "correct": index < count}
        for round_index, count in enumerate(correct_counts)
        for index in range(12)
    ]
    (tmp_path / "predictions.jsonl").write_text("\n".join(map(json.dumps, rows)))
    rounds = pd.DataFrame({"pruned": range(len(correct_counts))})
    quality = RoundQuality(PruningRun(RunDirectory(str(tmp_path)), {"STOP_BELOW": stop_below}, "attn", rounds))
    if expected is None:
        with pytest.raises(UserError, match="set ROUND"):
            quality.choose_round()
    else:
        assert quality.choose_round() == expected
