"""Runs generated CUDA on the CPU, with a fiber for each thread that waits. See docs/simulator.md."""
