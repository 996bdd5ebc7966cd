import datetime

from airflow.sdk.log import mask_secret
from hypothesis import given, settings
from hypothesis import strategies as st

from taskiter_runner.items import previews

SECRET = "pre\\view's-secret"
_TEXT = st.text(max_size=60) | st.sampled_from(["password", "api_key", SECRET, f"{'x' * 80}{SECRET}"])
_VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | _TEXT,
    lambda inner: (
        st.lists(inner, max_size=3) | st.lists(inner, max_size=3).map(tuple) | st.dictionaries(_TEXT, inner, max_size=3)
    ),
    max_leaves=6,
)


@settings(derandomize=True, deadline=None, max_examples=150)
@given(st.lists(st.dictionaries(st.sampled_from(["x", "y", "token"]), _VALUES, max_size=2), max_size=3))
def test_previews_made_together_equal_those_made_one_by_one(all_arguments):
    mask_secret(SECRET)
    together = previews.previews(all_arguments)
    assert together == list(map(previews.preview, all_arguments))
    assert not [text for text in together if "view" in text or len(text) > previews.PREVIEW_LENGTH]


def test_a_preview_reads_like_python_and_runs_no_code_of_an_unknown_class():
    class Client:
        def __repr__(self):
            raise AssertionError("it might show a secret")

    arguments = {"x": [1, "a"], "day": datetime.date(2026, 1, 2), "client": Client(), "password": "hunter2"}
    assert previews.preview(arguments) == "{'x': [1, 'a'], 'day': 2026-01-02, 'client': <Client>, 'password': '***'}"
