"""Where a task's standard output and error go.

A stream that is kept passes through capture.py (the pipe) and spool.py (memory). If it is large, it
goes on through writer.py to files.py. One that has a file of its own is in redirects.py.
"""
