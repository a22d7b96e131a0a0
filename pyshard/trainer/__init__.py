"""The trainer behind `pyshard train`. It uses only pyshard's public names. Begin with `loop`."""
