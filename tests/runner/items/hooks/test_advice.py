from taskiter_runner.items.hooks.advice import Waste


def advice_after(items):
    waste = Waste()
    return [waste.add(seconds, set_ups) for seconds, set_ups in items][-1]


def test_the_advice_names_the_hook_the_share_and_the_option():
    advice = advice_after([(None, [("SlowHook", "a", 9)])] + [(1, [("SlowHook", "a", 0.8)])] * 5)
    assert advice.startswith("Items spend 80% of their time setting up the same SlowHook")
    assert "ItemPolicy(reuse_hooks=True)" in advice


def test_there_is_none_if_the_hooks_differ_or_the_time_goes_elsewhere_or_is_little():
    assert advice_after([(1, [("SlowHook", number, 0.9)]) for number in range(50)]) is None
    assert advice_after([(1, [("SlowHook", "a", 0.4)])] * 50) is None
    assert advice_after([(0.001, [("SlowHook", "a", 0.001)])] * 50) is None
