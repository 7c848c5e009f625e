"""One file a command. Each declares its arguments, calls the layers below, and prints.

Building the parser imports them all, so heavy imports wait inside `run`: `--help` and a wrong config answer at once.
"""
