import json

import pytest
from airflow.sdk.log import mask_secret

from taskiter_runner.core.keys import identity_of
from taskiter_runner.core.outcome import Fault
from taskiter_runner.sdk.masking import fit_to_store, masked_key
from taskiter_runner.storage import notes, rows
from taskiter_runner.storage.masking import masked_rows

SECRET = 'row\\"sécret\t'


def row_of(value, note, arguments):
    return rows.SEPARATOR.join(
        [rows.write(3, 7, json.dumps(value), None), *notes.encode([note]), json.dumps(arguments)]
    )


@pytest.mark.parametrize("padding", ["", "." * 100_000], ids=["short", "long"])
def test_a_row_leaves_with_its_value_whole_and_all_else_masked(padding):
    note = notes.Note(1, 1, 1, f"<{SECRET}>", f"k{SECRET}", SECRET, Fault("OSError", SECRET, "", SECRET))
    clean = row_of(1, notes.Note(key="a"), {"x": "a"})
    mask_secret(SECRET)
    mask_secret("31415926")
    first, row = masked_rows([clean, row_of(SECRET + padding, note, {"x": [{SECRET: 31415926}, f"a{SECRET}", 5]})])
    assert first == clean and rows.read(row) == (3, 7, json.dumps(SECRET + padding), "")
    assert json.loads(rows.input_in(row)) == {"x": [{"***": "***"}, "a***", 5]}
    key, fault = f"k***~{identity_of(note.key)}", Fault("OSError", "***", "", "***")
    expected = notes.Note(1, 1, 1, "<***>", key, "***", fault, ["value"], input_is_masked=True)
    assert notes.decode(rows.note_in(row)) == expected
    assert masked_rows([row]) == [row]


@pytest.mark.parametrize("form", ["{}", "{}" + "x" * 300, "x" * 190 + "{}", "\0{}", "{}***~0123456789abcdef"])
def test_a_key_is_the_same_item_whenever_its_secret_became_known(form):
    secret = f"key-secret-{len(form)}"
    key = form.format(secret)
    before = fit_to_store(key)
    mask_secret(secret)
    later = [fit_to_store(key), masked_key(before), masked_key(masked_key(before))]
    assert {identity_of(each) for each in later} == {identity_of(before)} != {identity_of(fit_to_store(f"a{key}"))}
    assert not [each for each in later if secret in each or len(each) > 200]
