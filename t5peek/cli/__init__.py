"""The command line: flags, gin configuration, and the runner that all commands share. It knows no study by name.

`main`, `spec`, `options`, `gin_config` and `terminal` import no slow library, so `--help` responds immediately.
"""
