"""install/test_install.py runs the demo."""

import pytest

from taskiter_runner.cli import main


@pytest.mark.parametrize("items", ["0", "-5", "many", "2.5", "1000001"])
def test_a_wrong_number_of_items_is_refused(items, capsys):
    with pytest.raises(SystemExit):
        main(["demo", "--items", items])
    assert "is not a whole number from 1 to 1,000,000" in capsys.readouterr().err
