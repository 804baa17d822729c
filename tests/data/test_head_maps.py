import pytest

from t5peek import UserError
from t5peek.data.head_maps import read_maps

MAP_CSV = "method,attention,layer,head,score\ngrad_avg,encoder,0,1,0.5\ngrad_avg,cross,2,0,1e-3\nnorm,cross,2,0,9\n"


@pytest.mark.parametrize(
    "text",
    [
        MAP_CSV,
        MAP_CSV.replace(",", ";").replace(".", ","),
        "\ufeffMy map\r\n\r\n" + MAP_CSV.upper().replace(",", "\t").replace("\n", "\r\n\t\t\r\n"),
        "score,head,layer,attention\n0.5,1,0,encoder\n0.001,0,2,cross",
    ],
)
def test_csv_dialects_give_same_map(tmp_path, text):
    (tmp_path / "importance.csv").write_bytes(text.encode())
    maps = read_maps([str(tmp_path), f"nq={tmp_path}/importance.csv"])
    assert list(maps) == [tmp_path.name, "nq"]
    assert maps["nq"].values.tolist() == [["encoder", 0, 1, 0.5], ["cross", 2, 0, 0.001]]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "no head scores"),
        ("a,b\n1,2\n", "no header"),
        (MAP_CSV.replace("0.5", "high"), "line 2: layer and head"),
        (MAP_CSV.replace("0.5", "0,5"), "line 2: there are more cells"),
        (MAP_CSV.replace("grad_avg", "attn"), "several methods"),
    ],
)
def test_invalid_map_raises_user_error(tmp_path, text, message):
    (tmp_path / "map.csv").write_text(text)
    with pytest.raises(UserError, match=message):
        read_maps([str(tmp_path / "map.csv")])
