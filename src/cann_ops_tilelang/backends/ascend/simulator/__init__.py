"""Runs generated AscendC on the CPU against a model of the vendor's C API. See docs/simulator.md."""
