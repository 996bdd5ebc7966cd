import subprocess
import sys

LOOK = """
import gc, threading
from taskiter_runner.core.frames import current_frames

for _ in range(200):
    threading.Thread(target=threading.Event().wait, daemon=True).start()
gc.collect()
garbage = [threading.local()]
garbage.append(garbage)
del garbage
gc.set_threshold(100)
print(len(current_frames()), gc.isenabled())
gc.disable()
print(len(current_frames()), gc.isenabled())
"""


def test_a_collection_that_is_due_does_not_deadlock_a_look_at_the_threads():
    looked = subprocess.run([sys.executable, "-c", LOOK], capture_output=True, text=True, timeout=60, check=True)
    assert looked.stdout.splitlines() == ["201 True", "201 False"]
