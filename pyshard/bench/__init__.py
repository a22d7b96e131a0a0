"""What `pyshard bench` and `benchmarks/` measure. It uses pyshard as any caller would."""
