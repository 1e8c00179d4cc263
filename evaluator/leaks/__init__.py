"""Statistical screening of predictions for leaked answers, shared by both protocols.

`segments.py` selects what is compared, `detail.py` and `contrast.py` define the statistics, and
`screen.py` applies them to a submission. `disk_cache.py` stores what depends only on the benchmark.
"""
