import subprocess
import sys

SCRIPT = """
import subprocess, psutil
from matrix.launcher.process.tree import adopt_orphans, kill_descendants

def family(script):
    parent = subprocess.Popen(["bash", "-c", script], stdout=subprocess.PIPE)
    return parent, int(parent.stdout.readline())

adopt_orphans()
spared, its_child = family("setsid sleep 300 & echo $!; wait")
family("setsid sleep 300 & echo $!; wait")
family("setsid sleep 300 & echo $!")[0].wait()

def descendants():
    return {child.pid for child in psutil.Process().children(recursive=True)}

before = descendants()
kill_descendants(spare=[spared.pid])
print(len(before), descendants() == {spared.pid, its_child})
kill_descendants()
print(any(map(psutil.pid_exists, before)))
"""


def test_descendants_and_orphans_are_killed_and_reaped_except_the_spared_trees():
    result = subprocess.run([sys.executable, "-c", SCRIPT], stdout=subprocess.PIPE, check=True)
    assert result.stdout.split() == [b"5", b"True", b"False"]
