import pytest

from bestrq_jax.data.trials import holds_trials, read_trials
from bestrq_jax.errors import UserError


def written(tmp_path, text):
    path = tmp_path / "trials.txt"
    path.write_bytes(text if isinstance(text, bytes) else text.encode())
    return path


@pytest.mark.parametrize(
    "text",
    [
        "1 a b\n0 a c\n",
        "a b target\na c nontarget",
        "\ufeff\r\n 1  a\tb \r\n\r\n0\ta\tc\r\n",
        "a,b,Target\n,,\na,c,NONTARGET\n",
        'Label;enrol;test\nTRUE;"a";b\nFALSE;a;c\n',
    ],
)
def test_lists_are_read_as_people_save_them(tmp_path, text):
    trials = read_trials(written(tmp_path, text))
    assert [trial[1:] for trial in trials] == [("a", "b", True), ("a", "c", False)]


def test_names_may_be_numbers_or_hold_spaces_and_commas(tmp_path):
    trials = read_trials(written(tmp_path, '1 0 target\n0\tmy a\ttgt\n1 "x, y" nontarget\n'))
    assert [trial[1:3] for trial in trials] == [("1", "0"), ("0", "my a"), ("1", "x, y")]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("1 a b\n\n2 a c\n", "line 3 is not a trial"),
        ("a b\n1 a c\n", "line 1 is not a trial"),
        ("1 a b\n0 a c\na c target\n", 'line 3: "a" is not a label'),
        ("1 2 0\n0 2 1\n", "both its first column and its last"),
        ("\n", "no trials"),
        ("1 a b\n".encode("utf-16"), "not UTF-8"),
    ],
)
def test_a_faulty_list_is_refused_with_the_line(tmp_path, text, message):
    with pytest.raises(UserError, match=message):
        read_trials(written(tmp_path, text))


def test_a_manifest_is_not_taken_for_trials(tmp_path):
    assert holds_trials(written(tmp_path, "\n1 a.wav b.wav\n"))
    for header in ("ID,duration,wav", "ID,wav,label", "ID,wav,target"):
        assert not holds_trials(written(tmp_path, f"{header}\n1,a.wav,1\n"))
    assert not holds_trials(tmp_path)
