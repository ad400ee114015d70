"""The LiteRT session, tiling, threads and the pipeline that all tasks share."""
