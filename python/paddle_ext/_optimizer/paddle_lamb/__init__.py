"""Makes Paddle's own DistributedFusedLamb, and programs that hold its ops, run on ours."""
