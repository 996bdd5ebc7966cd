import json

import pytest
from airflow.sdk.log import mask_secret

from taskiter_runner.core.keys import identity_of
from taskiter_runner.core.outcome import Fault
from taskiter_runner.core.outcome_block import INPUT_IS_MASKED, VALUE_HAS_SECRET, OutcomeBlock
from taskiter_runner.sdk.masking import describe, fit_to_store, masked_key
from taskiter_runner.storage.masking import masked_block

SECRET = 'row\\"sécret\t'


@pytest.mark.parametrize("padding", ["", "." * 100_000], ids=["short", "long"])
def test_a_row_leaves_with_its_value_whole_and_all_else_masked(padding):
    clean = OutcomeBlock([2], keys=["a"], values=["1"], inputs=['{"x":"a"}'])
    row = OutcomeBlock([3], keys=[f"k{SECRET}"], labels=[SECRET], previews=[f"<{SECRET}>"])
    row.faults, row.values = [Fault("OSError", SECRET, "", SECRET)], [json.dumps(SECRET + padding)]
    row.inputs = [json.dumps({"x": [{SECRET: 31415926}, f"a{SECRET}", 5]})]
    mask_secret(SECRET)
    mask_secret("31415926")
    masked = masked_block(OutcomeBlock.joined([clean, row]))
    assert masked_block(clean) is clean and masked.values == ["1", *row.values]
    assert list(map(json.loads, masked.inputs)) == [{"x": "a"}, {"x": [{"***": "***"}, "a***", 5]}]
    assert masked.keys == ["a", f"k***~{identity_of(row.keys[0])}"]
    assert (masked.labels, masked.previews) == ([None, "***"], [None, "<***>"])
    assert masked.faults == [None, Fault("OSError", "***", "", "***")]
    assert masked.flags == [None, VALUE_HAS_SECRET | INPUT_IS_MASKED]
    assert masked_block(masked) is masked


@pytest.mark.parametrize("form", ["{}", "{}" + "x" * 300, "x" * 190 + "{}", "\0{}", "{}***~0123456789abcdef"])
def test_a_key_is_the_same_item_whenever_its_secret_became_known(form):
    secret = f"key-secret-{len(form)}"
    key = form.format(secret)
    before = fit_to_store(key)
    mask_secret(secret)
    later = [fit_to_store(key), masked_key(before), masked_key(masked_key(before))]
    assert {identity_of(each) for each in later} == {identity_of(before)} != {identity_of(fit_to_store(f"a{key}"))}
    assert not [each for each in later if secret in each or len(each) > 200]


@pytest.mark.parametrize("secret", ["back\\slash-x1", "tab\tx2", "both'\"quotes-x3", "bell\a-x4"])
def test_a_secret_is_masked_where_repr_has_escaped_it(secret):
    mask_secret(secret)
    assert describe(ValueError({"a": secret})) == "ValueError: {'a': '***'}"
    assert describe(ValueError(["c:\\new"])) == r"ValueError: ['c:\\new']"
