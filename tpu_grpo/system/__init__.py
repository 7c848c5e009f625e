"""What concerns the machine and not the method: devices, hosts, signals, the terminal, time limits, users' code."""
