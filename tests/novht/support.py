import signal
import subprocess
import sys


def python(script, path, prefix=(), **options):
    command = [*prefix, sys.executable, "-c", script, path]
    return subprocess.run(command, capture_output=True, text=True, **options)


def killed_after(writes, path):
    """Leaves a store that was never closed, so that its last writes are in its log."""
    script = f"""
import os, random, signal, sys, novht
store = novht.Store(sys.argv[1])
{writes}
os.kill(os.getpid(), signal.SIGKILL)
"""
    done = python(script, path)
    assert done.returncode == -signal.SIGKILL, done.stderr


def log_of(store):
    (log,) = [*store.glob("*.log"), *store.glob("*-wal")]
    return log


def table_of(store):
    (table,) = [*store.glob("*.ldb"), *store.glob("*.sqlite")]
    return table


def zero(file, start, length):
    with open(file, "r+b") as opened:
        opened.seek(start)
        opened.write(bytes(length))


def contents(directory):
    files = {
        file.name: (file.read_bytes(), file.stat().st_mtime_ns) for file in directory.iterdir()
    }
    return files, directory.stat().st_mtime_ns
