"""Devices, hosts, precision and compiler options. All tuning for CPUs is here."""
