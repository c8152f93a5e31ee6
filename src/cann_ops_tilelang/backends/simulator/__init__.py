"""The parts of a simulator that do not depend on the simulated device."""
