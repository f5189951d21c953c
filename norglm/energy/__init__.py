"""Energy estimates, hardware counters, and the energy log that a run writes."""
