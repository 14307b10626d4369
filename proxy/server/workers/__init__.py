"""`--workers N`: additional processes on the proxy port. Only the parent process has the admin port.

Each worker's standard input is a socket to the parent. The parent sends the settings, and the worker sends its records
and store errors as JSON lines, for the metrics. A worker stops at EOF, so none outlives a killed parent.
"""
