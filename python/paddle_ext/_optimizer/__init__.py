"""DistributedFusedLamb: the class is in lamb.py, and what it runs is the same in every mode."""
